"""Mistakes that are found before any trial starts."""

import numpy as np
import pytest

from tests.support import run_cli
from tests.tasks.spaces import CLASSIFY, EXAMPLE_DIRECTORY, FEW_SHOT, GENERATE, REGRESSION, set_task_settings
from tune_harness.errors import InputError


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (set_task_settings(FEW_SHOT, ways=6), "6-way episodes need at least 12 classes.* has 10"),
        (set_task_settings(FEW_SHOT, ways={"choice": [5, 21]}), "needs 21 classes.* only 5, or 20 with their views"),
        (FEW_SHOT | {"data": {"source": "digits", "val": 3}}, "needs 5 classes.* val split of digits has only 3"),
        (
            set_task_settings(FEW_SHOT, shots=100, queries=90),
            r"100 \+ 90, so each class needs 190 images.* as few as 1\d\d",
        ),
        (set_task_settings(FEW_SHOT, ways=1), "task.ways is 1"),
        (set_task_settings(FEW_SHOT, shot=1), "Did you mean 'shots'"),
        (set_task_settings(FEW_SHOT, inner_lr=[0.1] * 3), "3 rates, but groups has 2"),
        (set_task_settings(FEW_SHOT, eval_shots={"int": [1, 2]}), "eval_shots can't be a domain"),
        (set_task_settings(FEW_SHOT, split_by="folder"), "requires nested classes such as 'Greek/alpha'"),
        (FEW_SHOT | {"data": {"source": "digits", "size": [8, 6]}}, "rotations needs square images.* 8x6"),
        (FEW_SHOT | {"model": {"name": "mlp", "args": {"num_classes": 3}}}, "needs 5 logits"),
        (GENERATE | {"model": "convnet"}, "lacks loss and sample.* 'vae'"),
        (GENERATE | {"label_smoothing": 0.1}, "label_smoothing would have no effect"),
        (set_task_settings(GENERATE, kl_weight=-1), "task.kl_weight is -1"),
        (GENERATE | {"task": "generat"}, "Did you mean 'generate'"),
        (set_task_settings(REGRESSION, huber_delta={"uniform": [0, 1]}), "task.huber_delta is 0"),
        (REGRESSION | {"task": f"{EXAMPLE_DIRECTORY}/regression.py:make_model"}, "must be a class"),
        (REGRESSION | {"data": "missing.csv"}, "missing.csv"),
        (REGRESSION | {"data": {"source": "friedman", "augment": {"flip": True}}}, "augment would have no effect"),
        (REGRESSION | {"data": {"source": "friedman", "val": 5000}}, "too few of the 2,000"),
        (REGRESSION | {"search": {"metric": "val_accuracy"}}, "no such metric"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_preflight_error_names_key_and_values(run_launch_checks, space, message):
    with pytest.raises(InputError, match=message):
        run_launch_checks(space)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def batches", "def batch", "Regression lacks the method batches"),
        ('"rmse": "min"', '"rmse": "low"', "needs an attribute like metrics"),
        ("delta=self.huber_delta", "reduction='none'", "loss.. must return a tensor with one value"),
        ("table[:, -1]}", "table[1:, -1]}", "must have one length.* 9"),
        ('"target"])\n\n    def model', '"targets"])\n\n    def model', "Did you mean 'target'"),
    ],
)
def test_preflight_rejects_protocol_violation(run_launch_checks, tmp_path, old, new, message):
    (tmp_path / "broken.py").write_text((EXAMPLE_DIRECTORY / "regression.py").read_text().replace(old, new))
    np.savetxt(tmp_path / "rows.csv", np.arange(30).reshape(10, 3), delimiter=",", header="a,b,c")
    with pytest.raises(InputError, match=message):
        run_launch_checks(REGRESSION | {"task": f"{tmp_path}/broken.py:Regression", "data": f"{tmp_path}/rows.csv"})


def test_joined_sources_reject_incompatible_channels(run_launch_checks, tmp_path):
    for channels in (3, 4):
        images = np.random.default_rng(0).integers(256, size=(20, 8, 8, channels), dtype=np.uint8)
        np.savez(tmp_path / f"with{channels}.npz", images=images, labels=np.arange(20) % 2)
    with pytest.raises(InputError, match="with3 has 3 channels, which can't be converted to 4"):
        run_launch_checks(CLASSIFY | {"data": {"source": [f"{tmp_path}/with3.npz", f"{tmp_path}/with4.npz"]}})


@pytest.mark.slow
def test_command_exits_2_and_writes_nothing(tmp_path):
    result = run_cli("--space", "few_shot", "--set", "task.shots=500", cwd=tmp_path, code=2)
    assert "task.shots + task.queries is 500" in result.stderr.splitlines()[-1]
    assert not list(tmp_path.iterdir())
