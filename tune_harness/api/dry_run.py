"""Describing what a search would do, without starting Ray or writing an experiment."""

import shlex

from tune_harness.api.options import Options
from tune_harness.cache import Cache
from tune_harness.display.describe import describe_data, describe_settings
from tune_harness.experiment.ranking import Objective
from tune_harness.experiment.state import ExperimentState, TrialRecord
from tune_harness.search.scheduler import TrialScheduler
from tune_harness.space import CommandConfig, Space, format_command
from tune_harness.trial.workloads import open_workload

_SHOWN_TRIAL_COUNT = 5


def run_dry_run(space: Space, options: Options) -> list[str]:
    """Run the checks of a launch, and return lines that describe the first trials and what they train."""
    cache = Cache.open(options.cache_dir)
    if not space.is_builtin:
        objective = open_workload(space, cache).run_preflight(space, cache).objective
        trials = _sample_first_trials(space, objective)
        return [f"Trials:  {describe_data(space, {})}", *_describe_search(space, objective, trials)]

    from tune_harness.api.cost_estimate import describe_components, estimate_cost
    from tune_harness.trial.loop_runner import LoopWorkload

    workload = LoopWorkload.open(space, cache)
    results = workload.check_variants(space, cache)
    description = workload.describe_results(space, results)
    trials = _sample_first_trials(space, description.objective)
    return [
        *describe_components(space, workload, results, description),
        *_describe_search(space, description.objective, trials),
        *estimate_cost(space, space.get_config(trials[0].params), workload, cache, options),
    ]


def _sample_first_trials(space: Space, objective: Objective) -> list[TrialRecord]:
    state = ExperimentState(objective)
    scheduler = TrialScheduler(space, state)
    while len(state.trials) < _SHOWN_TRIAL_COUNT and (event := scheduler.create_trial()):
        state.apply(event)
    return state.trials


def _describe_search(space: Space, objective: Objective, trials: list[TrialRecord]) -> list[str]:
    epochs = f"up to {space.max_epoch_count}" if "epochs" in space.domains else space.max_epoch_count
    lines = [f"Search:  {space.trials} trials of {epochs} epochs for the {objective.mode} {objective.metric}"]
    for trial in trials:
        config = space.get_config(trial.params)
        if isinstance(config, CommandConfig):
            description = shlex.join(format_command(config, "OUTPUT_DIRECTORY", trial.id))
        else:
            description = describe_settings(space.get_sampled_values(trial.params))
        lines.append(f"         {trial.id}  {description}".rstrip())
    return lines
