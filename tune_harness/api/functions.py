"""The functions at the top of the package. Each raises `InputError` for invalid input."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tune_harness.api.experiment import Experiment
from tune_harness.api.launch import LaunchRequest, Location, launch_search, resume_search
from tune_harness.api.options import Options, get_shorthand_overrides
from tune_harness.api.retrain import retrain_trial
from tune_harness.display.result import raise_if_failed
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.space import Space

if TYPE_CHECKING:
    from torch import nn


def run(
    space: Location | Mapping[str, Any],
    *,
    out: Location | None = None,
    data: Any = None,
    model: Any = None,
    task: Any = None,
    objective: Any = None,
    trials: int | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    warm_start: Location | None = None,
    set: Mapping[str, Any] | None = None,
    **options: Any,
) -> Experiment:
    """Run a search, or continue it if `out` holds it already.

    Args:
        space: A shipped space's name, a space file, or a mapping with the same keys.
        out: A directory or an `s3://` prefix. By default `runs/SPACE-HASH`.
        data: Sets `data.source`: a name, a path, a `Dataset`, or a list of them.
        model: Sets `model.name`: a name, or a function or class that builds the model.
        task: Sets `task.name`: a name or a `Task` class.
        objective: Sets `objective`: a training function that takes a `Trial`.
        trials: Sets `search.trials`, the total over all launches.
        epochs: Sets `epochs`.
        seed: Sets `seed`.
        warm_start: Sets `search.warm_start`, an experiment to learn from.
        set: Other values of the space, by dotted key.
        **options: `time_budget`, `gpus_per_trial`, `cpus_per_trial`, `address`, `cache_dir`, `retry_failed`,
            `tensorboard`, and `callbacks`, a list of Tune's.

    Returns:
        The finished experiment.

    Raises:
        HarnessError: No trial gave a usable model, or the search could not continue.
        KeyboardInterrupt: A signal stopped the search. The same call continues it.
    """
    overrides = list((set or {}).items())
    overrides += get_shorthand_overrides(data, model, task, trials, epochs, seed, warm_start, objective)
    return _to_experiment(launch_search(LaunchRequest(Space.load(space, overrides), out, Options(**options))))


def resume(
    path: Location,
    *,
    data: Any = None,
    model: Any = None,
    task: Any = None,
    objective: Any = None,
    trials: int | None = None,
    **options: Any,
) -> Experiment:
    """Continue or extend a search. The result and the errors are those of `run`.

    Args:
        path: The experiment.
        data: The same data, if it has moved or was a Python object. Likewise `model`, `task` and `objective`.
        trials: A new total of trials.
        **options: As in `run`.
    """
    overrides = get_shorthand_overrides(data, model, task, trials, objective=objective)
    return _to_experiment(resume_search(path, overrides, Options(**options)))


def retrain(
    path: Location,
    *,
    trial: str | int | None = None,
    epochs: int | None = None,
    with_val: bool = False,
    out: Location | None = None,
    data: Any = None,
    model: Any = None,
    task: Any = None,
    objective: Any = None,
    **options: Any,
) -> Experiment:
    """Train a trial's config again on the same split, as a new experiment. The result and errors are those of `run`.

    Args:
        path: The search.
        trial: The trial's id. By default the best.
        epochs: The new length, to which the warm-up and the milestones are scaled.
        with_val: Train on the validation split too, and keep the last epoch.
        out: The new experiment. By default `runs/SPACE-retrain-HASH`.
        data: The same data, if it has moved or was a Python object. Likewise `model`, `task` and `objective`.
        **options: As in `run`.
    """
    overrides = get_shorthand_overrides(data, model, task, objective=objective)
    return _to_experiment(retrain_trial(path, trial, epochs, with_val, out, overrides, Options(**options)))


def evaluate(
    path: Location,
    *,
    split: str = "test",
    data: Any = None,
    model: Any = None,
    task: Any = None,
    trial: str | int | None = None,
    epoch: int | None = None,
    cache_dir: Location | None = None,
) -> dict[str, float | None]:
    """Score trained weights.

    Args:
        path: An experiment or an exported file.
        split: `"test"` or `"val"`, of the search's data.
        data: Another source, all of which is scored.
        model: The user's own model, which an export never imports. Likewise `task`.
        trial: In an experiment, a trial other than the best.
        epoch: In an experiment, an epoch other than the trial's best.
        cache_dir: Where decoded data is kept.

    Returns:
        The task's metrics by name. One that is not finite is None.
    """
    from tune_harness.export.scoring import evaluate_trained_model
    from tune_harness.export.trained import TrainedModel

    return evaluate_trained_model(TrainedModel.open(path, trial, epoch), split, data, model, task, cache_dir)


def load(path: Location, *, model: Any = None, task: Any = None) -> nn.Module:
    """Return the model of an export or an experiment, with its weights, on the CPU and in evaluation mode.

    Args:
        path: An experiment or an exported file.
        model: The user's own model, which an export never imports. Likewise `task`.
    """
    from tune_harness.export.trained import TrainedModel

    return TrainedModel.open(path).deploy(model, task)


def _to_experiment(snapshot: ExperimentSnapshot) -> Experiment:
    raise_if_failed(snapshot)
    return Experiment(snapshot)
