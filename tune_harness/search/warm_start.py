"""Converting another experiment's trials to params of this space, for `search.warm_start`."""

from contextlib import suppress
from typing import Any

from tune_harness.errors import InputError
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.state import TrialRecord
from tune_harness.search.extrapolation import rank_by_extrapolated_cost
from tune_harness.search.pruners import create_pruner
from tune_harness.space import Choice, Domain, Params, Space
from tune_harness.space.domains import get_children, walk
from tune_harness.space.schema import expand_short_form

_MAX_TRIAL_COUNT = 200


def load_warm_start_params(location: str, space: Space) -> list[Params]:
    """Return the params of the trials of the experiment at `location`, best first.

    A value may lie outside its range in `space`. One that `space` cannot represent is omitted.

    Raises:
        InputError: There is no experiment, none of its trials has a score, or it has no value for any domain.
    """
    try:
        snapshot = ExperimentSnapshot.open(location)
    except InputError as error:
        raise InputError(f"search.warm_start: {error}") from None
    best_trial = snapshot.state.get_best_trial()
    if best_trial is None:
        raise InputError(f"search.warm_start: {location} has no trial with a score to learn from.")
    ranked = rank_by_extrapolated_cost(snapshot.state, create_pruner(snapshot.space, snapshot.state).schedule)
    trials = list(dict.fromkeys([best_trial, *ranked]))
    params_list = [
        _convert_params(snapshot.space, trial, space) for trial in trials[:: 1 + len(trials) // _MAX_TRIAL_COUNT]
    ]
    if not any(params_list):
        raise InputError(f"search.warm_start: {location} has no value for any setting that this space searches.")
    return params_list


def _convert_params(source_space: Space, trial: TrialRecord, space: Space) -> Params:
    values = source_space.get_values(trial.params)
    values = {key: expand_short_form(key, value) for key, value in values.items()}
    params: Params = {}
    for domain, conditions in walk(space.tree):
        # A domain inside another option of a choice, such as another model's width, has no value in this trial.
        if all(params.get(key) == index for key, index in conditions.items()):
            with suppress(LookupError, TypeError, ValueError):
                params[domain.key] = _convert_value(domain, _get_nested_value(values, domain.path))
    return params


def _get_nested_value(values: Any, path: str) -> Any:
    for name in path.split("."):
        if isinstance(values, list):
            values = values[int(name)]
        elif not name.isdecimal():  # A scalar, such as one learning rate, applies to each entry of a list.
            values = values[name]
    return values


def _convert_value(domain: Domain, value: Any) -> float:
    if isinstance(domain, Choice):
        options = [expand_short_form(domain.path, option) for option in domain.options]
        matches = [index for index, option in enumerate(options) if _can_equal(option, value)]
        # The option with the most keys, since `resnet18` also matches `{name: resnet18, weights: pretrained}`.
        return max(matches, key=lambda index: len(get_children(options[index])))
    number = float(value.removesuffix("%") if domain.percent and isinstance(value, str) else value)
    has_other_unit = domain.percent and not isinstance(value, str) and number != 0
    if has_other_unit or (domain.is_log and number <= 0):
        raise ValueError(value)
    return number


def _can_equal(option: Any, value: Any) -> bool:
    """Return whether `option` equals `value` everywhere except at the domains inside it."""
    if isinstance(option, Domain):
        return not isinstance(value, dict | list)
    if isinstance(option, dict) and isinstance(value, dict):
        return all(name in value and _can_equal(item, value[name]) for name, item in option.items())
    if isinstance(option, list) and isinstance(value, list):
        return len(option) == len(value) and all(map(_can_equal, option, value, strict=True))
    return bool(option == value)
