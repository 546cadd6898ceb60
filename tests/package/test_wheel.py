"""The package as a user gets it: built, installed elsewhere, and run without the checkout."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import torch

from tests.support import ROOT
from tune_harness.models import convnet

PACKAGES = ("tune_harness", "search_spaces")


def run_command(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, as setuptools leaves a `build` directory behind and would pack what is stale in it."""
    source = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run_command(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=source)
    return next(source.glob("dist/*.whl"))


@pytest.mark.slow
def test_wheel_contains_exactly_the_package_files(wheel):
    files = (path for name in PACKAGES for path in (ROOT / name).rglob("*") if "__pycache__" not in path.parts)
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {path.relative_to(ROOT).as_posix() for path in files if path.is_file()}


@pytest.mark.slow
def test_installed_wheel_searches_resumes_and_exports(wheel, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    command = tmp_path / "env/bin/tune-harness"
    run_command(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel, cwd=tmp_path
    )
    # This adds our dependencies. Python runs no .pth file in a directory added so, which excludes an editable install.
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    locations = run_command(
        python, "-c", "import sys, tune_harness; print(tune_harness.__file__, sys.path)", cwd=tmp_path
    )
    assert locations.startswith(str(site))
    assert repr(str(ROOT)) not in locations

    run_command(command, "--space", "lr_sweep", "--trials", "1", "--epochs", "2", "--out", "run", cwd=tmp_path)
    run_command(command, "resume", "run", "--trials", "2", cwd=tmp_path)
    run_command(command, "export", "run", "--to", "best.pt", cwd=tmp_path)
    status = json.loads(run_command(command, "status", "run", "--json", cwd=tmp_path))
    assert (status["state"], len(status["trials"])) == ("finished", 2)
    weights = torch.load(tmp_path / "best.pt", weights_only=True)
    convnet(num_classes=10, in_channels=1, image_size=8).load_state_dict(weights)


@pytest.mark.slow
def test_pyproject_declares_every_imported_package():
    def normalize_name(requirement):
        return re.sub(r"[._]", "-", re.match(r"[\w.-]+", requirement)[0]).lower()

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name not in ("test", "dev")]
    declared = {normalize_name(line) for lines in (project["dependencies"], *extras) for line in lines}
    imported = set()
    for file in Path(ROOT, "tune_harness").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported |= {name.partition(".")[0] for name in names}
    distributions = packages_distributions()
    third_party = imported - sys.stdlib_module_names - set(PACKAGES)
    assert "torch" in third_party
    assert not {
        name for name in third_party if declared.isdisjoint(map(normalize_name, distributions.get(name, [name])))
    }
