"""What makes two launches the same experiment: the space, the data and the code, at any location."""

import hashlib
import json
import os
from dataclasses import dataclass
from typing import Any

from tune_harness.space import Space
from tune_harness.space.domains import is_domain
from tune_harness.space.keys import is_under, join_key
from tune_harness.space.kinds import get_kind
from tune_harness.space.overrides import LOCATIONS, is_location, map_leaves

_NOT_IDENTITY = ("description", "search.trials", "search.warm_start", "search.trial_timeout", "checkpoints")
_FINGERPRINT_LOCATIONS = {
    "data": "data.source",
    "model": "model.name",
    "task": "task.name",
    "objective": "objective",
    "command": "working_directory",
    "optimizer": "optimizer.name",
    "schedule": "schedule.name",
    "loss": "loss.name",
}
"""The fingerprints that are compared, each with the key that says where its content is."""


@dataclass(frozen=True)
class Identity:
    space: Space
    fingerprints: dict[str, str]
    """The content hashes of the `data`, the `model` and the `task`, or of the `objective` or the `command`."""

    def compute_digest(self) -> str:
        """Return the hash in the name of the default experiment directory."""
        # Without the defaults, so that a release that adds a key still finds the same directory.
        defaults = _get_default_settings(self.space)
        stated = {key: value for key, value in _get_settings(self.space).items() if defaults.get(key) != value}
        return hashlib.sha256(json.dumps([stated, self.fingerprints], sort_keys=True).encode()).hexdigest()[:8]

    def list_differences(self, recorded: Identity) -> list[str]:
        """Describe each difference from `recorded`. An empty list means the same experiment."""
        if self.space.config_class is not recorded.space.config_class:
            return [f"the space had {get_kind(recorded.space.tree)} and now has {get_kind(self.space.tree)}"]
        defaults = _get_default_settings(self.space)
        old = defaults | _get_settings(recorded.space)
        new = defaults | _get_settings(self.space)
        changes = [
            f"{key} was {_format_setting(old, key)} and is now {_format_setting(new, key)}"
            for key in {**old, **new}
            if old.get(key) != new.get(key)
        ]
        for part, key in _FINGERPRINT_LOCATIONS.items():
            if self.fingerprints.get(part) == recorded.fingerprints.get(part):
                continue
            old_location = _get_location(recorded.space, part, key)
            new_location = _get_location(self.space, part, key)
            if old_location == new_location:
                changes.append(f"the {part} at {new_location} has changed")
            else:
                changes.append(f"the {part} was {old_location} and {new_location} is different")
        return changes


def _get_location(space: Space, part: str, key: str) -> Any:
    values = _flatten(space.to_json_dict())
    return values.get(key, values.get(part))


def _format_setting(settings: dict[str, Any], key: str) -> str:
    if is_under(key, "params"):
        return settings.get(key, "unset")
    return json.dumps(settings.get(key))


def _get_default_settings(space: Space) -> dict[str, Any]:
    return _select_settings(space.config_class.make_default().model_dump(mode="json"))


def _get_settings(space: Space) -> dict[str, Any]:
    return _select_settings(space.to_json_dict())


def _select_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values that belong to the identity, by dotted key. A fingerprint stands in for each location."""
    settings = {}
    for key, value in _flatten(values).items():
        if is_under(key, *_NOT_IDENTITY) or (key in LOCATIONS and isinstance(value, str | list)):
            continue
        settings[key] = map_leaves(value, _strip_directory, key)
        if is_under(key, "params"):
            # A user's code can distinguish 1 from 1.0 and True, and null from a missing key. `==` cannot.
            settings[key] = json.dumps(value, sort_keys=True)
    return settings


def _strip_directory(key: str, value: Any) -> Any:
    """Reduce a path in a domain or in `CODE_NAMES` to its file name, so that the project can be moved."""
    if is_location(key) and isinstance(value, str) and os.path.isabs(value):
        return os.path.basename(value)
    return value


def _flatten(values: dict[str, Any], parent: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = join_key(parent, name)
        if key == "groups" and isinstance(value, dict):
            flat[key] = [list(pair) for pair in value.items()]  # The order assigns the learning rates to the groups.
        elif isinstance(value, dict) and not is_domain(value):
            flat |= _flatten(value, key)
        else:
            flat[key] = value
    return flat
