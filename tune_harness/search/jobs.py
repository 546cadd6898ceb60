"""The messages between the controller and a worker: jobs in one direction, step results in the other."""

from dataclasses import dataclass

from tune_harness.experiment.checkpoints import Files
from tune_harness.experiment.events import TrialState
from tune_harness.experiment.ranking import EpochMetrics
from tune_harness.space import Config


@dataclass(frozen=True)
class WorkerInfo:
    """Where a worker runs."""

    node: str = "localhost"
    gpus: tuple[str, ...] = ()
    threads: int = 1


@dataclass(frozen=True)
class Job:
    """Train a trial from a checkpoint until the controller ends the job, or score a checkpoint on the test split."""

    trial_id: str
    config: Config
    files: Files | None = None
    """The checkpoint. None starts the trial from its first epoch."""
    metric: str | None = None
    """The metric that each epoch must report."""
    recorded_precision: str | None = None
    """The precision of the experiment's first trial."""
    averaged_epochs: tuple[int, ...] = ()
    """The epochs in which the trial also scores its averaged weights, for the pruner."""
    rungs: tuple[int, ...] = ()
    """The epochs after which the pruner may end the job."""
    is_test: bool = False
    start_epoch: int = 0
    """The number of epochs that `files` has finished."""
    must_measure_first: bool = False
    """Whether the runner returns its `MeasurementResult` before it trains, since that may end the trial."""


@dataclass(frozen=True)
class CheckpointData:
    """A checkpoint on its way from a runner to the journal."""

    epoch: int
    """The number of finished epochs."""
    step: int
    """Steps into the next epoch; 0 at an epoch's end."""
    files: Files


@dataclass(frozen=True)
class SettingsResult:
    """The numeric settings of the trial. A runner reports them first, and again if they change."""

    precision: str | None = None
    optimizations: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    """Why optimizations were dropped. The controller logs each distinct one once."""


@dataclass(frozen=True)
class MeasurementResult:
    """The parameter count and the latency of the trial's model. The built-in loop reports them once in each job."""

    measurements: dict[str, float]


@dataclass(frozen=True)
class ProgressResult:
    """The trial is inside an epoch."""

    fraction: float | None = None
    """Of the epoch, done so far."""
    checkpoint: CheckpointData | None = None


@dataclass(frozen=True)
class EpochResult:
    """The trial finished an epoch."""

    row: EpochMetrics
    seconds: float = 0.0
    """The time that this job spent on the epoch."""
    averaged_row: EpochMetrics | None = None
    """The metrics of the averaged weights, in the job's `averaged_epochs`."""
    checkpoint: CheckpointData | None = None
    can_pause: bool = True
    """Whether the trial could continue from here in another job."""
    can_complete: bool = True
    """Whether the last epoch completes the trial. If not, code runs after it, and an `EndResult` follows."""


@dataclass(frozen=True)
class TestResult:
    """The metrics on the test split."""

    metrics: dict[str, float | None]


@dataclass(frozen=True)
class EndResult:
    """The trial has completed, diverged or failed."""

    state: TrialState
    error: str | None = None
    traceback: str | None = None
    is_out_of_memory: bool = False
    is_fatal: bool = False
    """Whether the error would fail every trial. It ends the search, unless a trial has a score.

    With the state `INTERRUPTED` the cause is outside the trial: the search always ends, and the trial stays unfinished.
    """


@dataclass(frozen=True)
class FilesResult:
    """The user's code read or imported files that the launch had not seen."""

    digests: dict[str, str]


@dataclass(frozen=True)
class OutputResult:
    """The end of what the trial's program has printed."""

    text: str


type StepResult = (
    SettingsResult
    | MeasurementResult
    | OutputResult
    | FilesResult
    | ProgressResult
    | EpochResult
    | TestResult
    | EndResult
)
