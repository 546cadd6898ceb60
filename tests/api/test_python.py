import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
import torch

import tune_harness as th
from tests.support import get_histories

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    directory = tmp_path_factory.mktemp("program")
    script = shutil.copy(Path(__file__).with_name("program.py"), directory)
    process = subprocess.run([sys.executable, script, "results.json"], cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return SimpleNamespace(
        **json.loads((directory / "results.json").read_text()), directory=directory, messages=process.stderr
    )


def test_run_trains_python_objects_in_existing_ray_session(program):
    assert program.messages.count("the Ray that this program started") == 3
    assert program.ray_still_works
    first = th.Experiment.open(program.first)
    assert (first.state, first.data["train"]) == ("finished", 420)
    assert min(first.best.score, program.accuracy_on_all) > 0.8
    assert program.is_own_class


def test_run_does_not_reuse_results_after_cell_edit(program):
    assert program.repeated == program.first != program.edited
    assert get_histories(program.edited) != get_histories(program.first)
    assert "the model at <python Net> has changed" in program.error_message
    assert program.messages.count("is not the code that was trained") == 1


def test_load_imports_no_code_from_export(program, tmp_path):
    (imported := program.directory / "model.py.imported").unlink()
    path = th.Experiment.open(program.from_file).export(tmp_path / "best.h5")
    metadata_path = tmp_path / "best.h5.json"
    metadata = json.loads(metadata_path.read_text())
    code = metadata["config"]["model"]["name"]
    for section, key in (("model", "name"), ("task", "name"), ("data", "source"), ("data", "test")):
        config = metadata["config"] | {"model": {"name": "convnet"}}
        config[section] = config[section] | {key: code}
        fingerprints = metadata["fingerprints"] | {"model_code": "convnet"}
        metadata_path.write_text(json.dumps(metadata | {"config": config, "fingerprints": fingerprints}))
        with pytest.raises(th.InputError, match="your own"):
            th.evaluate(path)
    metadata_path.write_text(json.dumps(metadata))
    with pytest.raises(th.InputError, match="your own"):
        th.load(path)
    assert not imported.exists()
    th.load(path, model=code)
    assert imported.exists()


def test_export_writes_selected_trial_and_epoch_in_each_format(program, tmp_path):
    experiment = th.Experiment.open(program.from_file)
    trial = next(trial for trial in experiment.trials if trial.id != experiment.best.trial)
    choice = {"trial": int(trial.id), "epoch": 1}
    reference = runpy.run_path(str(program.directory / "model.py"))["Net"](10).eval()
    reference.load_state_dict(torch.load(Path(experiment.path, trial.checkpoints[0]["path"], "weights.pt")))

    renamed = experiment.export(tmp_path / "m.pt", rename={"body.0": "conv"}, **choice)
    assert torch.equal(torch.load(renamed, weights_only=True)["conv.weight"], reference.body[0].weight)
    scores = th.evaluate(renamed, split="val", model=type(reference))
    assert scores["loss"] == pytest.approx(trial.history[0]["val_loss"], rel=1e-5)

    session = onnxruntime.InferenceSession(experiment.export(tmp_path / "m.onnx", **choice))
    graph = torch.export.load(experiment.export(tmp_path / "m.pt2", **choice)).module()
    preprocessing = json.loads((tmp_path / "m.onnx.json").read_text())["preprocessing"]
    for batch in (1, 7):
        images = torch.rand(batch, 1, 8, 8)
        logits = reference((images - preprocessing["mean"][0]) / preprocessing["std"][0])
        torch.testing.assert_close(graph(images), logits)
        torch.testing.assert_close(torch.tensor(session.run(None, {"input": images.numpy()})[0]), logits)
