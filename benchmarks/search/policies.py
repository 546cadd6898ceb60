"""The harness and the baseline tuners behind one interface, for simulate.py."""

import random
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Protocol

import optuna

from tune_harness.experiment.checkpoints import STATE_FILE
from tune_harness.experiment.events import TrialState
from tune_harness.experiment.ranking import Objective
from tune_harness.experiment.state import ExperimentState
from tune_harness.search.controller import SearchController
from tune_harness.search.jobs import CheckpointData, EndResult, EpochResult, WorkerInfo
from tune_harness.search.plan import LaunchPlan
from tune_harness.search.simulation import MemoryJournal
from tune_harness.space import Params, Space

optuna.logging.set_verbosity(optuna.logging.ERROR)


@dataclass(frozen=True)
class Assignment:
    trial_id: str
    params: Params
    averaged_epochs: Collection[int] = ()


class Policy(Protocol):
    def start_trial(self) -> Assignment | None:
        """Return the new or paused trial that a free slot gets."""

    def report_epoch(self, trial_id: str, epoch: int, scores: dict[str, float] | None) -> bool:
        """Return whether the trial keeps its slot. `scores` is None if it diverged."""


class Harness:
    """The product's `SearchController`, on a journal in memory."""

    def __init__(self, space: Space, *, uses_averaging: bool = True, can_pause: bool = True) -> None:
        self._state = ExperimentState(Objective("val_accuracy", "max"))
        self._controller = SearchController(LaunchPlan(space), MemoryJournal(self._state))
        self._uses_averaging = uses_averaging
        self._can_pause = can_pause

    def start_trial(self) -> Assignment | None:
        job = self._controller.start_job(WorkerInfo())
        if job is None:
            return None
        params = self._state.all_trials[job.trial_id].params
        return Assignment(job.trial_id, params, job.averaged_epochs if self._uses_averaging else ())

    def report_epoch(self, trial_id: str, epoch: int, scores: dict[str, float] | None) -> bool:
        if scores is None:
            self._controller.record_result(trial_id, EndResult(TrialState.DIVERGED))
        else:
            row = {"epoch": epoch, "val_accuracy": scores["raw"], "val_loss": scores["loss"]}
            averaged_row = {"val_accuracy": scores.get("averaged")}
            checkpoint = CheckpointData(epoch, 0, {STATE_FILE: b""}) if self._can_pause else None
            result = EpochResult(row, 1, averaged_row, checkpoint, can_pause=self._can_pause)
            self._controller.record_result(trial_id, result)
        is_over = self._controller.is_job_over(trial_id)
        if is_over:
            self._controller.finish_job(trial_id)
        return not is_over


def sample_random_trials(space: Space) -> list[Assignment]:
    generator = random.Random(space.base.seed)
    return [
        Assignment(str(index), space.sample_params(lambda domain: domain.from_quantile(generator.random())))
        for index in range(space.trials)
    ]


class RayAsha:
    """Random search under Ray Tune's own scheduler, at its defaults."""

    def __init__(self, space: Space) -> None:
        from ray.tune.schedulers import ASHAScheduler

        self._scheduler = ASHAScheduler(metric="accuracy", mode="max", max_t=space.base.epochs)
        self._queue = sample_random_trials(space)

    def start_trial(self) -> Assignment | None:
        if not self._queue:
            return None
        self._scheduler.on_trial_add(None, SimpleNamespace(trial_id=self._queue[0].trial_id))
        return self._queue.pop(0)

    def report_epoch(self, trial_id: str, epoch: int, scores: dict[str, float] | None) -> bool:
        if scores is None:
            return False
        result = {"training_iteration": epoch, "accuracy": scores["raw"]}
        return self._scheduler.on_trial_result(None, SimpleNamespace(trial_id=trial_id), result) != "STOP"


class OptunaHyperband:
    """As in Optuna's tutorial."""

    def __init__(self, space: Space, sampler_class: type = optuna.samplers.TPESampler) -> None:
        self._space = space
        self._trials: dict[str, optuna.Trial] = {}
        with warnings.catch_warnings(action="ignore"):
            sampler = sampler_class(seed=space.base.seed)
        pruner = optuna.pruners.HyperbandPruner(min_resource=1, max_resource=space.base.epochs, reduction_factor=3)
        # The study's name decides Hyperband's brackets.
        self._study = optuna.create_study(
            study_name=str(space.base.seed), direction="maximize", sampler=sampler, pruner=pruner
        )

    def start_trial(self) -> Assignment | None:
        if len(self._trials) == self._space.trials:
            return None
        trial = self._study.ask()
        self._trials[str(trial.number)] = trial
        params = {
            key: trial.suggest_float(key, domain.low, domain.high, log=domain.is_log)
            for key, domain in self._space.domains.items()
        }
        return Assignment(str(trial.number), params)

    def report_epoch(self, trial_id: str, epoch: int, scores: dict[str, float] | None) -> bool:
        trial = self._trials[trial_id]
        if scores is None or epoch == self._space.base.epochs:
            self._study.tell(trial, scores["raw"] if scores else 0.0)
            return False
        trial.report(scores["raw"], epoch)
        if trial.should_prune():
            self._study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            return False
        return True


class TopThree:
    """Trains random configs for one epoch each, and then the best three to the end."""

    def __init__(self, space: Space) -> None:
        self._trials = sample_random_trials(space)
        self._queue = list(self._trials)
        self._epochs = space.base.epochs
        self._first_scores: dict[str, float] = {}

    def start_trial(self) -> Assignment | None:
        return self._queue.pop(0) if self._queue else None

    def report_epoch(self, trial_id: str, epoch: int, scores: dict[str, float] | None) -> bool:
        if epoch == 1:
            self._first_scores[trial_id] = scores["raw"] if scores else 0.0
            if len(self._first_scores) == len(self._trials):
                self._queue = sorted(self._trials, key=lambda trial: -self._first_scores[trial.trial_id])[:3]
        return scores is not None and 1 < epoch < self._epochs
