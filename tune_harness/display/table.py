"""The table of trials."""

from collections import Counter
from collections.abc import Mapping, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from tune_harness.display.describe import describe_location, describe_score, describe_settings
from tune_harness.experiment.events import TrialState
from tune_harness.experiment.state import ExperimentState, TrialRecord
from tune_harness.messages import escape_control_characters
from tune_harness.space import Space

_STYLES = {
    TrialState.RUNNING: "cyan",
    TrialState.COMPLETED: "green",
    TrialState.PRUNED: "dim",
    TrialState.STOPPED: "dim",
    TrialState.DIVERGED: "yellow",
    TrialState.FAILED: "red",
}


def build_trial_table(
    space: Space, state: ExperimentState, trials: Sequence[TrialRecord], epoch_fractions: Mapping[str, float] = {}
) -> Table:
    """Return a row for each of `trials`. `epoch_fractions` has the progress of running ones in their current epoch."""
    metric = state.objective.metric
    nodes = {trial.placement.node for trial in trials} - {None}
    has_locations = len(nodes) > 1 or any(trial.placement.gpus for trial in trials)
    titles = ["trial", "state", "epochs", metric]
    if has_locations:
        titles.append("node")
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in titles:
        table.add_column(Text(escape_control_characters(title)), no_wrap=True)
    table.add_column("settings", overflow="fold")
    for trial in trials:
        epochs_done = round(len(trial.history) + epoch_fractions.get(trial.id, 0), 1)
        cells = [f"{epochs_done:g}/{space.get_config(trial.params).epochs}"]
        cells.append(describe_score(trial.best[metric] if trial.best else None))
        if has_locations:
            cells.append(describe_location(trial.placement))
        cells.append(describe_settings(space.get_sampled_values(trial.params)))
        texts = [Text(escape_control_characters(cell)) for cell in cells]
        table.add_row(trial.id, Text(trial.state.value, _STYLES.get(trial.state, "")), *texts)
    return table


def describe_counts(space: Space, state: ExperimentState) -> str:
    """Say how many trials have ended, and how many are in each state."""
    ended_count = sum(trial.ended for trial in state.trials)
    unstarted_count = max(0, space.trials - state.count_sampled_trials())
    text = f"{ended_count} of {len(state.trials) + unstarted_count} trials ended"
    if not state.trials:
        return text
    counts = Counter(trial.state for trial in state.trials).most_common()
    return f"{text} ({', '.join(f'{count} {trial_state}' for trial_state, count in counts)})"
