"""The command that exports what a trial stored."""

from tune_harness.display.describe import format_command
from tune_harness.experiment.checkpoints import WEIGHTS_FILE
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.state import TrialRecord
from tune_harness.space import CommandConfig


def format_export_command(snapshot: ExperimentSnapshot, trial: TrialRecord) -> str:
    """Return the command that exports the best trial's weights, or its output files, or else its config."""
    epoch = trial.get_best_saved_epoch(snapshot.objective)
    checkpoint = trial.get_checkpoint(epoch) if epoch else None
    target = "best.yaml"
    if checkpoint and snapshot.space.config_class is CommandConfig:
        target = "best/"
    elif checkpoint and WEIGHTS_FILE in checkpoint.sha256:
        target = "best.pt"
    return format_command("export", snapshot.storage.location, "--to", target)
