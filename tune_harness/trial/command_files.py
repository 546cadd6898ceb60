"""The program and the code files that a space's `command` names."""

import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from tune_harness.errors import InputError
from tune_harness.space import CommandConfig
from tune_harness.usercode import compute_fingerprint
from tune_harness.usercode.files import FileVersion
from tune_harness.usercode.sources import Source, SourceCollector, iter_absolute_names

_SCRIPT_SUFFIXES = (".py", ".sh", ".r", ".jl", ".js", ".pl", ".rb", ".lua")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")
_CONFIG_FLAG = re.compile(r"(?i)-.*(config|conf|cfg)(?![a-z])")
_OUTPUT_FLAG = re.compile(r"(?i)-o$|.*[-_](out|save|log|result|dump|write|report)")
_MODULE_NAME = re.compile(r"\w+(\.\w+)*")


def get_search_path() -> str:
    """Return the `PATH` of a command. It starts with this interpreter's directory, so that `python` is this one."""
    return os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])


def compute_command_fingerprint(config: CommandConfig) -> str:
    """Hash the scripts and config files that the command names, and the user's modules that its Python code imports.

    Other files are omitted, since an argument may name a file that the program writes.

    Raises:
        InputError: The working directory, the program, its script or its Python module does not exist.
    """
    directory = Path(config.working_directory)
    if not directory.is_dir():
        raise InputError(f"working_directory: there is no directory {directory}.")
    files = _find_program_files(config.command[0], directory)
    modules: dict[str, Source] = {}
    for flag, value in _iter_literal_arguments(config.command):
        is_script = value.lower().endswith(_SCRIPT_SUFFIXES)
        is_config = value.lower().endswith(_CONFIG_SUFFIXES) or _CONFIG_FLAG.match(flag)
        has_entry_point = bool(files or modules)
        if flag == "-m" and _MODULE_NAME.fullmatch(value) and not has_entry_point:
            modules = _collect_modules([f"{value}.__main__"], [directory])
            if config.command[:3] in (["python", "-m", value], ["python3", "-m", value]):
                _check_module(value, modules, directory)
        elif is_script or (is_config and not (flag.startswith("-") and _OUTPUT_FLAG.match(flag))):
            if os.path.isfile(directory / value):
                files.append(directory / value)
            elif is_script and not has_entry_point and not re.search(r"\s", value):
                raise InputError(f"command: there is no file '{value}' in {directory}.")
    digests = {source.digest for source in modules.values()}
    for file in files:
        digests.add(FileVersion.read(file).digest)
        if file.suffix == ".py":
            names = iter_absolute_names(Source.read(file).imports, None)
            digests |= {
                source.digest for source in _collect_modules(names, [file.resolve().parent, directory]).values()
            }
    return compute_fingerprint(sorted(digests))


def _find_program_files(program: str, directory: Path) -> list[Path]:
    """Check that `program` exists, and return its path if it is the user's own, under `directory`."""
    if "{" in program:
        return []
    location = shutil.which(directory / program if os.sep in program else program, path=get_search_path())
    if location is None:
        raise InputError(f"command: there is no executable program '{program}' on the PATH or in {directory}.")
    path = Path(location)
    is_interpreter = re.fullmatch(r"python[\d.]*", path.name)
    if os.sep in program and not is_interpreter and path.resolve().is_relative_to(directory.resolve()):
        return [path]
    return []


def _iter_literal_arguments(command: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each value that has no placeholder, after its flag (`--flag=value`) or else the preceding argument."""
    for previous, argument in pairwise(command):
        flag, value = previous, argument
        if argument.startswith("-"):
            flag, _, value = argument.partition("=")
        if value and "{" not in value:
            yield flag, value


def _collect_modules(names: Iterable[str], roots: Sequence[Path]) -> dict[str, Source]:
    # This process's working directory is not on the program's import path, and differs between launches and nodes.
    collector = SourceCollector(roots, [Path.cwd()])
    for name in names:
        collector.add(name)
    return collector.sources


def _check_module(name: str, user_modules: dict[str, Source], directory: Path) -> None:
    is_library = not user_modules and importlib.util.find_spec(name.partition(".")[0]) is not None
    if name not in user_modules and not is_library:
        raise InputError(f"command: there is no Python module '{name}', installed or in {directory}.")
