"""Hyperparameter search for PyTorch on Ray Tune.

Names are imported on first use, so that reading an experiment waits for neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tune_harness.api.comparison import compare
    from tune_harness.api.experiment import Experiment
    from tune_harness.api.functions import evaluate, load, resume, retrain, run
    from tune_harness.data import JoinedLoader
    from tune_harness.engine.cluster import open_cluster
    from tune_harness.engine.trainable import Trainable
    from tune_harness.errors import HarnessError, InputError
    from tune_harness.tasks.base import Task
    from tune_harness.trial.handle import Trial

__all__ = [
    "Experiment",
    "HarnessError",
    "InputError",
    "JoinedLoader",
    "Task",
    "Trainable",
    "Trial",
    "compare",
    "evaluate",
    "load",
    "open_cluster",
    "resume",
    "retrain",
    "run",
]

_MODULES = {
    "Experiment": "api.experiment",
    "HarnessError": "errors",
    "InputError": "errors",
    "JoinedLoader": "data",
    "Task": "tasks.base",
    "Trainable": "engine.trainable",
    "Trial": "trial.handle",
    "compare": "api.comparison",
    "open_cluster": "engine.cluster",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'api.functions')}"), name)
