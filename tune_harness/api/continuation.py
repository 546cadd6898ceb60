"""What a launch means for an experiment that exists already."""

import math

from tune_harness.api.options import Options
from tune_harness.api.steering import list_enqueued_params
from tune_harness.errors import InputError, format_option
from tune_harness.experiment import recovery
from tune_harness.experiment.events import SearchStatus, TrialState
from tune_harness.experiment.identity import Identity
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.writer import JournalWriter
from tune_harness.messages import get_logger
from tune_harness.space import Space

logger = get_logger(__name__)


def check_identity(identity: Identity, snapshot: ExperimentSnapshot) -> None:
    """Raise `InputError` if the launch's space, data or code is not that of the experiment."""
    if differences := identity.list_differences(snapshot.identity):
        raise InputError(
            f"{snapshot.storage.location} holds another experiment: {'; '.join(differences)}. "
            f"Undo that to continue it, or choose another {format_option('out')}."
        )


def keep_trial_count(space: Space, snapshot: ExperimentSnapshot) -> Space:
    """Return `space` with the trial count of the last launch, unless it states one."""
    if space.base.search.trials:
        return space
    return space.apply_overrides([("search.trials", snapshot.space.base.search.trials)])


def requeue_failed_trials(writer: JournalWriter, options: Options) -> None:
    """Queue the failed trials again if the user asked for it, or if the search has no model to show."""
    if not options.retry_failed and writer.snapshot.status != SearchStatus.FAILED:
        return
    for trial in writer.state.all_trials.values():
        if trial.state == TrialState.FAILED:
            latest = trial.latest_checkpoint
            recovery.roll_back_trial(writer, trial, latest.epoch if latest else 0, "It had failed", trial.checkpoints)


def has_work(writer: JournalWriter, space: Space, options: Options) -> bool:
    """Return whether the launch has trials to run. If not, log how to extend the search."""
    snapshot = writer.snapshot
    state = writer.state
    if snapshot.status != SearchStatus.FINISHED:
        return True
    if state.unfinished.keys() - snapshot.state.unfinished.keys():  # This launch has rolled a trial back.
        return True
    has_enqueued_trials = any(trial.is_enqueued for trial in state.unfinished.values()) or list_enqueued_params(
        snapshot
    )
    if has_enqueued_trials and (options.seconds or math.inf) > state.elapsed:
        return True
    has_more_time = (options.seconds or math.inf) > (state.launch.time_budget or math.inf)
    has_trials_left = has_enqueued_trials or state.has_trials_left(space.trials)
    if has_trials_left and (has_more_time or space.trials > snapshot.space.trials):
        return True
    logger.info(
        f"{snapshot.storage.location} is finished. "
        f"A higher {format_option('trials')} or {format_option('time_budget')} extends it."
    )
    return False
