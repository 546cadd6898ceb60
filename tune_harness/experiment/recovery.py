"""Making an experiment consistent after a crash or corruption, and logging what that cost."""

from collections.abc import Iterable

from tune_harness.experiment.checkpoints import CorruptCheckpointError, get_trial_directory
from tune_harness.experiment.events import CheckpointsDropped, TrialRolledBack
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.state import TrialRecord
from tune_harness.experiment.writer import Journal
from tune_harness.messages import get_logger

logger = get_logger(__name__)

_VERIFIED_TOP_TRIAL_COUNT = 5


def truncate_partial_record(snapshot: ExperimentSnapshot) -> None:
    """Remove the incomplete last line that a crash during an append leaves."""
    if byte_count := snapshot.partial_record_byte_count:
        logger.warning(f"The journal's last record is torn ({byte_count} bytes) and is dropped. Its work is repeated.")
        snapshot.storage.truncate_journal(snapshot.valid_byte_count)


def remove_orphans(snapshot: ExperimentSnapshot) -> None:
    """Delete the checkpoints that the journal does not name, which a crash left half written or half deleted."""
    storage = snapshot.storage
    for trial_id in storage.list_directory("trials"):
        trial = snapshot.state.trials_with_checkpoints.get(trial_id)
        directory = get_trial_directory(trial_id)
        for name in storage.list_directory(directory):
            if name.startswith(("checkpoint_", "partial_")) and not (trial and name in trial.checkpoints):
                storage.delete(f"{directory}/{name}")
        if not trial and trial_id.partition("-")[0].isdecimal() and not storage.list_directory(directory):
            storage.delete(directory)


def verify_checkpoints(journal: Journal) -> None:
    """Verify the checkpoints that the search continues from, and those that are likely to be exported."""
    trials = list(journal.state.trials_with_checkpoints.values())
    unfinished = [trial for trial in trials if not trial.ended]
    top_trials = journal.state.rank_trials(trials)[:_VERIFIED_TOP_TRIAL_COUNT]
    for trial in dict.fromkeys([*unfinished, *top_trials]):
        verify_trial(journal, trial)


def verify_trial(journal: Journal, trial: TrialRecord) -> None:
    """Drop a trial's corrupt checkpoints, and roll it back if it cannot continue or be exported without them."""
    errors = {}
    for checkpoint in trial.checkpoints.values():
        try:
            journal.read_checkpoint(checkpoint)
        except CorruptCheckpointError as error:
            errors[checkpoint.name] = str(error)
    if not errors:
        return
    reason = "; ".join(errors.values())
    intact = [checkpoint for checkpoint in trial.checkpoints.values() if checkpoint.name not in errors]
    intact_epochs = {checkpoint.epoch for checkpoint in intact if not checkpoint.step}

    def has_best_checkpoint(epoch_count: int) -> bool:
        best = journal.state.objective.select_best(trial.history[:epoch_count], trial.measurements)
        return best is None or best["epoch"] in intact_epochs

    epoch_count = len(trial.history)
    can_continue = any(checkpoint.epoch == epoch_count for checkpoint in intact)
    if has_best_checkpoint(epoch_count) and (trial.ended or can_continue):
        logger.warning(f"{reason}. It is dropped; trial {trial.id} keeps all its epochs.")
        journal.append(CheckpointsDropped(trial=trial.id, names=list(errors)))
        return
    epoch = max(filter(has_best_checkpoint, intact_epochs), default=0)
    kept_names = [checkpoint.name for checkpoint in intact if not checkpoint.step and checkpoint.epoch <= epoch]
    roll_back_trial(journal, trial, epoch, reason, kept_names)


def roll_back_trial(
    journal: Journal, trial: TrialRecord, epoch: int, reason: str, kept_names: Iterable[str] = ()
) -> None:
    """Remove a trial's history after `epoch`, and all its checkpoints but `kept_names`. The trial is queued again."""
    action = f"rolls back to epoch {epoch}" if epoch else "starts again"
    logger.warning(f"{reason}. Trial {trial.id} {action}.")
    journal.append(TrialRolledBack(trial=trial.id, epoch=epoch, keep=list(kept_names), reason=reason))
