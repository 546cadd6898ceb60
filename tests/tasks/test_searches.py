"""Each task as a real search that is killed and resumed, and then what a user does with its result."""

import json
import re
from copy import deepcopy
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest
import torch
from ruamel.yaml import YAML
from sklearn.datasets import load_digits, make_friedman1
from torch.nn.functional import cross_entropy

import tune_harness as th
from tests.kills import assert_resumes_after_kills
from tests.tasks.spaces import CLASSIFY, EXAMPLE_DIRECTORY, FEW_SHOT, GENERATE, set_task_settings
from tune_harness.models import conv4

pytestmark = pytest.mark.slow


@pytest.fixture
def run_killed_search(tmp_path):
    """Runs a search with one kill, and checks that its metrics are unchanged and that its export scores the same."""

    def run(space, *arguments, **user_code):
        if isinstance(space, dict):
            YAML().dump(space, tmp_path / "space.yaml")
            space = tmp_path / "space.yaml"
        experiment = assert_resumes_after_kills(["--space", space, "--trials", 1, *arguments], tmp_path, kills=1)
        (trial,), best = experiment.trials, experiment.best
        every = trial.config["checkpoints"]["keep_every"] or len(trial.history)
        kept = {saved["epoch"] for saved in trial.checkpoints}
        assert kept == {best.epoch, *range(every, len(trial.history) + 1, every)}
        export = experiment.export(tmp_path / "best.safetensors")
        scores = th.evaluate(export, split="val", **user_code)
        assert scores == pytest.approx({name: trial.history[best.epoch - 1][f"val_{name}"] for name in scores})
        assert th.evaluate(experiment.path) == pytest.approx(best.test)
        return experiment, export

    return run


