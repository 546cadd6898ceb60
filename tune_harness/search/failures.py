"""Detecting that every trial of a search would fail."""

from collections.abc import Sequence

from tune_harness.experiment.state import ExperimentState, TrialRecord
from tune_harness.space import Choice, Space

_MIN_IDENTICAL_FAILURES = 4
_MAX_FAILURES_WITH_ONE_OPTION = 16


def is_systematic_failure(failed_trials: Sequence[TrialRecord], space: Space, state: ExperimentState) -> bool:
    """Return whether several trials failed with one error, and no trial has a score."""
    if len(failed_trials) < _MIN_IDENTICAL_FAILURES or len({trial.error for trial in failed_trials}) > 1:
        return False
    if len(failed_trials) < _MAX_FAILURES_WITH_ONE_OPTION:
        for key, domain in space.domains.items():
            has_alternatives = isinstance(domain, Choice) and len(domain.options) > 1
            if has_alternatives and len({trial.params.get(key) for trial in failed_trials}) == 1:
                return False  # All had the same option of this choice, so another option may work.
    return not any(trial.ranked for trial in state.trials)
