import re

import pytest

import tune_harness as th
from tests.support import BackgroundProcess, run_cli
from tune_harness.api.dry_run import run_dry_run
from tune_harness.api.options import Options
from tune_harness.space import Space

pytestmark = pytest.mark.slow

MODELS = """
from torch import nn

def five_classes():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 5))

def for_larger_images(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, num_classes))
"""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--space", "lr_swep"], "Did you mean 'lr_sweep'?"),
        (["--space", "lr_sweep", "--set", "init.std=0.1"], "would have no effect"),
        (["--space", "lr_sweep", "--time-budget", "soon"], "--time-budget soon: it must be"),
        (["--space", "lr_sweep", "--address", "127.0.0.1:1"], "No Ray cluster answers"),
        (["--space", "lr_sweep", "--data", "missing/"], "missing"),
        (["--space", "lr_sweep", "--cpus-per-trial", 4096], "no node has that"),
        (["status", "."], "is not an experiment"),
    ],
)
def test_invalid_command_exits_2_and_leaves_no_file_or_process(tmp_path, arguments, message):
    (tmp_path / "work").mkdir()
    with BackgroundProcess(*arguments, log=tmp_path / "log", cwd=tmp_path / "work") as command:
        assert command.process.wait() == 2
        assert not command.list_processes()
    assert message in command.output.splitlines()[-1]
    assert "Traceback" not in command.output
    assert not list((tmp_path / "work").iterdir())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": "convnett"}, "Did you mean 'convnet'?"),
        ({"model": {"args": {"widht": 3}}}, "Did you mean 'width'?"),
        ({"model": {"args": {"dropout": {"uniform": [0, 2]}}}}, "model.args.dropout"),
        ({"model": "models.py:five_classes"}, "the data has 10 classes"),
        ({"model": "models.py:for_larger_images"}, "did not get through the model: RuntimeError: "),
        ({"groups": {"stem": "conv1.*", "rest": "*"}}, "stem"),
        ({"search": {"metric": "val_acuracy"}}, "Did you mean 'val_accuracy'?"),
        ({"task": "clasify"}, "Did you mean 'classify'?"),
        ({"task": {"ways": 5}}, "task.ways: unknown key"),
    ],
)
def test_preflight_rejects_invalid_space(tmp_path, values, message):
    (tmp_path / "models.py").write_text(MODELS)
    with pytest.raises(th.InputError, match=re.escape(message)):
        run_dry_run(Space.load({"data": "digits", **values}, directory=tmp_path), Options())


def test_launch_does_not_modify_unrelated_directory(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    assert "thesis.tex" in run_cli("--space", "lr_sweep", "--out", tmp_path, code=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_dry_run_describes_search_and_writes_nothing(tmp_path):
    output = run_cli("--space", "recipe", "--model", "mlp", "--dry-run", cwd=tmp_path).stdout
    for fact in (
        "1,257 to train",
        "Classes: 0, 1, 2",
        "parameters: body",
        "0000  optimizer",
        "s an epoch",
        "MB a checkpoint",
    ):
        assert fact in output
    assert not list(tmp_path.iterdir())
