"""The default size of the model's input, and its limit."""

from tune_harness.data.limits import MAX_SIDE
from tune_harness.data.metadata import Shape, Size
from tune_harness.errors import InputError
from tune_harness.messages import get_logger

logger = get_logger(__name__)

# The lower bound of the default size's shorter side, as a fraction of the upper bound of its longer side.
_MIN_SIDE_FRACTION = 64 / 224


def compute_default_size(source_name: str, shape: Shape, max_side: int, format_version: int) -> Size:
    """Scale a source's typical `shape` down until its longer side is at most `max_side`.

    The shorter side has a lower bound, so that an elongated sample, such as 12 signals of 5,000 values, keeps its rows.
    """
    _, height, width = shape
    scale = max_side / max(height, width)
    if format_version > 1:
        scale = max(scale, _MIN_SIDE_FRACTION * max_side / min(height, width))
    if scale >= 1:
        return height, width
    size = max(1, round(height * scale)), max(1, round(width * scale))
    logger.info(f"Scaling {source_name} from {height}x{width} to {size[0]}x{size[1]}. data.size sets another size.")
    return size


def check_size(shape: Shape) -> None:
    """Raise `InputError` if an image of `shape` has more pixels than a square with the side `MAX_SIDE`."""
    _, height, width = shape
    if height * width > MAX_SIDE**2:
        raise InputError(f"data.size is {height}x{width}, and the limit is the area of {MAX_SIDE}x{MAX_SIDE}.")