def test_few_shot_search_resumes_and_adapts(run_killed_search, alphabets, tmp_path, capsys):
    # The trial has a larger head than the space's first value would give it.
    space = set_task_settings(
        FEW_SHOT, ways={"choice": [3, 4], "guess": 4}, inner_lr=[0.2, 0.3], eval_inner_steps=2, episodes=24
    )
    experiment, export = run_killed_search(space | {"data": alphabets("ABCD"), "epochs": 8})
    assert experiment.best.config["task"]["ways"] == 4 and experiment.best.score > 0.6

    assert th.evaluate(export, data=alphabets("CDEF")) == th.evaluate(export, data=alphabets("EF"))
    assert re.search(r"Excluding 12 classes seen in training.*C \(6\).*D \(6\)", capsys.readouterr().err)
    # With no new class, only the search's own test classes are left.
    assert th.evaluate(export, data=alphabets("ABCD")) == pytest.approx(experiment.best.test)

    paths = sorted(Path(alphabets("EF")).glob("E/character[0-3]/*.png"))
    drawings = torch.tensor(np.array([iio.imread(path) for path in paths])).float()
    drawings = torch.nn.functional.interpolate(drawings[:, None], 28, mode="area").view(4, 6, 1, 28, 28)
    support, labels, queries = drawings[:, 0], torch.arange(4), drawings[:, 1:].flatten(0, 1)
    learner = th.load(export)
    before = deepcopy(learner.state_dict())
    classifier = learner.adapt(support, labels)
    torch.testing.assert_close(learner.state_dict(), before, rtol=0, atol=0)

    expected_model = conv4(4, 1, 28, **space["model"]["args"])
    expected_model.load_state_dict(torch.load(experiment.export(tmp_path / "best.pt"), weights_only=True))
    groups = [
        {"params": expected_model.blocks.parameters(), "lr": 0.2},
        {"params": expected_model.head.parameters(), "lr": 0.3},
    ]
    optimizer = torch.optim.SGD(groups)
    for _ in range(2):
        optimizer.zero_grad()
        cross_entropy(expected_model(1 - support), labels).backward()
        optimizer.step()
    torch.testing.assert_close(classifier(queries), expected_model(1 - queries), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(
        classifier(queries[:1]), expected_model(1 - torch.cat([queries[:1], support]))[:1], rtol=1e-3, atol=1e-3
    )
    for wrong in ((support, labels + 1), (support, labels[1:]), (support.byte(), labels)):
        with pytest.raises(th.InputError, match=r"^adapt"):
            learner.adapt(*wrong)
    with pytest.raises(th.InputError, match="draws no samples"):
        experiment.export(tmp_path / "samples.png")


def test_generate_search_resumes_and_exports_samples(run_killed_search, tmp_path):
    experiment, export = run_killed_search(
        GENERATE | {"epochs": 12, "batch_size": 32, "checkpoints": {"keep_every": 4}}
    )
    directory, kept = Path(experiment.path), experiment.trials[0].checkpoints
    grids = [directory / saved["path"] / "samples.png" for saved in kept]
    assert sorted(directory.rglob("samples.png")) == grids

    best = iio.imread(directory / experiment.best.checkpoint / "samples.png")
    png, jpg, gif = (experiment.export(tmp_path / f"samples.{suffix}") for suffix in ("png", "jpg", "gif"))
    np.testing.assert_array_equal(iio.imread(png), best)
    assert np.abs(iio.imread(jpg).astype(int) - best).mean() < 2
    np.testing.assert_array_equal(iio.imread(gif, mode="L"), [iio.imread(grid) for grid in grids])

    torch.manual_seed(0)
    first = th.load(export).sample(9)[0, 0].detach()
    np.testing.assert_allclose(best[1:49:6, 1:49:6], first * 255, atol=1)
    average_digit = load_digits().images.mean(0) / 16
    assert np.corrcoef(first.flatten(), average_digit.flatten())[0, 1] > 0.7


def test_joined_search_resumes_and_weights_sources(run_killed_search, large_digits, create_trainer):
    data = {"source": ["digits", large_digits], "augment": {"crop": 1}}
    experiment, _ = run_killed_search(CLASSIFY | {"data": data, "epochs": 9})
    assert experiment.data["classes"] == list("0123456789")
    parts = create_trainer(CLASSIFY | {"data": data}).task.context.split("val").parts
    row, counts = experiment.trials[0].history[-1], {source: len(parts[source]) for source in ("digits", "large")}
    assert experiment.data["val"] == sum(counts.values())
    weighted = np.average([row[f"val_accuracy/{source}"] for source in counts], weights=list(counts.values()))
    assert row["val_accuracy"] == pytest.approx(weighted) and weighted > 0.5


def test_example_task_search_resumes_and_predicts(run_killed_search, tmp_path):
    user_code = {
        "model": f"{EXAMPLE_DIRECTORY}/regression.py:make_model",
        "task": f"{EXAMPLE_DIRECTORY}/regression.py:Regression",
    }
    experiment, export = run_killed_search(EXAMPLE_DIRECTORY / "space.yaml", **user_code)
    assert (experiment.metric, experiment.mode) == ("val_rmse", "min")
    assert 0.1 <= experiment.best.config["task"]["huber_delta"] <= 3
    # The best straight line misses by 2.5.
    assert experiment.best.test["rmse"] < 1.5

    features, target = make_friedman1(100, random_state=1)
    np.savetxt(table := tmp_path / "new.csv", np.column_stack([features, target]), delimiter=",", header="names")
    scales = json.loads(Path(f"{export}.json").read_text())["preprocessing"]["standardise"]
    inputs = torch.tensor((features - scales["features"]["mean"]) / scales["features"]["std"]).float()
    predicted = (
        th.load(export, **user_code)(inputs).detach().numpy() * scales["target"]["std"] + scales["target"]["mean"]
    )
    assert th.evaluate(experiment.path, data=table)["mae"] == pytest.approx(np.abs(predicted - target).mean(), rel=1e-4)
