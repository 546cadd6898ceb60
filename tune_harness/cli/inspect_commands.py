"""The commands that read an experiment or a space."""

import gc
from typing import Annotated, Any

from typer import Argument, Option

from tune_harness.cli import flags
from tune_harness.cli.output import print_json, print_lines, run_with_stdout_redirected
from tune_harness.errors import InputError


def show_status(
    location: flags.Dir,
    trial: Annotated[
        str | None, Option(metavar="ID", help="One trial: its epochs, and its traceback if it failed.")
    ] = None,
    as_json: flags.Json = False,
    as_csv: Annotated[
        bool, Option("--csv", help="Print a row for each trial, or with --trial for each epoch.")
    ] = False,
) -> None:
    """Show a running, stopped or finished search."""
    from tune_harness.display.result import print_status
    from tune_harness.display.spreadsheet import format_csv
    from tune_harness.display.trial import format_trial
    from tune_harness.experiment.reader import ExperimentSnapshot
    from tune_harness.experiment.status import get_status, get_trial_rows, get_trial_status, read_trial_output

    if as_json and as_csv:
        raise InputError("Give --json or --csv, not both.")
    # The collector would walk a long journal's many small objects again and again, and free none.
    gc.disable()
    snapshot = ExperimentSnapshot.open(location)
    record = None if trial is None else snapshot.get_trial(trial)
    if as_json and record:
        details = {"traceback": record.traceback, "output": read_trial_output(snapshot, record)}
        print_json(get_trial_status(snapshot, record) | details)
    elif as_json:
        print_json(get_status(snapshot))
    elif as_csv:
        print(format_csv(record.history if record else get_trial_rows(snapshot)), end="")
    elif record:
        print_lines(format_trial(snapshot, record))
    else:
        print_status(snapshot)


def export(
    location: flags.Dir,
    to: Annotated[
        str,
        Option(
            metavar="FILE", help=".pt, .h5, .safetensors, .onnx, .pt2; the config: .yaml; samples: .png, .jpg, .gif"
        ),
    ],
    trial: flags.TrialId = None,
    epoch: flags.Epoch = None,
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Change a prefix of the keys.")] = None,
    force: flags.Force = False,
    model: flags.Model = None,
    task: flags.Task = None,
) -> None:
    """Write the weights of the best epoch of the best trial."""
    from tune_harness.api.experiment import Experiment

    if invalid := [pair for pair in rename or [] if "=" not in pair]:
        raise InputError(f"--rename {invalid[0]}: write OLD=NEW, such as features=backbone.")
    renames = dict(pair.split("=", 1) for pair in rename or [])
    choice: dict[str, Any] = {"trial": trial, "epoch": epoch, "model": model, "task": task}
    path = run_with_stdout_redirected(
        lambda: Experiment.open(location).export(to, rename=renames, force=force, **choice)
    )
    print_lines([f"Wrote {path}"])


def evaluate(
    path: Annotated[str, Argument(metavar="DIR|FILE", help="An experiment, or an exported file.")],
    split: Annotated[str, Option(metavar="val|test", help="The split to score.")] = "test",
    data: flags.Data = None,
    model: flags.Model = None,
    task: flags.Task = None,
    trial: flags.TrialId = None,
    epoch: flags.Epoch = None,
    cache_dir: flags.CacheDir = None,
    as_json: flags.Json = False,
) -> None:
    """Score the best weights on the test split, or on all of --data."""
    from tune_harness.api import functions
    from tune_harness.display.describe import describe_score

    choice: dict[str, Any] = {"trial": trial, "epoch": epoch, "model": model, "task": task}
    metrics = run_with_stdout_redirected(
        lambda: functions.evaluate(path, split=split, data=data, cache_dir=cache_dir, **choice)
    )
    if as_json:
        print_json(metrics)
    else:
        print_lines([f"{name} {describe_score(value)}" for name, value in metrics.items()])


def list_spaces(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="Print this one's file.", autocompletion=flags.list_space_names)
    ] = None,
    schema: Annotated[bool, Option("--schema", help="Print the JSON Schema of a space file, for editors.")] = False,
) -> None:
    """List the shipped spaces."""
    from tune_harness.space.file import find_space, list_shipped_spaces, read_space_file

    if schema:
        from tune_harness.space.json_schema import build_json_schema

        print_json(build_json_schema())
    elif name:
        print_lines(find_space(name).read_text().splitlines())
    else:
        print_lines(
            [f"{name:16} {read_space_file(path)['description']}" for name, path in list_shipped_spaces().items()]
        )
