"""Runs the product's `SearchController` on scores from a formula, with one worker and one second for each epoch."""

import copy
import math

from tune_harness.experiment.checkpoints import STATE_FILE
from tune_harness.experiment.events import TrialState
from tune_harness.experiment.ranking import Objective
from tune_harness.experiment.state import ExperimentState
from tune_harness.search.controller import SearchController
from tune_harness.search.jobs import CheckpointData, EndResult, EpochResult, MeasurementResult, WorkerInfo
from tune_harness.search.plan import LaunchPlan
from tune_harness.search.simulation import MemoryJournal
from tune_harness.space import Space

LEARNING_RATES = [{"loguniform": [1e-4, 1]}, {"loguniform": [1e-4, 1]}]


def compute_quadratic_score(config, epoch):
    """The maximum is 0, at learning rates 0.1 and 0.001."""
    return -((math.log10(config.lr[0]) + 1) ** 2) - (math.log10(config.lr[1]) + 3) ** 2


def load_space(**values):
    return Space.load({"data": "digits", "epochs": 1, **values})


def create_journal(space, events=()):
    objective = Objective("val_accuracy", "max", space.base.search.bounds)
    journal = MemoryJournal(ExperimentState(objective, space.base.search.confirm))
    for event in events:
        journal.elapsed = event.elapsed
        journal.append(copy.copy(event))
    return journal


def create_result(score, epoch, can_pause):
    match score:
        case None:
            return EndResult(TrialState.DIVERGED)
        case EndResult():
            return score
        case dict():
            checkpoint = CheckpointData(epoch, 0, {STATE_FILE: b""}) if can_pause else None
            return EpochResult({"epoch": epoch, **score}, seconds=1, checkpoint=checkpoint, can_pause=can_pause)
    return create_result({"val_accuracy": score}, epoch, can_pause)


def run_search(compute_score, max_trials=None, events=(), time_budget=None, can_pause=True, measure=None, **values):
    """Return the journal of a search that continues from `events`.

    `compute_score(config, epoch)` returns the validation accuracy, a dict of metrics, or an `EndResult`. None means
    that the trial diverges. `measure(config)` returns the measurements with which each job begins.
    """
    space = load_space(**values)
    journal = create_journal(space, events)
    controller = SearchController(LaunchPlan(space, time_budget), journal)
    while len(journal.state.trials) != max_trials and (job := controller.start_job(WorkerInfo())):
        trial = journal.state.all_trials[job.trial_id]
        if measure:
            controller.record_result(trial.id, MeasurementResult(measure(job.config)))
        while not controller.is_job_over(trial.id) and not controller.is_stopping:
            epoch = len(trial.history) + 1
            result = create_result(compute_score(job.config, epoch), epoch, can_pause)
            if isinstance(result, EpochResult):
                journal.elapsed += result.seconds
            controller.record_result(trial.id, result)
        controller.finish_job(trial.id)
    return journal


def list_epoch_counts(state):
    return [len(trial.history) for trial in state.trials]
