"""The commands that train."""

import shlex
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from tune_harness.cli import flags
from tune_harness.cli.output import print_lines, run_with_stdout_redirected
from tune_harness.errors import InputError
from tune_harness.messages import get_logger

if TYPE_CHECKING:
    from tune_harness.experiment.reader import ExperimentSnapshot

logger = get_logger(__name__)


def search(
    context: typer.Context,
    space: Annotated[
        str | None,
        Option(metavar="NAME|FILE", help="A shipped space, or a YAML file.", autocompletion=flags.list_space_names),
    ] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="A directory or s3://. By default runs/SPACE-HASH.")] = None,
    data: flags.Data = None,
    model: flags.Model = None,
    objective: flags.Objective = None,
    trials: flags.Trials = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Epochs of each trial.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="The seed of the sampler and of the trials.")] = None,
    warm_start: Annotated[str | None, Option(metavar="DIR", help="An earlier search to learn from.")] = None,
    time_budget: flags.TimeBudget = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Replace the value at a dotted key.")
    ] = None,
    gpus_per_trial: flags.Gpus = None,
    cpus_per_trial: flags.Cpus = None,
    address: flags.Address = None,
    cache_dir: flags.CacheDir = None,
    tensorboard: flags.Tensorboard = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Check everything and estimate time and disk.")] = False,
    version: Annotated[bool, Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """Search hyperparameters for a PyTorch model: tune-harness --space lr_sweep --data photos/

    The same command again continues a search that was stopped or killed.
    """
    if version:
        from importlib import metadata

        print_lines([f"tune-harness {metadata.version('tune-harness')}"])
        raise typer.Exit
    if context.invoked_subcommand:
        if any(value is not None and value is not False and value != () for value in context.params.values()):
            raise InputError(f"The flags of `{context.invoked_subcommand}` come after it. Those before start a search.")
        return
    if space is None:
        raise InputError("--space is missing. `spaces` lists the shipped ones.")
    from tune_harness.api.launch import LaunchRequest, launch_search
    from tune_harness.api.options import Options, get_shorthand_overrides
    from tune_harness.space import Space
    from tune_harness.space.overrides import parse_assignment

    options = Options(time_budget, gpus_per_trial, cpus_per_trial, address, cache_dir, tensorboard=tensorboard)
    overrides = [
        *map(parse_assignment, assignments or []),
        *get_shorthand_overrides(data, model, None, trials, epochs, seed, warm_start, objective),
    ]
    loaded = Space.load(space, overrides)
    if dry_run:
        from tune_harness.api.dry_run import run_dry_run

        print_lines(run_with_stdout_redirected(lambda: run_dry_run(loaded, options)))
    else:
        run_search(lambda: launch_search(LaunchRequest(loaded, out, options)), options.to_flags())


def resume(
    location: flags.Dir,
    trials: flags.Trials = None,
    time_budget: flags.TimeBudget = None,
    data: flags.Data = None,
    model: flags.Model = None,
    task: flags.Task = None,
    objective: flags.Objective = None,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Run the failed trials again.")] = False,
    gpus_per_trial: flags.Gpus = None,
    cpus_per_trial: flags.Cpus = None,
    address: flags.Address = None,
    cache_dir: flags.CacheDir = None,
    tensorboard: flags.Tensorboard = False,
) -> None:
    """Continue or extend a search. --data, --model, --task and --objective say where the same ones are now."""
    from tune_harness.api.launch import resume_search
    from tune_harness.api.options import Options, get_shorthand_overrides

    options = Options(time_budget, gpus_per_trial, cpus_per_trial, address, cache_dir, retry_failed, tensorboard)
    run_search(
        lambda: resume_search(
            location, get_shorthand_overrides(data, model, task, trials, objective=objective), options
        ),
        options.to_flags(),
    )


def retrain(
    location: flags.Dir,
    epochs: Annotated[int | None, Option(metavar="N", help="Warm-up and milestones are stretched to fit.")] = None,
    trial: flags.TrialId = None,
    with_val: Annotated[
        bool, Option("--with-val", help="Train on the validation split too, and keep the last epoch.")
    ] = False,
    out: Annotated[str | None, Option(metavar="DIR", help="By default runs/SPACE-retrain-HASH.")] = None,
    data: flags.Data = None,
    model: flags.Model = None,
    task: flags.Task = None,
    objective: flags.Objective = None,
    gpus_per_trial: flags.Gpus = None,
    cpus_per_trial: flags.Cpus = None,
    address: flags.Address = None,
    cache_dir: flags.CacheDir = None,
    tensorboard: flags.Tensorboard = False,
) -> None:
    """Train the best config again, for longer or with more data."""
    from tune_harness.api.options import Options, get_shorthand_overrides
    from tune_harness.api.retrain import retrain_trial

    options = Options(None, gpus_per_trial, cpus_per_trial, address, cache_dir, tensorboard=tensorboard)
    overrides = get_shorthand_overrides(data, model, task, objective=objective)
    run_search(lambda: retrain_trial(location, trial, epochs, with_val, out, overrides, options), options.to_flags())


def run_search(start: Callable[[], ExperimentSnapshot], resource_flags: list[str]) -> None:
    """Call `start` and print its result, or after a signal the command that resumes, with `resource_flags`."""
    from tune_harness.api.signals import Interrupted
    from tune_harness.display.describe import format_command
    from tune_harness.display.result import format_continuation, format_result, raise_if_failed

    try:
        snapshot = run_with_stdout_redirected(start)
    except KeyboardInterrupt as interrupt:
        stopped = interrupt if isinstance(interrupt, Interrupted) else Interrupted(signal.SIGINT)
        command = shlex.join(["python", "-m", "tune_harness", *sys.argv[1:]])
        if stopped.location:
            command = format_command("resume", stopped.location, *resource_flags)
        logger.info(f"{stopped} To go on:\n{command}")
        raise typer.Exit(128 + stopped.number) from None
    raise_if_failed(snapshot)
    from tune_harness.report.advice import get_advice

    report = f"Report:  {format_command('report', snapshot.storage.location)}"
    advice_lines = [f"Advice:  {advice.text}" for advice in get_advice(snapshot)]
    print_lines([*format_result(snapshot), report, *advice_lines, *format_continuation(snapshot, resource_flags)])
