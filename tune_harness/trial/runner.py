"""The interfaces between the engine and the code that trains. They need neither Ray nor torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tune_harness.cache import Cache
from tune_harness.experiment.checkpoints import Files
from tune_harness.experiment.ranking import Objective
from tune_harness.search.jobs import CheckpointData, Job, StepResult, WorkerInfo
from tune_harness.space import Space


class TrialRunner(Protocol):
    """Trains one trial in this process, a bounded time at once, so that the driver can act between two calls."""

    @property
    def can_close(self) -> bool:
        """Whether `close` can end the trial now. If not, only the end of the process does."""

    def train_until(self, deadline: float) -> list[StepResult]:
        """Train until there is a result that the driver must act on, or until the deadline.

        Args:
            deadline: A value of `time.monotonic()`.

        Returns:
            The results since the last call, in order. The first of a trial is a `SettingsResult`.

        Raises:
            Exception: Any error of the training code. The trial has then failed.
        """

    def save_checkpoint(self) -> CheckpointData | None:
        """Return a checkpoint of the trial as it is now, or None if it cannot make one on request."""

    def load_checkpoint(self, files: Files) -> None:
        """Continue from the files of an earlier checkpoint. Call it before the first `train_until`."""

    def close(self) -> None:
        """End the trial, and free all that it holds."""


class RunnerFactory(Protocol):
    """Creates the runners of one worker, and holds what they share, such as the device and the opened data."""

    def create_runner(self, job: Job) -> TrialRunner:
        """Return a runner at the start of the job's trial."""

    def evaluate_checkpoint(self, job: Job) -> list[StepResult]:
        """Score the job's checkpoint on the test split. The last result is a `TestResult`."""

    def is_usable(self) -> bool:
        """Return whether this worker can run another trial after an error."""


@dataclass(frozen=True)
class WorkloadDescription:
    """What the checks before the first trial found."""

    objective: Objective
    manifest_fields: dict[str, Any]
    """The fields of `experiment.json` that depend on the workload, with `fingerprints` and `data` among them."""
    notices: Sequence[str] = ()
    """Messages for the user."""


def describe_external_workload(space: Space, fingerprints: dict[str, str]) -> WorkloadDescription:
    """Describe a user's function or program, whose space states the metric and whose data is its own."""
    search = space.base.search
    assert search.metric and search.mode
    return WorkloadDescription(Objective(search.metric, search.mode), {"fingerprints": fingerprints, "data": {}})


class Workload(Protocol):
    """The data and code of a search. It is opened on the driver, pickles, and runs on any node that has `entries`."""

    @property
    def fingerprints(self) -> dict[str, str]:
        """A digest of the content of each part, for the experiment's identity."""

    @property
    def entries(self) -> tuple[str, ...]:
        """The keys of the cache entries that a node needs."""

    def run_preflight(self, space: Space, cache: Cache) -> WorkloadDescription:
        """Check, on the driver, for what would make every trial fail.

        Raises:
            InputError: The space, the data or the code is invalid.
        """

    def verify_files(self, digests: Mapping[str, str]) -> None:
        """Check the files that earlier trials reported in a `FilesResult`.

        Raises:
            InputError: A file has changed.
        """

    def create_runner_factory(self, space: Space, cache: Cache, worker: WorkerInfo) -> RunnerFactory:
        """Prepare this process for trials.

        Raises:
            HarnessError: The worker cannot train, as when its GPU is unusable.
        """
