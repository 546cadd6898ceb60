"""What an experiment records about the program that launched it."""

import platform
import sys
from importlib.metadata import version

_PACKAGES = ("tune-harness", "torch", "torchvision", "ray", "numpy", "optuna")


def get_command() -> list[str]:
    """Return this process's command. The arguments of a user's own program are omitted: they may hold credentials."""
    if sys.argv[0].endswith(("tune-harness", "tune_harness/__main__.py")):
        return ["tune-harness", *sys.argv[1:]]
    return sys.argv[:1]


def get_versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}}
