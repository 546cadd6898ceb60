"""Which checkpoints are kept."""

from collections.abc import Iterable

from tune_harness.experiment.checkpoints import Checkpoint
from tune_harness.experiment.events import SearchStatus
from tune_harness.experiment.ranking import Objective
from tune_harness.experiment.state import ExperimentState, TrialRecord
from tune_harness.space.schema import CheckpointsSpec


def select_epochs_to_keep(epochs: Iterable[int], best_epoch: int | None, keep_every: int = 0) -> set[int]:
    """Return the latest of a trial's saved `epochs`, `best_epoch`, and each that `keep_every` divides.

    This is the one retention rule, for the commands, for a stock `Tuner` and for `rotate_checkpoints`.
    """
    saved = set(epochs)
    latest = max(saved, default=None)
    return {epoch for epoch in saved if epoch in (latest, best_epoch) or (keep_every and epoch % keep_every == 0)}


def select_replaced_checkpoints(trial: TrialRecord, objective: Objective, policy: CheckpointsSpec) -> list[Checkpoint]:
    """Return the checkpoints of a trial that its newer ones have made unnecessary."""
    checkpoints = trial.checkpoints.values()
    best_epoch = trial.get_best_saved_epoch(objective)
    kept = select_epochs_to_keep(
        (saved.epoch for saved in checkpoints if not saved.step), best_epoch, policy.keep_every
    )
    resume_point = None if trial.ended else trial.latest_checkpoint
    return [saved for saved in checkpoints if saved is not resume_point and (saved.step or saved.epoch not in kept)]


def select_outranked_checkpoints(state: ExperimentState, policy: CheckpointsSpec) -> list[Checkpoint]:
    """Return the checkpoints of ended replicates, and of ended trials beyond the best `keep_trials`."""
    ended = [trial for trial in state.trials_with_checkpoints.values() if trial.ended]
    candidates = [trial for trial in ended if not trial.rerun_of]
    if policy.keep_trials == "all":
        kept = set(candidates)
    else:
        kept = _select_trials_to_keep(state, state.rank_trials(candidates), policy.keep_trials)
    return [checkpoint for trial in ended if trial not in kept for checkpoint in trial.checkpoints.values()]


def _select_trials_to_keep(state: ExperimentState, ranked: list[TrialRecord], count: int) -> set[TrialRecord]:
    if not state.replicate_count:
        return set(ranked[:count])
    is_finished = state.outcome is not None and state.outcome.state == SearchStatus.FINISHED
    if is_finished and (best_trial := state.get_best_trial()):
        return set(list(dict.fromkeys([best_trial, *ranked]))[:count])
    # Until their replicates have ended, any of the top trials may become the best.
    return {*ranked[:count], *state.get_top_trials()}
