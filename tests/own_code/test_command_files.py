"""The checks and the fingerprint of a `command`, before any trial."""

import shlex

import pytest

from tests.own_code.scripts import write_script_space
from tune_harness import InputError
from tune_harness.api.dry_run import run_dry_run
from tune_harness.api.options import Options
from tune_harness.space import Space
from tune_harness.trial.command_runner import CommandWorkload

FILES = {
    "helper.py": "import package.inner",
    "package/__init__.py": "",
    "package/inner.py": "# inner",
    "package/__main__.py": "from . import inner",
    "settings.json": "{}",
    "run.sh": "#!/bin/sh",
    "unused.py": "",
}


def compute_fingerprint(directory, command):
    values = {"command": command, "working_directory": str(directory), "search": {"metric": "score", "mode": "max"}}
    return CommandWorkload.open(Space.load(values)).fingerprint


@pytest.fixture
def project(tmp_path):
    directory = tmp_path / "project"
    (directory / "package").mkdir(parents=True)
    for name, text in {**FILES, "train.py": "import helper, optional_library"}.items():
        (directory / name).write_text(text)
    (directory / "run.sh").chmod(0o755)
    return directory


@pytest.mark.parametrize(
    ("command", "edited_file", "is_tracked"),
    [
        ("python -u train.py", "train.py", True),
        ("python train.py", "helper.py", True),
        ("python train.py", "package/inner.py", True),
        ("python -m package", "package/inner.py", True),
        ("python -m torch.distributed.run --standalone train.py", "helper.py", True),
        ("python train.py --config=settings.json", "settings.json", True),
        ("./run.sh", "run.sh", True),
        ("python train.py -m .5", "unused.py", False),
        ("python train.py --results results.yaml", "results.yaml", False),
        ("python train.py --save-config=used.yaml", "used.yaml", False),
        ("python train.py --confusion-matrix matrix.png", "matrix.png", False),
    ],
)
def test_fingerprint_covers_code_and_not_outputs(project, command, edited_file, is_tracked):
    original = compute_fingerprint(project, command.split())
    with (project / edited_file).open("a") as file:
        file.write("\n# edited")
    assert (compute_fingerprint(project, command.split()) != original) == is_tracked


def test_fingerprint_is_independent_of_locations(project, tmp_path, monkeypatch):
    original = compute_fingerprint(project, ["python", "train.py"])
    (tmp_path / "optional_library.py").write_text("# unrelated")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert compute_fingerprint(project.rename(tmp_path / "moved"), ["python", "train.py"]) == original


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("pythn train.py", "no executable program 'pythn'"),
        ("./train.py", "no executable program './train.py'"),
        ("python trian.py", "no file 'trian.py'"),
        ("python -u trian.py", "no file 'trian.py'"),
        ("python -m trian", "no Python module 'trian'"),
        ("python -m package.trian", "no Python module 'package.trian'"),
        ("python train.py {rate}", "unknown placeholder {rate}"),
    ],
)
def test_workload_rejects_invalid_command(project, command, message):
    with pytest.raises(InputError, match=message):
        compute_fingerprint(project, command.split())


def test_dry_run_prints_quoted_commands_and_runs_none(tmp_path):
    params = {"x": {"uniform": [0, 1], "guess": 0.25}, "name": "a b; $HOME"}
    space_path = write_script_space(tmp_path, "open('started', 'w')", ["{x}", "{name}"], params=params)
    lines = run_dry_run(Space.load(space_path), Options())
    assert ["0000", "python", "train.py", "0.25", "a b; $HOME"] in map(shlex.split, lines[1:])
    assert not (tmp_path / "started").exists()
