import sys
from pathlib import Path
from textwrap import dedent

import pytest

from tune_harness.space import Space
from tune_harness.trial.components import TrialComponents


@pytest.fixture(autouse=True)
def _restore_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def write_project(tmp_path, monkeypatch):
    """Write files into the working directory, which is `tmp_path / "project"`."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")

    def write_files(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(dedent(text))

    return write_files


@pytest.fixture
def open_components(cache, tmp_path):
    """Return a function that gives the components and the config of a space on 30 random 4x4 images."""
    import numpy as np

    data_path = tmp_path / "images.npz"
    np.savez(data_path, x=np.random.default_rng(0).integers(256, size=(30, 4, 4), dtype=np.uint8), y=np.arange(30) % 3)

    def open_space(model="model.py:make", task="classify", args=None, format_version=2):
        values = {"data": str(data_path), "model": {"name": model, "args": args or {}}, "task": {"name": task}}
        space = Space.load(values)
        variants = map(space.get_config, space.iter_boundary_params())
        return TrialComponents.open(space.base, cache, format_version, variants), space.base

    return open_space
