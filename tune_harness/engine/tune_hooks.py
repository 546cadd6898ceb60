"""The objects through which Tune calls the executor."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from ray import tune
from ray.tune.experiment import Trial as TuneTrial


class TuneListener(Protocol):
    """What the hooks forward to. `TuneExecutor` documents each method."""

    def call_hook(self, hook: Callable[..., Any], *arguments: Any, default: Any = None) -> Any: ...
    def suggest_slot(self) -> dict[str, Any] | None: ...
    def on_slot_start(self, trial: TuneTrial) -> None: ...
    def on_slot_result(self, result: dict[str, Any]) -> bool: ...
    def on_slot_error(self, trial: TuneTrial) -> None: ...
    def poll(self) -> None: ...
    def should_stop(self) -> bool: ...


class _Hook:
    """Tune pickles and copies its hooks. They only point at the one executor, and are never restored."""

    def __init__(self, listener: TuneListener) -> None:
        super().__init__()
        self.listener = listener

    def __deepcopy__(self, memo: object) -> _Hook:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {}


class Searcher(_Hook, tune.search.Searcher):
    def suggest(self, trial_id: str) -> Any:
        if self.listener.should_stop():
            return self.FINISHED
        return self.listener.call_hook(self.listener.suggest_slot, default=self.FINISHED)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing: the executor ends a slot itself, or hears of its error through `Callback`."""

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class Stopper(_Hook, tune.Stopper):
    """Of Tune's hooks a stopper sees each result first, and can take the checkpoint out before Tune keeps a copy."""

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return self.listener.call_hook(self.listener.on_slot_result, result, default=True)

    def stop_all(self) -> bool:
        return self.listener.should_stop()


class Callback(_Hook, tune.Callback):
    def __init__(self, listener: TuneListener, on_setup: Callable[[], None]) -> None:
        super().__init__(listener)
        self._on_setup = on_setup

    def setup(self, *arguments: Any, **info: Any) -> None:
        self._on_setup()

    def on_trial_start(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any) -> None:
        self.listener.call_hook(self.listener.on_slot_start, trial)

    def on_trial_error(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any) -> None:
        self.listener.call_hook(self.listener.on_slot_error, trial)

    def on_step_end(self, iteration: int, trials: list[TuneTrial], **info: Any) -> None:
        self.listener.call_hook(self.listener.poll)
