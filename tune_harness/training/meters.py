"""A running average."""

from dataclasses import dataclass
from typing import Any


@dataclass
class AverageMeter:
    """Averages numbers or tensors. Tensors stay on their device, so an update never synchronizes with it."""

    value: Any = 0.0
    """The last batch's mean."""
    sum: Any = 0.0
    count: int = 0

    @property
    def average(self) -> Any:
        return self.sum / self.count if self.count else 0.0

    def update(self, mean: Any, count: int = 1) -> None:
        """Add a batch of `count` samples by its mean."""
        self.value = _detach_value(mean)
        self.sum = self.sum + (self.value if count == 1 else self.value * count)
        self.count += count

    def update_sum(self, total: Any, count: int) -> None:
        """Add a batch of `count` samples by its sum."""
        self.value = _detach_value(total) / count
        self.sum = self.sum + _detach_value(total)
        self.count += count

    def reset(self) -> None:
        """Discard all batches."""
        self.value = 0.0
        self.sum = 0.0
        self.count = 0


def _detach_value(value: Any) -> Any:
    # A loss that is summed with its graph would keep every batch alive.
    return value.detach() if getattr(value, "requires_grad", False) else value
