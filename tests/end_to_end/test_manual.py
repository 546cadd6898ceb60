"""The manual's commands and the shipped spaces, run as they are written."""

import re
import shlex

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import tune_harness as th
from tests.forked import run_forked_cli
from tests.support import ONE_WORKER, ROOT
from tune_harness.api.dry_run import run_dry_run
from tune_harness.api.options import Options
from tune_harness.space import Space
from tune_harness.space.file import list_shipped_spaces

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = re.compile(r"^(?:tune-harness|python -m tune_harness) ([^>#\n]+)", re.MULTILINE)


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.slow
def test_documented_commands_run_in_order(tmp_path):
    digits = load_digits(n_class=3)
    for row in range(120):
        path = tmp_path / ("photos" if row % 4 else "new-photos") / str(digits.target[row]) / f"{row}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((digits.images[row] * 15).astype(np.uint8)).save(path)
    text = "".join([*read_code_blocks("README.md", "sh"), *read_code_blocks("docs/commands.md", "sh")])
    for command in dict.fromkeys(map(str.strip, COMMAND.findall(text))):
        run_forked_cli(*shlex.split(command), cwd=tmp_path, env=ONE_WORKER)
    runs = {name: th.Experiment.open(tmp_path / "runs" / name) for name in ("photos", "next", "final")}
    assert {name: len(run.trials) for name, run in runs.items()} == {"photos": 32, "next": 24, "final": 1}
    assert th.evaluate(tmp_path / "best.pt", data=tmp_path / "new-photos")["accuracy"] > 0.9


def test_documented_training_utilities_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(read_code_blocks("docs/python.md", "python")[-1], {})
    assert sorted(path.name for path in tmp_path.glob("checkpoints/*")) == ["checkpoint_000004", "checkpoint_000009"]


@pytest.mark.parametrize("name", list_shipped_spaces())
@pytest.mark.slow
def test_shipped_space_trains(name):
    offline = {
        "finetune": [("model.weights", None)],
        "maml_omniglot": [("data", "digits"), ("task.episodes", 64), ("task.eval_episodes", 4)],
    }
    lines = run_dry_run(Space.load(name, offline.get(name, [])), Options(gpus_per_trial=0))
    assert any(line.startswith("Time:") for line in lines)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
