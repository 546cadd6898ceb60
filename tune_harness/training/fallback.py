"""Recovering from an optimization that fails in a branch of the model that the probe did not run."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any

from torch import Tensor

from tune_harness.training.protocols import Batch
from tune_harness.training.step import TrainStep

STEP_ERRORS = (RuntimeError, TypeError)
"""The types that PyTorch raises for an unsupported layout or dtype."""

_FALLIBLE_OPTIMIZATIONS = ("channels_last", "bfloat16")


def retry_step(step: TrainStep, batch: Batch, learning_rates: Sequence[Any]) -> tuple[Tensor, Sequence[str]] | None:
    """Repeat a step that raised, with as few optimizations disabled as it needs.

    Returns:
        The loss and the names of the optimizations that stay disabled. None if the step fails without them too, in
        which case they are enabled again.
    """
    original = step.optimizations
    names = [name for name in original.names if name in _FALLIBLE_OPTIMIZATIONS]
    # A failed step may have left the device unusable, and the caller has the error that says so.
    with suppress(*STEP_ERRORS):
        for count in range(1, len(names) + 1):
            for disabled_names in combinations(names, count):
                step.set_optimizations(replace(original, **dict.fromkeys(disabled_names, False)))
                with suppress(*STEP_ERRORS):
                    return step(batch, learning_rates), disabled_names
        step.set_optimizations(original)
    return None
