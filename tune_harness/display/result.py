"""Formatting what a search found."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Console

from tune_harness.display.constraints import describe_infeasibility
from tune_harness.display.describe import describe_data, describe_score, describe_settings, format_command
from tune_harness.display.export_command import format_export_command
from tune_harness.display.table import build_trial_table, describe_counts
from tune_harness.errors import HarnessError, format_option
from tune_harness.experiment.events import SearchStatus, TrialState
from tune_harness.experiment.ranking import LastEpoch
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.status import get_test_metric_name
from tune_harness.messages import escape_control_characters
from tune_harness.space.durations import format_duration

_MAX_ROWS = 40


def format_result(snapshot: ExperimentSnapshot) -> list[str]:
    """Return the lines that end a search: the counts, the best trial, and the command that exports it."""
    state = snapshot.state
    lines = [f"{describe_counts(snapshot.space, state)} in {format_duration(state.elapsed)}."]
    lines += [f"{count} failed: {error}" for error, count in _count_errors(snapshot).most_common(3)]
    trial = state.get_best_trial()
    if trial is None or trial.best is None:
        return lines
    metric = snapshot.objective.metric
    epoch = trial.best["epoch"]
    scores = f"{metric} {describe_score(trial.best[metric])}"
    if test_metrics := state.test_metrics.get((trial.id, epoch)):
        name = get_test_metric_name(snapshot, test_metrics)
        scores += f", test_{name} {describe_score(test_metrics[name])}"
    title = "Last:" if isinstance(snapshot.objective, LastEpoch) else "Best:"
    lines.append(f"{title}    trial {trial.id}, epoch {epoch}: {scores}")
    if replicates := state.get_replicate_statistics(trial):
        mean = describe_score(replicates["mean"])
        if replicates["spread"] is not None:
            mean += f" ± {describe_score(replicates['spread'])}"
        lines.append(f"Reruns:  {mean} on {len(replicates['scores'])} fresh seeds")
    if settings := snapshot.space.get_sampled_values(trial.params):
        lines.append(f"Config:  {describe_settings(settings)}")
    return [*lines, f"Export:  {format_export_command(snapshot, trial)}"]


def format_continuation(snapshot: ExperimentSnapshot, flags: Sequence[str] = ()) -> list[str]:
    """Return a line with the command that continues the search, if it was interrupted or its time budget ended it."""
    state = snapshot.state
    if snapshot.status == SearchStatus.INTERRUPTED:
        return [f"Resume:  {format_resume_command(snapshot, flags)}"]
    is_cut_short = state.launch.time_budget and state.has_trials_left(snapshot.space.trials)
    if snapshot.status == SearchStatus.FINISHED and is_cut_short:
        return [f"Extend:  {_format_extension_command(snapshot, flags)}"]
    return []


def format_resume_command(snapshot: ExperimentSnapshot, flags: Sequence[str] = ()) -> str:
    """Return the command that trains the unfinished trials. It raises the time budget if that is exhausted."""
    budget = snapshot.state.launch.time_budget
    if budget and snapshot.state.elapsed >= budget:
        return _format_extension_command(snapshot, flags)
    return format_command("resume", snapshot.storage.location, *flags)


def _format_extension_command(snapshot: ExperimentSnapshot, flags: Sequence[str] = ()) -> str:
    """Return the command that resumes with as much time again as the time budget, which counts all launches."""
    budget = snapshot.state.launch.time_budget or 0
    total = format_duration(max(budget, snapshot.state.elapsed) + budget)
    return format_command("resume", snapshot.storage.location, "--time-budget", total, *flags)


def describe_search_failure(snapshot: ExperimentSnapshot) -> str:
    """Explain why a search has no usable model."""
    trials = snapshot.state.trials
    diverged_count = sum(trial.state == TrialState.DIVERGED for trial in trials)
    if infeasibility := describe_infeasibility(snapshot.state):
        cause = infeasibility
    elif errors := _count_errors(snapshot):
        error, count = errors.most_common(1)[0]
        cause = f"{count} of {len(trials)} failed with: {error}"
    elif diverged_count:
        cause = f"{diverged_count} of {len(trials)} diverged. Try lower learning rates."
    elif any(trial.history for trial in trials):
        cause = f"None had a finite {snapshot.objective.metric}."
    elif any(trial.state == TrialState.STOPPED for trial in trials):
        cause = "They were stopped before their first epoch ended."
    else:
        cause = (
            f"The time budget ended before the first epoch did. A higher {format_option('time_budget')} continues it:\n"
            f"{_format_extension_command(snapshot)}"
        )
    return f"No trial gave a usable model. {cause}"


def raise_if_failed(snapshot: ExperimentSnapshot) -> None:
    """Raise `HarnessError` with the cause if the search ended without a usable model."""
    if snapshot.status == SearchStatus.FAILED:
        raise HarnessError(describe_search_failure(snapshot))


def print_status(snapshot: ExperimentSnapshot) -> None:
    """Print the output of `status`: the best trials, those that run, and the result."""
    state = snapshot.state
    location = snapshot.storage.location
    data = describe_data(snapshot.space, snapshot.manifest["data"])
    print(escape_control_characters(f"{location}: {snapshot.status}\n{data}\n"))
    trials = list(dict.fromkeys([*state.rank_trials(), *state.trials]))
    shown = [trial for index, trial in enumerate(trials) if index < _MAX_ROWS or trial.state == TrialState.RUNNING]
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 240
    console.print(build_trial_table(snapshot.space, state, shown))
    lines = ["", *format_result(snapshot)]
    if len(shown) < len(trials):
        lines.insert(0, f"... and {len(trials) - len(shown)} more, which --csv and --json list.")
    lines += format_continuation(snapshot)
    print(escape_control_characters("\n".join(lines)))


def _count_errors(snapshot: ExperimentSnapshot) -> Counter[str | None]:
    return Counter(trial.error for trial in snapshot.state.trials if trial.state == TrialState.FAILED)
