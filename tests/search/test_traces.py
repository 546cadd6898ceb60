import re

import numpy as np
import pytest

from benchmarks.search.traces import format_cost_ratio


def get_ratio_and_interval(*comparisons):
    text = format_cost_ratio(comparisons).replace("never", "inf")
    return [float(number) for number in re.findall(r"[\d.]+|inf", text)]


@pytest.mark.parametrize(("reached_at", "expected"), [(30, 0.3), (500, 5)])
def test_cost_ratio_divides_by_the_total_cost_of_the_baseline(reached_at, expected):
    own = [[(10, 0.5), (reached_at, 0.9), (600, 0.95)]] * 3
    baseline = [[(5, 0.8), (100, 0.7)]] * 3
    assert get_ratio_and_interval((own, baseline)) == pytest.approx([expected] * 3, abs=0.011)


def test_cost_ratio_is_never_for_an_unreached_score():
    assert format_cost_ratio([([[(1, 0.7)]] * 3, [[(9, 0.8)]] * 3)]) == "never (never to never)"


def test_cost_ratio_interval_includes_the_variance_of_the_baseline_cost():
    costs = np.random.default_rng(0).normal(100, 25, 25)
    error = 1.96 * costs.std() / 5
    actual = get_ratio_and_interval(([[(50, 0.9), (51, 0.9)]] * 25, [[(cost, 0.8)] for cost in costs]))
    assert actual == pytest.approx(50 / (costs.mean() + np.array([0, error, -error])), abs=0.012)
