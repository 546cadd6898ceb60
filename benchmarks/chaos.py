"""Inject faults at random times into real searches, and check that nothing is lost.

    python -m benchmarks.chaos --faults 100 --seed 0 [--kind function]

Searches alternate between a cluster of two nodes and a private Ray. The first failed assertion ends the run, and the
directory that it prints at the start is then kept.
"""

import argparse
import json
import os
import random
import re
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import psutil

import tune_harness as th
from tests.cluster.local import LocalCluster
from tests.faults.fault_injection import MODEL_NAME, FaultInjectionFixture
from tests.forked import ForkedProcess
from tests.support import count_epochs, get_histories, wait_until
from tune_harness.experiment.reader import ExperimentSnapshot

EPOCHS = 15
STEPS_PER_EPOCH = 8
TRIALS = list("abcdefgh")
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
STARTUP_FAULT_FRACTION = 0.25
STEP_DELAY_SECONDS = 0.03


class ChaosRunner:
    def __init__(self, directory: Path, seed: int, exit_timeout: float, kind: str) -> None:
        model = {"name": MODEL_NAME, "args": {"fault_type": {"grid": TRIALS}, "delay_seconds": STEP_DELAY_SECONDS}}
        search = {"trials": len(TRIALS), "sampler": "random", "stop": "none"}
        self.fixture = FaultInjectionFixture(directory, model=model, epochs=EPOCHS, search=search)
        if kind == "function":
            space = {
                "objective": f"{Path(__file__).resolve().with_name('chaos_objective.py')}:train",
                "params": {
                    "name": {"grid": TRIALS},
                    "steps_per_epoch": STEPS_PER_EPOCH,
                    "delay_seconds": STEP_DELAY_SECONDS,
                },
                "epochs": EPOCHS,
                "search": {**search, "metric": "loss", "mode": "min"},
            }
            (directory / "space.yaml").write_text(json.dumps(space))
        self.rng = random.Random(seed)
        self.exit_timeout = exit_timeout
        self.injected: Counter[str] = Counter()
        self.totals: Counter[str] = Counter()
        self.max_lost_steps = 0
        self.max_exit_seconds = 0.0

    def run(self, faults: int) -> None:
        fixture = self.fixture
        base_env = fixture.env
        with fixture.start() as baseline:
            assert baseline.process.wait() == 0, baseline.output
        self.expected = get_histories(fixture.out)
        self.batches = self.pop_batches()
        with LocalCluster(fixture.env) as self.cluster:
            self.cluster.add_node(1)
            self.cluster.add_node(1)
            fault_iterators = (
                self.iter_fault_types("worker", "node", "driver", "signal"),
                self.iter_fault_types("worker", "driver", "signal"),
            )
            for number in count():
                if self.injected.total() >= faults:
                    return
                fixture.out = fixture.directory / f"search{number}"
                fixture.env = base_env | ({"RAY_ADDRESS": "local"} if number % 2 else self.cluster.env)
                self.run_search(fault_iterators[number % 2], faults, every=self.rng.choice(["10m", "0.1s"]))

    def iter_fault_types(self, *fault_types: str) -> Iterator[str]:
        while True:
            yield from self.rng.sample(fault_types, len(fault_types))

    def run_search(self, fault_types: Iterator[str], faults: int, every: str) -> None:
        fixture = self.fixture
        self.shown = {}
        announced = []
        fixture.set_flag("slow")
        while self.get_status() != "finished":
            with fixture.start(*fixture.command, "--set", f"checkpoints.every={every}") as driver:
                self.totals["launches"] += 1
                self.is_driver_signaled = False
                while self.injected.total() < faults and driver.process.poll() is None:
                    self.inject_fault(next(fault_types), driver)
                if self.injected.total() >= faults:
                    fixture.clear_flag("slow")
                if not self.is_driver_signaled:
                    assert driver.process.wait() == 0, driver.output
            assert "Traceback" not in driver.output, driver.output
            announced += re.findall(r"^Trial (\d+) completed", driver.output, re.MULTILINE)
            self.check_stopped(announced)
        assert get_histories(fixture.out) == self.expected, "the numbers differ from the baseline run's"
        self.check_losses()
        self.totals["searches"] += 1

    def inject_fault(self, fault_type: str, driver: ForkedProcess) -> None:
        worker_pid = self.wait_for_injection_time(fault_type, driver)
        self.check_shown()
        if driver.process.poll() is not None:
            return
        if fault_type == "worker":
            if not _is_alive(worker_pid):
                return
            psutil.Process(worker_pid).kill()
        elif fault_type == "node":
            self.cluster.nodes[-1].kill()
            self.cluster.add_node(1)
        else:
            fault_type = self.stop_driver(
                driver, signal.SIGKILL if fault_type == "driver" else self.rng.choice(SIGNALS)
            )
        self.injected[fault_type] += 1
        out = self.fixture.out
        print(f"{self.injected.total():4} {fault_type:8} {out.name}, at {count_epochs(out)} epochs", flush=True)

    def wait_for_injection_time(self, fault_type: str, driver: ForkedProcess) -> int:
        """Sleep, and return a worker that has trained an epoch: three losses without a checkpoint fail a trial."""

        def list_eligible_workers() -> list[int]:
            workers = self.fixture.read_worker_steps().items()
            return [pid for pid, steps in workers if len(steps) > STEPS_PER_EPOCH and _is_alive(pid)]

        delay_seconds = self.rng.uniform(0, 1.5)
        quantile = self.rng.random()
        is_during_startup = self.rng.random() < STARTUP_FAULT_FRACTION
        if is_during_startup and fault_type != "worker":
            time.sleep(0.2 + 3 * delay_seconds)
            return 0
        wait_until(lambda: list_eligible_workers() or driver.process.poll() is not None)
        time.sleep(delay_seconds)
        workers = sorted(list_eligible_workers()) or [0]
        return workers[int(quantile * len(workers))]

    def stop_driver(self, driver: ForkedProcess, number: signal.Signals) -> str:
        signal_time = time.monotonic()
        self.is_driver_signaled = True
        os.kill(driver.process.pid, number)
        code = driver.process.wait(self.exit_timeout)
        # A signal can come before the handlers are installed, or as the search finishes.
        assert code in (128 + number, -number) or (code == 0 and self.get_status() == "finished"), (code, driver.output)
        seconds_left = signal_time + self.exit_timeout - time.monotonic()
        wait_until(
            lambda: not driver.list_processes() and not any(map(_is_alive, self.fixture.read_worker_steps())),
            seconds_left,
        )
        self.max_exit_seconds = max(self.max_exit_seconds, time.monotonic() - signal_time)
        return "driver" if number == signal.SIGKILL else number.name

    def get_status(self) -> str | None:
        return (
            ExperimentSnapshot.open(self.fixture.out).status
            if (self.fixture.out / "experiment.json").exists()
            else None
        )

    def check_shown(self) -> None:
        """Assert that no shown row has changed. A row holds its time, so one that was trained again would differ."""
        trials = th.Experiment.open(self.fixture.out).trials if self.get_status() else []
        now: dict[str, Any] = {trial.id: trial.history for trial in trials}
        for trial, rows in self.shown.items():
            assert now[trial][: len(rows)] == rows, f"trial {trial} lost a row that was shown"
        for trial, rows in now.items():
            assert [row["epoch"] for row in rows] == list(range(1, len(rows) + 1)), f"trial {trial} has an epoch twice"
        self.shown = now

    def check_stopped(self, announced: list[str]) -> None:
        self.check_shown()
        if self.get_status() is None:
            return
        experiment = th.Experiment.open(self.fixture.out)
        states = {trial.id: trial.state for trial in experiment.trials}
        assert experiment.state in ("interrupted", "finished")
        assert not {"running", "failed"} & set(states.values()), states
        assert len(set(announced)) == len(announced), "a result was announced twice"
        assert all(states[trial] == "completed" for trial in announced), "an announced result is lost"
        if any(self.shown.values()):
            experiment.export(self.fixture.directory / "best.pt", force=True)
            self.totals["exports"] += 1

    def check_losses(self) -> None:
        """Assert a bound on repeated steps. The model logs each batch, so a repeat is a step back in baseline order."""
        for trial, seen in self.pop_batches().items():
            indices = {batch: index for index, batch in enumerate(self.batches[trial])}
            assert len(indices) == EPOCHS * STEPS_PER_EPOCH
            losses = [indices[before] + 1 - indices[after] for before, after in pairwise(seen)]
            assert 0 <= min(losses) <= max(losses) <= 2 * STEPS_PER_EPOCH, f"a fault cost {max(losses)} steps"
            self.max_lost_steps = max(self.max_lost_steps, *losses)
            self.totals["steps done twice"] += sum(losses)

    def pop_batches(self) -> dict[str, list[str]]:
        files = {trial: self.fixture.flag_directory / f"batches-{trial}" for trial in TRIALS}
        batches = {trial: file.read_text().split() for trial, file in files.items()}
        for file in files.values():
            file.unlink()
        return batches

    def format_summary(self) -> str:
        injected = ", ".join(f"{number} {fault_type}" for fault_type, number in self.injected.most_common())
        totals = ", ".join(f"{number} {name}" for name, number in self.totals.items())
        return (
            f"{self.injected.total()} faults: {injected}.\n{totals}.\n"
            f"The most that a fault cost a trial: {self.max_lost_steps / STEPS_PER_EPOCH:.2f} epochs. "
            f"The slowest exit: {self.max_exit_seconds:.1f} s.\n"
            "No shown result was lost or doubled, and every search's numbers equal the baseline run's."
        )


def _is_alive(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return pid > 0 and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kind", choices=["builtin", "function"], default="builtin", help="the kind of the trials")
    parser.add_argument("--exit-timeout", type=float, default=10, help="seconds after a signal, for every process")
    arguments = parser.parse_args()
    directory = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(directory, flush=True)
    os.environ.update(
        RAY_ADDRESS="local", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", TUNE_HARNESS_CACHE=f"{directory}/cache"
    )
    chaos = ChaosRunner(directory, arguments.seed, arguments.exit_timeout, arguments.kind)
    chaos.run(arguments.faults)
    print(chaos.format_summary())
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
