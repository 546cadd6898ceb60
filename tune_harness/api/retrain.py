"""Training one trial's config again, as an experiment of its own."""

from collections.abc import Iterable
from typing import Any

from tune_harness.api.launch import LaunchRequest, Location, launch_search, require_objects
from tune_harness.api.options import Options
from tune_harness.cache import Cache
from tune_harness.errors import InputError, format_option
from tune_harness.experiment.identity import Identity
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.state import TrialRecord
from tune_harness.space import Config, Space
from tune_harness.space.schema import convert_to_epochs, expand_short_form
from tune_harness.trial.workloads import open_workload


def retrain_trial(
    location: Location,
    trial_id: str | int | None,
    epochs: int | None,
    with_val: bool,
    out: Location | None,
    overrides: Iterable[tuple[str, Any]],
    options: Options,
) -> ExperimentSnapshot:
    """Implement `tune_harness.retrain`. `overrides` give the current location of the same data, model and task."""
    snapshot = ExperimentSnapshot.open(location)
    trial = snapshot.get_trial(trial_id)
    searched_space = snapshot.space.apply_overrides(overrides)
    require_objects(searched_space)
    config = snapshot.get_config(trial)
    values = searched_space.get_values(trial.params)
    values["epochs"] = config.epochs if epochs is None else epochs
    if searched_space.is_builtin:
        values |= scale_schedule(config, values["epochs"])
    elif with_val:
        raise InputError(f"{format_option('with_val', True)} is for a space with data. Your own code splits its data.")
    values["description"] = f"Trial {trial.id} of {searched_space.name}, trained again."
    values["seed"] = config.seed
    values["search"] = config.search.model_dump(include={"metric", "mode", "metric_pattern"})
    if with_val:
        values["data"] |= {"train_on_val": True}
        values["search"] = {"metric": "train_loss"}
    for section, key in config.get_inactive_keys():
        expand_short_form(section, values[section]).pop(key, None)
    space = Space(Space.load(values).to_dict(), f"{searched_space.name}-retrain")
    _check_unchanged(snapshot, trial, searched_space, space, Cache.open(options.cache_dir))
    return launch_search(LaunchRequest(space, out, options, parent=snapshot))


def scale_schedule(config: Config, epochs: int) -> dict[str, Any]:
    """Return `epochs` and the schedule, with the warm-up and the milestones at the same fractions of the run."""

    def scale_epoch(value: float | str) -> float | str:
        if isinstance(value, str):
            return value
        scaled = convert_to_epochs(value, config.epochs) * epochs / config.epochs
        return int(scaled) if scaled.denominator == 1 else float(scaled)

    schedule = config.schedule.model_dump(exclude_defaults=True)
    schedule["warmup_epochs"] = scale_epoch(config.schedule.warmup_epochs)
    schedule["milestones"] = list(map(scale_epoch, config.schedule.milestones))
    return {"epochs": epochs, "schedule": schedule}


def _check_unchanged(
    snapshot: ExperimentSnapshot, trial: TrialRecord, searched_space: Space, space: Space, cache: Cache
) -> None:
    """Refuse other data: it would be split differently, and its test split might hold what the search was tuned on."""
    format_version = snapshot.manifest["format"]
    fingerprints = open_workload(searched_space, cache, format_version).fingerprints
    if differences := Identity(searched_space, fingerprints).list_differences(snapshot.identity):
        raise InputError(f"Since the search, {'; '.join(differences)}. Undo that, or start a new search.")
    adds_val = space.is_builtin and space.base.data.train_on_val and not searched_space.base.data.train_on_val
    recorded = snapshot.get_variant_fields(trial)["fingerprints"]
    if adds_val and open_workload(space, cache, format_version).fingerprints["data"] == recorded["data"]:
        raise InputError(
            f"{format_option('with_val', True)}: the task opens its data in its own way, and ignores data.train_on_val."
        )
