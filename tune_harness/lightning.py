"""Reporting, checkpointing and resuming for a `LightningModule`. It needs the `lightning` extra.

Lightning's public hooks run before an epoch's plateau schedulers and counters are updated, cannot select a checkpoint,
and treat every exception as a crash. The callback therefore wraps four methods of the trainer that it is passed to.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tune_harness.trial.function_checkpoint import MODEL_KEY
from tune_harness.trial.handle import ReportError, Trial, TrialExit

__all__ = ["TrialCallback"]

# A trainer accepts only subclasses of its own package's `Callback`.
_PACKAGES = [name for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.partition(".")[0])]
if not _PACKAGES:
    raise ModuleNotFoundError("tune_harness.lightning needs Lightning: pip install 'tune-harness[lightning]'")


class TrialCallback(*(import_module(name).Callback for name in _PACKAGES)):  # type: ignore[misc]
    """Reports the logged metrics and a checkpoint after each training epoch, and resumes `fit` from a checkpoint.

    When the trial is pruned or paused, the trainer is torn down as after a successful run, and `fit` raises to unwind
    the function.

    Args:
        trial: The argument of the training function.
    """

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._resume_state: dict[str, Any] | None = None
        self._previous_metrics: dict[str, Any] = {}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if self._trial._has_reported:
            raise ReportError("TrialCallback can resume only one call of Trainer.fit, but the function made a second.")
        _wrap_method(trainer.fit_loop, "on_advance_start", partial(self._start_epoch, trainer))
        _wrap_method(trainer.fit_loop, "on_advance_end", partial(self._end_epoch, trainer))
        if checkpoint := self._trial._read_checkpoint():
            self._resume_state = checkpoint["callback"]
            content = {**checkpoint["trainer"], "state_dict": checkpoint.get(MODEL_KEY, {})}
            connector = trainer._checkpoint_connector
            _wrap_method(connector, "resume_start", partial(_set_checkpoint, connector, content))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Restore what Lightning's checkpoint omits, so that the trainer is as between two epochs of one run."""
        state = self._resume_state
        if state is None:
            return
        if trainer.current_epoch != state["epoch"]:
            raise ReportError(
                f"The trial continues after epoch {state['epoch']}, but another callback, such as LearningRateFinder, "
                f"has reset the trainer to epoch {trainer.current_epoch}."
            )
        fit_loop = trainer.fit_loop
        for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
            loop.on_iteration_done()  # Clears the flags that make Lightning continue inside an epoch.
        fit_loop._last_train_dl_reload_epoch = state["reload_epoch"]
        trainer.should_stop = state["should_stop"]
        trainer.callback_metrics.update(state["metrics"])
        self._previous_metrics = state["metrics"]

    def _start_epoch(self, trainer: Any, original: Callable[[], None]) -> None:
        if self in trainer.callbacks:  # Lightning's Tuner removes all callbacks for its own runs.
            self._trial._restore_random_state()
        original()

    def _end_epoch(self, trainer: Any, original: Callable[[], None]) -> None:
        original()
        if self not in trainer.callbacks:
            return
        metrics = dict(trainer.callback_metrics)
        # In an epoch without validation, `callback_metrics` still has the tensors of the last one.
        new_metrics = {name: value for name, value in metrics.items() if value is not self._previous_metrics.get(name)}
        self._previous_metrics = metrics
        content = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        state = {
            "epoch": trainer.current_epoch,
            "reload_epoch": trainer.fit_loop._last_train_dl_reload_epoch,
            "should_stop": trainer.should_stop,
            "metrics": metrics,
        }
        try:
            self._trial.report(
                new_metrics, {MODEL_KEY: content.pop("state_dict"), "trainer": content, "callback": state}
            )
        except TrialExit:
            # Lightning handles this exception by a normal teardown, whose last step then raises TrialExit again.
            _wrap_method(trainer, "_teardown", partial(_raise_after_teardown, trainer))
            package = next(name for name in _PACKAGES if isinstance(trainer, import_module(name).Trainer))
            raise import_module(f"{package}.utilities.exceptions")._TunerExitException from None


def _wrap_method(instance: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make `instance.name(...)` call `wrapper(original, ...)`, in place of any earlier wrapper."""
    setattr(instance, name, partial(wrapper, partial(getattr(type(instance), name), instance)))


def _set_checkpoint(connector: Any, content: dict[str, Any], *arguments: Any, **keywords: Any) -> None:
    del connector.resume_start
    connector._loaded_checkpoint = content


def _raise_after_teardown(trainer: Any, original: Callable[[], None]) -> None:
    del trainer._teardown
    original()
    raise TrialExit
