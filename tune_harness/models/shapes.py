"""The arithmetic of convolutions and pooling, in any number of dimensions.

Each setting is one number for all dimensions, or a sequence with one for each.
"""

import math
from collections.abc import Sequence

from tune_harness.errors import InputError

Sizes = int | Sequence[int]


def conv_output_shape(
    size: Sizes, kernel_size: Sizes, stride: Sizes = 1, padding: Sizes = 0, dilation: Sizes = 1
) -> tuple[int, ...]:
    """Compute the output size of a convolution or pooling layer.

    Args:
        size: The input size.
        kernel_size: The size of the kernel.
        stride: The stride.
        padding: The padding on each side.
        dilation: The spacing of the kernel's elements.

    Returns:
        `floor((size + 2 * padding - dilation * (kernel_size - 1) - 1) / stride) + 1` for each dimension.

    Raises:
        InputError: A setting is out of range, or the kernel is larger than the padded input.
    """
    shape = []
    for length, kernel, step, pad, spacing in _expand_per_dimension(
        size=size, kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation
    ):
        span = spacing * (kernel - 1) + 1
        if span > length + 2 * pad:
            raise InputError(f"A kernel that spans {span} does not fit a size of {length} with a padding of {pad}.")
        shape.append((length + 2 * pad - span) // step + 1)
    return tuple(shape)


def same_padding(
    size: Sizes, kernel_size: Sizes, stride: Sizes = 1, dilation: Sizes = 1, *, output: Sizes | None = None
) -> tuple[int, ...]:
    """Compute the smallest symmetric padding that gives the size `output`.

    Args:
        size: The input size.
        kernel_size: The size of the kernel.
        stride: The stride.
        dilation: The spacing of the kernel's elements.
        output: The output size, by default `ceil(size / stride)`. `output=size` keeps the size at any stride.

    Returns:
        The padding on each side, for each dimension.

    Raises:
        InputError: A setting is out of range, or no symmetric padding gives `output`.
    """
    if output is None:
        settings = _expand_per_dimension(size=size, stride=stride, kernel_size=kernel_size, dilation=dilation)
        output = [math.ceil(length / step) for length, step, _, _ in settings]
    padding = []
    for length, kernel, step, spacing, output_length in _expand_per_dimension(
        size=size, kernel_size=kernel_size, stride=stride, dilation=dilation, output=output
    ):
        total = (output_length - 1) * step + spacing * (kernel - 1) + 1 - length
        side_padding = max(0, (total + 1) // 2)
        if conv_output_shape(length, kernel, step, side_padding, spacing) != (output_length,):
            hint = f" Pad {total // 2} before and {side_padding} after." if total > 0 else ""
            raise InputError(
                f"No symmetric padding turns a size of {length} into {output_length} with kernel_size {kernel}, "
                f"stride {step} and dilation {spacing}.{hint}"
            )
        padding.append(side_padding)
    return tuple(padding)


def _expand_per_dimension(**settings: Sizes) -> list[tuple[int, ...]]:
    dimensions = max((len(value) for value in settings.values() if isinstance(value, Sequence)), default=1)
    columns = []
    for name, value in settings.items():
        column = value if isinstance(value, Sequence) else [value] * dimensions
        minimum = 0 if name == "padding" else 1
        if len(column) != dimensions or any(number < minimum for number in column):
            raise InputError(f"{name}: {value} must be one number or {dimensions}, each at least {minimum}.")
        columns.append(column)
    return list(zip(*columns, strict=True))
