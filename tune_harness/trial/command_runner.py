"""The runner of a user's program (`command`). It needs no torch."""

import codecs
import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tune_harness.cache import Cache
from tune_harness.errors import HarnessError
from tune_harness.experiment.checkpoints import OUTPUT_PREFIX, Files
from tune_harness.experiment.events import TrialState
from tune_harness.search.jobs import (
    CheckpointData,
    EndResult,
    EpochResult,
    Job,
    OutputResult,
    ProgressResult,
    SettingsResult,
    StepResult,
    WorkerInfo,
)
from tune_harness.space import CommandConfig, Space, format_command
from tune_harness.trial.command_files import compute_command_fingerprint, get_search_path
from tune_harness.trial.metric_parser import MetricParser
from tune_harness.trial.progress_bars import Metrics
from tune_harness.trial.runner import WorkloadDescription, describe_external_workload

MAX_OUTPUT_BYTES = 4 * 2**30
_READ_BYTES = 2**16
_OUTPUT_INTERVAL_SECONDS = 5.0
_QUOTED_LINE_COUNT = 10


class CommandRunner:
    """Implements `TrialRunner`. The program runs under `tune_harness.supervisor`, and is never paused."""

    can_close = True

    def __init__(self, factory: CommandRunnerFactory, job: Job) -> None:
        config: CommandConfig = job.config  # type: ignore[assignment]
        self._factory = factory
        self._config = config
        self._trial_id = job.trial_id
        self._metric = job.metric or ""
        self._parser = MetricParser(
            self._metric, config.search.metric_pattern, config.epochs, config.search.constraints
        )
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._output_directory = Path(tempfile.mkdtemp(prefix="trial-output-"))
        self._process: subprocess.Popen[bytes] | None = None
        self._scores: list[float | None] = []
        self._epoch_start_time = time.monotonic()
        self._output_time = 0.0
        self._sent_tail = ""

    def train_until(self, deadline: float) -> list[StepResult]:
        results: list[StepResult] = []
        if self._process is None:
            if error := self._factory.check_code(self._config):
                return [EndResult(TrialState.INTERRUPTED, error, is_fatal=True)]
            self._process = self._start_process()
            results.append(SettingsResult())
        reports, has_exited = self._read_reports(deadline)
        is_output_due = reports or has_exited or time.monotonic() - self._output_time > _OUTPUT_INTERVAL_SECONDS
        if is_output_due and (tail := self._parser.tail) != self._sent_tail:
            self._sent_tail = tail
            self._output_time = time.monotonic()
            results.append(OutputResult(tail))
        results += map(self._create_epoch_result, reports)
        if has_exited:
            results += self._create_end_results(self._process.wait())
        # A program may be silent for hours. Without a result the driver would consider this worker unresponsive.
        return results or [ProgressResult()]

    def save_checkpoint(self) -> CheckpointData | None:
        return None

    def load_checkpoint(self, files: Files) -> None:
        raise NotImplementedError("A command starts from its first epoch.")

    def close(self) -> None:
        if self._process:
            self._process.communicate()  # It closes the supervisor's input, which ends the process tree.
        shutil.rmtree(self._output_directory, ignore_errors=True)

    def _start_process(self) -> subprocess.Popen[bytes]:
        arguments = format_command(self._config, str(self._output_directory), self._trial_id)
        supervisor = [sys.executable, "-P", "-m", "tune_harness.supervisor", json.dumps(self._factory.environment)]
        return subprocess.Popen(
            [*supervisor, self._output_directory, *arguments],
            cwd=self._config.working_directory,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def _read_reports(self, deadline: float) -> tuple[list[Metrics], bool]:
        """Read output up to a report, its end or `deadline`. Return the reports, and whether the output has ended."""
        assert self._process and self._process.stdout
        descriptor = self._process.stdout.fileno()
        while select.select([descriptor], [], [], max(0, deadline - time.monotonic()))[0]:
            content = os.read(descriptor, _READ_BYTES)
            reports = self._parser.parse_output(self._decoder.decode(content), is_last=not content)
            if reports or not content or time.monotonic() > deadline:
                return reports, not content
        return [], False

    def _create_epoch_result(self, metrics: Metrics) -> EpochResult:
        self._scores.append(metrics[self._metric])
        seconds = time.monotonic() - self._epoch_start_time
        self._epoch_start_time += seconds
        return EpochResult({"epoch": len(self._scores), **metrics}, seconds, can_pause=False, can_complete=False)

    def _create_end_results(self, exit_code: int) -> list[StepResult]:
        lines = [line for line in self._parser.tail.splitlines() if line.strip()]
        if exit_code:
            error = f"The command exited with code {exit_code}."
            if lines:
                error += f" Its last line: {lines[-1].strip()}"
            return [EndResult(TrialState.FAILED, error, is_out_of_memory="CUDA out of memory" in self._parser.tail)]
        if not self._scores:
            return [EndResult(TrialState.FAILED, self._describe_missing_metric(lines), is_fatal=True)]
        if all(score is None for score in self._scores):
            return [EndResult(TrialState.DIVERGED, f"{self._metric} was never finite")]
        results: list[StepResult] = []
        if files := self._read_output_directory():
            results.append(ProgressResult(checkpoint=CheckpointData(len(self._scores), 0, files)))
        return [*results, EndResult(TrialState.COMPLETED)]

    def _describe_missing_metric(self, lines: list[str]) -> str:
        if pattern := self._config.search.metric_pattern:
            rule = f"No line of the command's output matched search.metric_pattern '{pattern}'."
        else:
            rule = (
                f"The command never printed search.metric as '{self._metric}=0.9' or '{self._metric}: 0.9'. "
                "For another form, set search.metric_pattern."
            )
        if not lines:
            return f"{rule} It printed nothing."
        return "\n    ".join([f"{rule} Its output ended with:", *lines[-_QUOTED_LINE_COUNT:]])

    def _read_output_directory(self) -> Files:
        paths = sorted(path for path in self._output_directory.rglob("*") if path.is_file())
        if (byte_count := sum(path.stat().st_size for path in paths)) > MAX_OUTPUT_BYTES:
            raise HarnessError(
                f"{{output_directory}} holds {byte_count / 2**30:.1f} GiB, but at most {MAX_OUTPUT_BYTES // 2**30} GiB "
                "is stored with a trial. Let the command write larger files elsewhere, named by {trial_id}."
            )
        return {f"{OUTPUT_PREFIX}{path.relative_to(self._output_directory)}": path.read_bytes() for path in paths}


class CommandRunnerFactory:
    """Implements `RunnerFactory` for a user's program."""

    def __init__(self, fingerprint: str, environment: Mapping[str, str | None]) -> None:
        self._fingerprint = fingerprint
        self.environment = environment
        """The variables that differ from the worker's. None removes one."""

    def create_runner(self, job: Job) -> CommandRunner:
        return CommandRunner(self, job)

    def evaluate_checkpoint(self, job: Job) -> list[StepResult]:
        raise NotImplementedError("A command has no test split.")

    def is_usable(self) -> bool:
        return True

    def check_code(self, config: Any) -> str | None:
        """Return a message if the command's code on this node is not that of the launch. It runs in place."""
        try:
            if compute_command_fingerprint(config) == self._fingerprint:
                return None
        except HarnessError as error:
            return str(error)
        return f"The command's code in {config.working_directory} has changed since the launch. Restore it, and resume."


@dataclass(frozen=True)
class CommandWorkload:
    """Implements `Workload` for a space with `command`."""

    fingerprint: str
    python_path: str | None
    """The driver's `PYTHONPATH`. A worker's has this interpreter's libraries, which would break another Python."""
    entries: tuple[str, ...] = ()

    @classmethod
    def open(cls, space: Space) -> CommandWorkload:
        return cls(compute_command_fingerprint(space.base), os.environ.get("PYTHONPATH"))  # type: ignore[arg-type]

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"command": self.fingerprint}

    def run_preflight(self, space: Space, cache: Cache) -> WorkloadDescription:
        return describe_external_workload(space, self.fingerprints)

    def verify_files(self, digests: Mapping[str, str]) -> None:
        """Do nothing: the files that another process opens are not recorded."""

    def create_runner_factory(self, space: Space, cache: Cache, worker: WorkerInfo) -> CommandRunnerFactory:
        environment = {
            "PATH": get_search_path(),
            "PYTHONPATH": self.python_path,
            "PYTHONUNBUFFERED": "1",
            "COLUMNS": "400",  # Rich wraps at 80 columns in a pipe, which can separate a name from its value.
            "OMP_NUM_THREADS": str(worker.threads),
        }
        if not worker.gpus or space.base.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        factory = CommandRunnerFactory(self.fingerprint, environment)
        if error := factory.check_code(space.base):
            raise HarnessError(f"{error} A command's directory must be the same on every node.")
        return factory
