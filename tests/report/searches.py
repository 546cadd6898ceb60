"""Experiments whose scores come from a formula, so that the correct analysis is known."""

import math
import random
from pathlib import Path

from tune_harness.experiment import events, journal
from tune_harness.experiment.checkpoints import STATE_FILE, Checkpoint, compute_checksum
from tune_harness.experiment.ranking import Objective
from tune_harness.experiment.reader import ExperimentSnapshot, write_manifest
from tune_harness.experiment.state import ExperimentState
from tune_harness.experiment.storage import LocalStorage
from tune_harness.search.controller import SearchController
from tune_harness.search.jobs import CheckpointData, EpochResult, WorkerInfo
from tune_harness.search.plan import LaunchPlan
from tune_harness.search.simulation import MemoryJournal
from tune_harness.space import Space

EPOCHS = 12
SPACE = {
    "data": "digits",
    "epochs": EPOCHS,
    "lr": {"loguniform": [1e-4, 1]},
    "label_smoothing": {"uniform": [0.05, 0.35]},
}


def compute_accuracy(config, lr=0.01, smoothing=0.2, smoothing_weight=4.0):
    """Return an accuracy whose maximum is 0.9, at the given values."""
    distance = 0.3 * math.log10(config.rates[0] / lr) ** 2
    return 0.1 + 0.8 * math.exp(-distance - smoothing_weight * (config.label_smoothing - smoothing) ** 2)


def compute_converging_curve(epoch):
    return 1 - 0.5 * math.exp(-0.7 * epoch)


def write_search(
    path, objective=compute_accuracy, space=SPACE, *, trials=24, seed=0, curve=compute_converging_curve, noise=0.003,
    samples=10_000, prune=True, adaptive=False, metric="val_accuracy", classes=("a", "b"), errors=(), files=None,
    confirm=None, test_metrics=None, extra_metrics=None,
):  # fmt: skip
    """Write a search with random sampling and median pruning on four workers, and return its snapshot.

    `objective` returns a config's final accuracy, or None if it diverges. The first trials fail with `errors`. The
    best trial gets `files` as its checkpoints, by epoch, and `test_metrics`. `confirm` has the final accuracy of each
    top trial's replicates.
    """
    space = Space.load({**space, "search": {"trials": trials, "confirm": 3 if confirm else 0}})
    generator = random.Random(seed)
    epochs = space.base.epochs
    stored_events = []
    best_rows = {}
    rung_scores = {2: [], 6: []}
    clocks = [0.0] * 4
    params_by_trial = {}

    def run_trial(trial, params, final_score, **replicate):
        worker = clocks.index(min(clocks))

        def add_event(event_type, **fields):
            stored_events.append({"type": event_type, "elapsed": clocks[worker], "trial": trial, **fields})

        add_event("trial", params=params, **replicate)
        add_event("start", state="running")
        add_event("placed", node=f"node{worker // 2}", gpus=[str(worker % 2)], precision="fp32", threads=1)
        if not replicate and len(params_by_trial) <= len(errors):
            clocks[worker] += 0.5
            error = errors[len(params_by_trial) - 1]
            add_event("end", state="failed", error=error, traceback='File "model.py", line 7')
            return
        if final_score is None:
            clocks[worker] += 0.5
            add_event("end", state="diverged", error="nan")
            return
        offset = generator.gauss(0, noise * 0.8)
        rows = []
        for epoch in range(1, epochs + 1):
            clocks[worker] += 1
            score = min(1, max(0.001, final_score * curve(epoch) + offset + generator.gauss(0, noise * 0.6)))
            peers = rung_scores.get(epoch, []) if prune and not replicate and epoch < epochs else []
            is_pruned = len(peers) >= 3 and sum(peer > score for peer in peers) > len(peers) / 2
            peers.append(score)
            rows.append({"epoch": epoch, "lr": [0.1 / epoch] * 2, "val_accuracy": score, "val_loss": -math.log(score)})
            rows[-1] |= extra_metrics or {}
            if is_pruned:
                add_event("epoch", state="pruned", row=rows[-1], seconds=1.0)
                return
            add_event("epoch", state="completed" if epoch == epochs else "running", row=rows[-1], seconds=1.0)
        if not replicate:
            best_rows[trial] = max(rows, key=lambda row: row["val_accuracy"])

    def get_top_trials():
        return sorted(best_rows, key=lambda trial: -best_rows[trial]["val_accuracy"])[:3]

    def sample_near(center, domain):
        if domain.key not in center or not hasattr(domain, "to_quantile"):
            return domain.from_quantile(generator.random())
        quantile = domain.to_quantile(center[domain.key]) + generator.gauss(0, 0.15)
        return domain.from_quantile(1 - abs(1 - abs(quantile)))

    while len(params_by_trial) < space.trials:
        center = {}
        if adaptive and best_rows and len(params_by_trial) >= 10:
            center = params_by_trial[generator.choice(get_top_trials())]
        params = space.sample_params(lambda domain: sample_near(center, domain))  # noqa: B023
        if space.size is None or params not in params_by_trial.values():
            trial = f"{len(params_by_trial):04d}"
            params_by_trial[trial] = params
            run_trial(trial, params, objective(space.get_config(params)))
    for trial, final_score in zip(get_top_trials(), confirm or (), strict=False):
        for number in range(1, 4):
            run_trial(f"{trial}-{number}", params_by_trial[trial], final_score, rerun_of=trial, seed=number)

    final_events = []
    for epoch, content in (files or {}).items():
        checkpoint = Checkpoint.create(get_top_trials()[0], epoch, 0, content)
        checkpoint.sha256.update({name: compute_checksum(file) for name, file in content.items()})
        final_events.append(events.PartialEpochSaved(trial=get_top_trials()[0], checkpoint=checkpoint))
        for name, file in content.items():
            LocalStorage(path).write(f"{checkpoint.path}/{name}", file)
    if test_metrics:
        trial = get_top_trials()[0]
        final_events.append(events.TrialTested(trial=trial, epoch=best_rows[trial]["epoch"], metrics=test_metrics))
    final_events.append(events.LaunchEnded(state="finished" if best_rows else "failed"))
    stored_events.sort(key=lambda event: event["elapsed"])
    stored_events += [events.serialize_event(event) | {"elapsed": max(clocks)} for event in final_events]
    return _write_experiment(path, space, stored_events, metric, samples, classes)


