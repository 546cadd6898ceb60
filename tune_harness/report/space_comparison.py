"""The differences between the spaces and the code of experiments."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.space.domains import is_domain
from tune_harness.space.keys import has_overlap, join_key

_CODE_FINGERPRINTS = ("model", "task", "objective", "command", "optimizer", "schedule", "loss")


def find_space_differences(snapshots: Sequence[ExperimentSnapshot]) -> dict[str, list[Any]]:
    """Return, for each dotted key whose value differs, the value in each experiment. It is None where it is unset."""
    stated = [_flatten_values(snapshot.space.to_json_dict()) for snapshot in snapshots]
    columns = []
    non_default_keys: dict[str, None] = {}
    for snapshot, values in zip(snapshots, stated, strict=True):
        defaults = _flatten_values(snapshot.space.config_class.make_default().model_dump(mode="json"))
        non_default_keys |= {key: None for key, value in values.items() if (key, value) not in defaults.items()}
        # An older experiment lacks the keys of later releases, and behaves as with their defaults.
        missing = {key: value for key, value in defaults.items() if not any(has_overlap(key, one) for one in values)}
        columns.append(values | missing)
    non_default_keys.pop("description", None)
    rows = {key: [column.get(key) for column in columns] for key in non_default_keys}
    for part in _CODE_FINGERPRINTS:
        fingerprints = [snapshot.manifest.get("fingerprints", {}).get(part) for snapshot in snapshots]
        if all(fingerprints):
            rows[f"{part} fingerprint"] = [fingerprint[:12] for fingerprint in fingerprints]
    return {key: row for key, row in rows.items() if len({json.dumps(value, sort_keys=True) for value in row}) > 1}


def _flatten_values(values: Mapping[str, Any], parent: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict) and not is_domain(value):
            flat |= _flatten_values(value, join_key(parent, name))
        else:
            flat[join_key(parent, name)] = value
    return flat
