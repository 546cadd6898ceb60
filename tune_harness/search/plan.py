"""The settings of one launch."""

from dataclasses import dataclass

from tune_harness.space import Space


@dataclass(frozen=True)
class LaunchPlan:
    """All that the controller needs besides the journal. It is fixed before the first trial of a launch starts."""

    space: Space
    """Without Python objects, and with the trial count of all launches."""
    time_budget: float | None = None
    """In seconds, over all launches."""
    has_test_split: bool = False
    saves_every_epoch: bool = False
    """Whether each epoch has a checkpoint, so that training a trial again restores a lost one."""
