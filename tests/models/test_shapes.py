import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tune_harness.errors import InputError
from tune_harness.models import conv_output_shape, same_padding

SIZE, KERNEL, STRIDE, PADDING = st.integers(1, 12), st.integers(1, 5), st.integers(1, 3), st.integers(0, 3)


def compute_actual_shape(size, kernel, stride, padding, dilation):
    convolve = getattr(torch.nn.functional, f"conv{len(size)}d")
    try:
        return convolve(torch.zeros(1, 1, *size), torch.zeros(1, 1, *kernel), None, stride, padding, dilation).shape[2:]
    except RuntimeError:
        return None


@given(st.lists(st.tuples(SIZE, KERNEL, STRIDE, PADDING, STRIDE), min_size=1, max_size=3))
def test_conv_output_shape_matches_convolution(dimensions):
    settings = list(zip(*dimensions, strict=True))
    if expected := compute_actual_shape(*settings):
        assert conv_output_shape(*settings) == expected
    else:
        with pytest.raises(InputError, match="does not fit"):
            conv_output_shape(*settings)


@given(SIZE, KERNEL, STRIDE, STRIDE, st.booleans())
def test_same_padding_is_minimal_or_raises(size, kernel, stride, dilation, keep):
    expected, options = (size, {"output": size}) if keep else (math.ceil(size / stride), {})
    working = [pad for pad in range(25) if compute_actual_shape([size], [kernel], stride, pad, dilation) == (expected,)]
    if working:
        assert same_padding(size, kernel, stride, dilation, **options) == (working[0],)
    else:
        with pytest.raises(InputError, match="No symmetric padding"):
            same_padding(size, kernel, stride, dilation, **options)


def test_scalar_setting_applies_to_all_dimensions():
    assert same_padding((9, 8, 7), (3, 5, 1), dilation=2) == (2, 4, 0)
    assert same_padding(8, (3, 5)) == (1, 2)


@pytest.mark.parametrize("settings", [{"stride": 0}, {"stride": (1,)}, {"padding": -1}])
def test_invalid_setting_is_named(settings):
    with pytest.raises(InputError, match=f"^{next(iter(settings))}:"):
        conv_output_shape((8, 8), 3, **settings)