def run_simulated_search(path, objective, space=SPACE, *, trials=24, seed=0, noise=0.003, samples=10_000, **search):
    """Run the product's controller, sampler and pruner on `objective(config, epoch)`, and return the snapshot."""
    space = Space.load({**space, "seed": seed, "search": {"trials": trials, **search}})
    memory = MemoryJournal(ExperimentState(Objective("val_accuracy", "max")))
    controller = SearchController(LaunchPlan(space), memory)
    generator = random.Random(seed)
    offsets = [generator.gauss(0, noise * 0.8) for _ in range(trials)]
    while job := controller.start_job(WorkerInfo()):
        while not controller.is_job_over(job.trial_id):
            epoch = len(memory.state.all_trials[job.trial_id].history) + 1
            score = objective(job.config, epoch) + offsets[int(job.trial_id)] + generator.gauss(0, noise * 0.6)
            memory.elapsed += 1
            result = EpochResult(
                {"epoch": epoch, "val_accuracy": score}, 1.0, checkpoint=CheckpointData(epoch, 0, {STATE_FILE: b""})
            )
            controller.record_result(job.trial_id, result)
        controller.finish_job(job.trial_id)
    for trial in memory.state.trials:
        memory.append(events.CheckpointsDropped(trial=trial.id, names=list(trial.checkpoints)))
    memory.append(events.LaunchEnded(state="finished"))
    return _write_experiment(path, space, map(events.serialize_event, memory.events), "val_accuracy", samples, "ab")


def _write_experiment(path, space, stored_events, metric, sample_count, classes):
    data = {"train": 1000, "val": sample_count, "test": sample_count, "classes": list(classes), "shape": [1, 8, 8]}
    mode = "min" if metric == "val_loss" else "max"
    manifest = {"name": "formula", "space": space.to_json_dict(), "metric": metric, "mode": mode, "data": data}
    write_manifest(LocalStorage(path), manifest)
    Path(path, "journal.jsonl").write_bytes(journal.encode_events(stored_events))
    return ExperimentSnapshot.open(path)
