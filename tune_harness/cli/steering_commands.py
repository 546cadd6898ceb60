"""The commands that steer a search from another terminal or host."""

from typing import Annotated

from typer import Option

from tune_harness.cli import flags
from tune_harness.cli.output import print_lines


def enqueue(
    location: flags.Dir,
    assignments: Annotated[
        list[str], Option("--set", metavar="KEY=VALUE", help="A searched key. The others take the best trial's values.")
    ],
) -> None:
    """Add a trial with values of your choice to a running or ended search."""
    from tune_harness.api.steering import enqueue_trial
    from tune_harness.display.describe import describe_settings
    from tune_harness.display.result import format_resume_command
    from tune_harness.experiment.events import SearchStatus
    from tune_harness.experiment.reader import ExperimentSnapshot
    from tune_harness.space.overrides import parse_assignment

    snapshot = ExperimentSnapshot.open(location)
    params = enqueue_trial(snapshot, map(parse_assignment, assignments))
    lines = [f"Enqueued {describe_settings(snapshot.space.get_sampled_values(params))}"]
    if snapshot.status != SearchStatus.RUNNING:
        lines.append(f"Run it:  {format_resume_command(snapshot)}")
    print_lines(lines)


def stop(
    location: flags.Dir,
    trial: Annotated[str | None, Option(metavar="ID", help="End only this trial, for good.")] = None,
) -> None:
    """End a running search so that it can be resumed, or end one trial."""
    from tune_harness.api.steering import request_stop
    from tune_harness.experiment.reader import ExperimentSnapshot

    request_stop(ExperimentSnapshot.open(location), trial)
    print_lines([f"Requested the end of {'the search' if trial is None else f'trial {trial}'}."])
