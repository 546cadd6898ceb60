import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tune_harness.space.combinations import find_guess_index, get_combination
from tune_harness.space.domain_parser import parse_domains
from tune_harness.space.domains import serialize_domains


@pytest.mark.parametrize(
    ("domain", "expected"),
    [
        ({"uniform": [0, 0.7], "step": 0.1}, [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]),
        ({"uniform": [-0.15, 0.2], "step": 0.15}, [-0.15, 0.0, 0.15]),
        ({"uniform": ["0%", "10%"], "step": "5%"}, [0.0, 5.0, 10.0]),
        ({"int": [16, 70], "step": 16}, [16, 32, 48, 64]),
        ({"logint": [2, 5]}, [2, 3, 4, 5]),
    ],
)
def test_discrete_range_has_exact_values(domain, expected):
    parsed = parse_domains(domain, "x", "x")
    assert repr([get_combination(parsed, index)["x"] for index in range(parsed.value_count)]) == repr(expected)
    assert sorted({parsed.from_quantile(index / 100) for index in range(101)}) == expected
    assert parse_domains(serialize_domains(parsed), "x", "x") == parsed
    assert find_guess_index(parse_domains(domain | {"guess": expected[2]})) == 2


def test_logint_probability_is_log_width_of_rounding_interval():
    domain = parse_domains({"logint": [1, 8]})
    counts = Counter(domain.from_quantile((index + 0.5) / 10_000) for index in range(10_000))
    for value in range(1, 9):
        expected = math.log((value + 0.5) / (value - 0.5)) / math.log(17)
        assert counts[value] / 10_000 == pytest.approx(expected, abs=2e-4)


@given(
    domain=st.sampled_from(
        [{"logint": [1, 4096]}, {"int": [-9, 90], "step": 7}, {"uniform": [0.001, 0.9], "step": 0.003}, {"int": [3, 3]}]
    ),
    quantile=st.floats(0, 1),
    number=st.floats(-1e4, 1e4),
)
def test_snap_and_quantiles_agree(domain, quantile, number):
    parsed = parse_domains(domain)
    value = parsed.from_quantile(quantile)
    assert parsed.from_quantile(parsed.to_quantile(value)) == parsed.snap(value) == value
    assert abs(parsed.snap(number) - number) <= abs(value - number) + 1e-9


def test_with_bounds_rounds_outward_to_step():
    domain = parse_domains({"uniform": [0.1, 0.9], "step": 0.1})
    assert serialize_domains(domain.with_bounds(0.3, 1.02)) == {"uniform": [0.3, 1.1], "step": 0.1}
    assert serialize_domains(domain.with_bounds(0.29, 0.7)) == {"uniform": [0.2, 0.7], "step": 0.1}
