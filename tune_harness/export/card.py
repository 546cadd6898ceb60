"""The card: the JSON description of trained weights, which is written beside an export."""

import json
from pathlib import Path
from typing import Any

from tune_harness.errors import InputError
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.state import TrialRecord
from tune_harness.formats import FORMAT_VERSION


def get_card_path(export_path: Path) -> Path:
    """Return the path of an export's card."""
    return export_path.with_name(f"{export_path.name}.json")


def get_attributes_path(export_path: Path) -> Path:
    """Return the path of the file with the values that an export's `state_dict` omits."""
    return export_path.with_name(f"{export_path.name}.attributes.pt")


def create_card(snapshot: ExperimentSnapshot, trial: TrialRecord, epoch: int) -> dict[str, Any]:
    """Describe one checkpoint of an experiment. The card has the experiment's format."""
    fields = snapshot.get_variant_fields(trial)
    config = snapshot.get_config(trial).to_json_dict()
    data = fields["data"]
    metrics = {key: value for key, value in trial.history[epoch - 1].items() if key not in ("epoch", "elapsed", "lr")}
    test_metrics = {
        f"test_{name}": value for name, value in snapshot.state.test_metrics.get((trial.id, epoch), {}).items()
    }
    return {
        "format": snapshot.manifest["format"],
        "trial": trial.id,
        "epoch": epoch,
        "config": config,
        # The data was opened with these values of the task's keys and of data.args, not with the trial's.
        "data_task": snapshot.space.base.to_json_dict()["task"],
        "data_args": snapshot.space.base.data.args,
        "metrics": metrics | test_metrics,
        "classes": data.get("classes", []),
        "input_shape": data.get("shape"),
        "data": {"source": config["data"]["source"], "split_seed": config["data"]["split_seed"], **data},
        **{key: fields[key] for key in ("preprocessing", "model_needs", "model_hints", "fingerprints")},
        "versions": snapshot.state.launch.versions,
    }


def read_card(export_path: Path) -> dict[str, Any]:
    """Read the card of exported weights.

    Raises:
        InputError: The card is missing or invalid, or has a newer format.
    """
    path = get_card_path(export_path)
    try:
        card = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{path} is missing. An export needs this file, which describes it.") from None
    except ValueError:
        card = None
    if not isinstance(card, dict) or not {"format", "renamed", "weights_digest"} <= card.keys():
        raise InputError(f"{path} is not the description of an export.")
    if card["format"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{export_path} has format {card['format']}, and this release reads {FORMAT_VERSION}. Upgrade it."
        )
    return card
