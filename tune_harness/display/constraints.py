"""Explaining why no trial satisfies `search.constraints`."""

from tune_harness.experiment.ranking import describe_bounds, format_metric_value
from tune_harness.experiment.state import ExperimentState


def describe_infeasibility(state: ExperimentState) -> str | None:
    """Name the constraints that no trial satisfies, each with its closest value. Return None if none is the cause."""
    objective = state.objective
    scored_trials = [trial for trial in state.trials if trial.ranked]
    rows = [(trial.id, trial.measurements) for trial in state.trials]
    rows += [(trial.id, row) for trial in scored_trials for row in trial.history]
    sentences = []
    for metric, low, high in objective.constraints:
        requirement = f"search.constraints requires {describe_bounds(metric, low, high)}"
        candidates = [(trial_id, row) for trial_id, row in rows if row.get(metric) is not None]
        if candidates:
            single = objective.select_constraints([metric])
            trial_id, row = min(candidates, key=lambda candidate: single.compute_violation(candidate[1]))
            if single.compute_violation(row):
                value = format_metric_value(row[metric])
                sentences.append(f"{requirement}, but the closest value was {value}, in trial {trial_id}.")
        elif scored_trials:
            sentences.append(f"{requirement}, but no trial reported {metric}.")
    if sentences:
        return " ".join(sentences)
    if not objective.constraints or not scored_trials:
        return None
    closest = min(scored_trials, key=state.compute_violation)
    violations = objective.describe_violations({**(closest.best or {}), **closest.measurements})
    return f"None satisfied all of search.constraints at once. The closest was trial {closest.id}: {violations}"
