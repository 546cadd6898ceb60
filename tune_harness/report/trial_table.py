"""The page's table of trials."""

from dataclasses import dataclass

from tune_harness.display.describe import describe_score, format_value
from tune_harness.experiment.metrics import MEASUREMENT_NAMES, PARAMETER_COUNT
from tune_harness.experiment.state import TrialRecord
from tune_harness.report.pareto import get_trial_metric
from tune_harness.report.search_analysis import SearchAnalysis


@dataclass(frozen=True)
class TrialRow:
    trial: TrialRecord
    is_infeasible: bool
    cells: list[str]
    """The metrics, then the settings."""


def build_trial_table(analysis: SearchAnalysis) -> tuple[list[str], list[TrialRow]]:
    """Return the headings of the metrics and settings that any trial has, and the rows, best first."""
    trials = list(
        dict.fromkeys(filter(None, [analysis.best_trial, *analysis.ranking, *analysis.snapshot.state.trials]))
    )
    constrained = [metric for metric, _, _ in analysis.objective.constraints]
    names = dict.fromkeys([analysis.objective.metric, "val_loss", "train_loss", *MEASUREMENT_NAMES, *constrained])
    metrics = [name for name in names if any(get_trial_metric(trial, name) is not None for trial in trials)]
    settings = {trial: analysis.space.get_sampled_values(trial.params) for trial in trials}
    all_paths = dict.fromkeys(domain.path for domain in analysis.space.domains.values())
    paths = [path for path in all_paths if any(path in values for values in settings.values())]
    rows = []
    for trial, values in settings.items():
        cells = [_format_metric(trial, metric) for metric in metrics]
        cells += [format_value(values[path]) if path in values else "" for path in paths]
        rows.append(TrialRow(trial, trial in analysis.infeasible, cells))
    return [*metrics, *paths], rows


def _format_metric(trial: TrialRecord, metric: str) -> str:
    value = get_trial_metric(trial, metric)
    if value is None:
        return ""
    return f"{value:.0f}" if metric == PARAMETER_COUNT and value == int(value) else describe_score(value)
