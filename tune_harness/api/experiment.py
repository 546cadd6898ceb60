"""An experiment, as Python programs see it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tune_harness.api.steering import enqueue_trial, request_stop
from tune_harness.errors import InputError, format_option
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.status import get_best_trial, get_trial_rows, get_trial_status
from tune_harness.space import CommandConfig

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class BestTrial:
    trial: str
    epoch: int
    score: float
    config: dict[str, Any]
    checkpoint: str | None
    test: dict[str, float] | None
    confirmed: dict[str, Any] | None


@dataclass(frozen=True)
class TrialResult:
    id: str
    state: str
    config: dict[str, Any]
    history: list[dict[str, Any]]
    checkpoints: list[dict[str, Any]]
    node: str | None
    gpus: list[str]
    error: str | None
    measurements: dict[str, float]


class Experiment:
    """An experiment as it was when it was opened. The attributes are the fields of `status --json`."""

    def __init__(self, snapshot: ExperimentSnapshot) -> None:
        self._snapshot = snapshot
        self.path = snapshot.storage.location
        self.state = snapshot.status.value
        self.metric = snapshot.objective.metric
        self.mode = snapshot.objective.mode
        self.data: dict[str, Any] = snapshot.manifest["data"]

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Experiment:
        """Read the experiment in a directory or at an `s3://` URL. It writes nothing, and imports no Ray or torch.

        Raises:
            InputError: `path` holds no experiment.
        """
        return cls(ExperimentSnapshot.open(path))

    @cached_property
    def best(self) -> BestTrial | None:
        best = get_best_trial(self._snapshot)
        return BestTrial(**best) if best else None

    @cached_property
    def trials(self) -> list[TrialResult]:
        return [TrialResult(**get_trial_status(self._snapshot, trial)) for trial in self._snapshot.state.trials]

    def dataframe(self) -> pandas.DataFrame:
        """Return one row for each trial, with its sampled values and the metrics of its best epoch."""
        import pandas

        return pandas.DataFrame(get_trial_rows(self._snapshot))

    def export(
        self,
        to: str | os.PathLike[str],
        *,
        trial: str | int | None = None,
        epoch: int | None = None,
        rename: Mapping[str, str] | None = None,
        force: bool = False,
        model: Any = None,
        task: Any = None,
    ) -> Path:
        """Write a trial's weights, graph, samples or config.

        Args:
            to: The file. Its suffix selects the format; `.yaml` gives the config as a space that runs once.
            trial: The trial's id. By default the best.
            epoch: An epoch that has a checkpoint. By default the trial's best.
            rename: Prefixes of the keys, and their replacements.
            force: Replace an existing file.
            model: For a graph, the model if it was a Python object. Likewise `task`.

        Returns:
            The path of the file.

        Raises:
            InputError: The file exists, or the format cannot hold this model.
        """
        from tune_harness.export import space_file

        if Path(to).suffix.lower() in space_file.SUFFIXES:
            if epoch is not None or rename:
                options = f"{format_option('epoch')} and {format_option('rename')}"
                raise InputError(f"{options} would have no effect on {os.fspath(to)}, which holds no weights.")
            return space_file.export_space(self._snapshot, to, trial, force)

        if not self._snapshot.space.is_builtin:
            return self._export_user_files(Path(to).expanduser(), trial, epoch, rename or {}, force)

        from tune_harness.export.trained import TrainedModel
        from tune_harness.export.writing import export_model

        return export_model(
            TrainedModel.from_experiment(self.path, trial, epoch), Path(to), rename or {}, force, model, task
        )

    def enqueue(self, values: Mapping[str, Any]) -> None:
        """Add a trial to a running search, or to the next `resume` of an ended one.

        Args:
            values: Values of searched keys, by dotted key. The other searched keys take the best trial's values.

        Raises:
            InputError: A key is not searched, a value is invalid, or a trial has these values already.
        """
        enqueue_trial(ExperimentSnapshot(self._snapshot.storage), values.items())

    def stop(self, trial: str | int | None = None) -> None:
        """Ask the driver to end one trial for good, or by default the search, which can then be resumed.

        Raises:
            InputError: The trial has ended or does not exist, or the search is not running.
        """
        request_stop(ExperimentSnapshot(self._snapshot.storage), trial)

    def analysis(self) -> dict[str, Any]:
        """Return what `report --json` prints: the best trial with its uncertainty, `importance` and `advice`."""
        from tune_harness.report.analysis import analyze_search
        from tune_harness.report.search_analysis import SearchAnalysis

        return analyze_search(SearchAnalysis(self._snapshot))

    def report(
        self, to: str | os.PathLike[str] | None = None, *, histograms: str | None = None, force: bool = False
    ) -> str:
        """Write the HTML page, by default into the experiment. Return its location."""
        from tune_harness.report.writing import write_report

        return write_report(self._snapshot, to, histograms, force)[0]

    def refine(self, to: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Write the next space to search, and return its path."""
        from tune_harness.report.refinement import refine_space

        return refine_space(self._snapshot, to, force)[0]

    def _export_user_files(
        self, to: Path, trial: str | int | None, epoch: int | None, renames: Mapping[str, str], force: bool
    ) -> Path:
        from tune_harness.export.user_code import export_command_output, export_function_weights

        snapshot = ExperimentSnapshot(self._snapshot.storage)  # A running search may have replaced its checkpoints.
        if not isinstance(snapshot.space.base, CommandConfig):
            return export_function_weights(snapshot, to, trial, epoch, renames, force)
        if epoch is not None or renames:
            options = f"{format_option('epoch')} and {format_option('rename')}"
            raise InputError(f"{options} would have no effect on a command's output directory.")
        return export_command_output(snapshot, to, trial, force)

    def __repr__(self) -> str:
        best = f", best {self.metric} {self.best.score:.4g}" if self.best else ""
        return f"<Experiment {self.path}: {self.state}, {len(self._snapshot.state.trials)} trials{best}>"
