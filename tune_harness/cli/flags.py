"""The flags and arguments that several commands share."""

from typing import Annotated

from typer import Argument, Option

Dir = Annotated[str, Argument(metavar="DIR", help="The experiment: a directory, or s3://bucket/prefix.")]
Data = Annotated[
    list[str] | None, Option("--data", metavar="SOURCE", help="A name or a path. Repeat it to join several.")
]
Model = Annotated[
    str | None, Option("--model", metavar="MODEL", help="A built-in or torchvision name, or file.py:callable.")
]
Task = Annotated[str | None, Option("--task", metavar="TASK", help="A built-in task, or file.py:Class.")]
Objective = Annotated[
    str | None, Option("--objective", metavar="FUNCTION", help="Your training function, as file.py:callable.")
]
Trials = Annotated[int | None, Option("--trials", metavar="N", help="Trials in all, over every launch.")]
TimeBudget = Annotated[str | None, Option("--time-budget", metavar="90m", help="Time in all, over every launch.")]
TrialId = Annotated[str | None, Option("--trial", metavar="ID", help="A trial other than the best.")]
Epoch = Annotated[int | None, Option("--epoch", metavar="N", help="An epoch other than the trial's best.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Force = Annotated[bool, Option("--force", help="Replace the file if it exists.")]
Tensorboard = Annotated[
    bool, Option("--tensorboard", help="Also write TensorBoard curves, into the experiment's logs/.")
]
Gpus = Annotated[
    str | None,
    Option("--gpus-per-trial", metavar="1|0.25|0|auto", help="By default 1 where there are GPUs."),
]
Cpus = Annotated[int | None, Option("--cpus-per-trial", metavar="N", help="The cores, and threads, of each trial.")]
Address = Annotated[
    str | None,
    Option("--address", metavar="HOST:PORT|local", help="By default RAY_ADDRESS, else your cluster here, else local."),
]
CacheDir = Annotated[str | None, Option("--cache-dir", metavar="DIR", help="Where decoded data is kept.")]


def list_space_names(incomplete: str) -> list[str]:
    """Return the shipped spaces that start with `incomplete`, for the shell's completion."""
    from tune_harness.space.file import list_shipped_spaces

    return [name for name in list_shipped_spaces() if name.startswith(incomplete)]
