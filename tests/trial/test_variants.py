import gc
import math
import pickle
import weakref
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from torch import nn

from tune_harness.api import cost_estimate
from tune_harness.api.dry_run import run_dry_run
from tune_harness.api.options import Options
from tune_harness.cache import Cache
from tune_harness.errors import InputError
from tune_harness.models import ModelInputSpec, resolve_model
from tune_harness.search.jobs import Job, MeasurementResult, WorkerInfo
from tune_harness.space import Space
from tune_harness.space.variants import find_variant_index
from tune_harness.space.writing import format_space
from tune_harness.trial import components
from tune_harness.trial.loop_runner import LoopRunnerFactory, LoopWorkload
from tune_harness.trial.variants import split_space

MODEL_CODE = """
from torch import nn

def create(num_classes, image_size):
    return nn.Sequential(nn.Flatten(), nn.Linear(image_size**2, num_classes))
"""


def create_linear(num_classes, in_channels, image_size):
    return nn.Sequential(nn.Flatten(), nn.Linear(in_channels * image_size**2, num_classes))


def create_fixed(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, num_classes))


def load_space(size=None, source="digits", **values):
    data = {"source": source, "size": size}
    return Space.load({"data": data, "model": "mlp", "epochs": 1, "batch_size": 512, "precision": "fp32", **values})


def test_split_space_keeps_the_other_domains():
    wide = {"name": "mlp", "args": {"width": {"int": [1, 9]}}}
    space = load_space({"int": [8, 16], "step": 8}, model={"choice": ["mlp", "convnet", wide]}, lr={"choice": [1, 2]})
    subspaces = split_space(space)
    assert [(item.base.model.name, item.base.data.size, item.size) for item in subspaces] == [
        ("mlp", 8, 20),
        ("mlp", 16, 20),
        ("convnet", 8, 2),
        ("convnet", 16, 2),
    ]
    with pytest.raises(InputError, match=r"data.size is 24, but must be one of \[8, 16\]"):
        find_variant_index(space.list_model_variants(), space.get_config({"model": 0, "data.size": 24, "lr": 0}))


@pytest.mark.parametrize(
    "model", [{"choice": ["mlp", {"name": "net.py:create"}]}, {"name": {"choice": ["a", "b.py:c"]}}]
)
def test_format_space_writes_model_domain_with_relative_paths(tmp_path, model):
    space = Space.load({"data": "digits", "model": model}, directory=tmp_path)
    text = format_space(space.to_json_dict(), {}, str(tmp_path))
    (tmp_path / "space.yaml").write_text(text)
    assert str(tmp_path) not in text
    assert Space.load(tmp_path / "space.yaml").to_dict() == space.to_dict()


@pytest.mark.slow
def test_runner_trains_each_variant_like_its_own_space(device):
    cache = Cache.open()
    space = load_space({"choice": [8, 12]}, model={"choice": ["mlp", create_linear]})
    stored_space = Space(space.to_json_dict())
    workload = pickle.loads(pickle.dumps(LoopWorkload.open(space, cache)))
    factory = LoopRunnerFactory(stored_space.list_model_variants(), workload.components, cache, device)
    splits = []
    for model_index, size_index in [(0, 0), (1, 0), (1, 1), (0, 0)]:
        params = {"model": model_index, "data.size": size_index}
        runner = factory.create_runner(Job("0", stored_space.get_config(params)))
        row = runner.train_until(math.inf)[-1].row
        splits.append(weakref.ref(runner.trainer.task.context.split("train")))
        runner.close()
        single = Space.load(space.get_values(params))
        opened = LoopWorkload.open(single, cache).components
        expected_runner = LoopRunnerFactory(single.list_model_variants(), opened, cache, device).create_runner(
            Job("0", single.base)
        )
        assert row == expected_runner.train_until(math.inf)[-1].row
        if len(splits) == 2:
            assert splits[0]() is splits[1]() is not None
    gc.collect()
    assert [split() is None for split in splits] == [True, True, True, False]


def test_runner_returns_measurements_before_training():
    space = load_space(model=create_fixed)
    factory = LoopWorkload.open(space, Cache.open()).create_runner_factory(space, Cache.open(), WorkerInfo())
    runner = factory.create_runner(Job("0", space.base, must_measure_first=True))
    result = runner.train_until(math.inf)[-1]
    assert (result.measurements["parameter_count"], runner.trainer.epoch, runner.trainer.steps_done) == (650, 0, 0)
    assert not any(isinstance(result, MeasurementResult) for result in runner.train_until(math.inf))
    assert runner.trainer.epoch == 1


def test_manifest_has_each_variants_preprocessing_for_image_files(tmp_path, monkeypatch):
    generator = np.random.default_rng(0)
    for index in range(40):
        path = tmp_path / f"class{index % 2}" / f"{index}.jpg"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(generator.integers(0, 255, (64, 64, 3), dtype=np.uint8)).save(path)

    def resolve_with_needs(spec, *arguments):
        source = resolve_model(spec, *arguments)
        if spec.name != "mlp":
            return source
        return replace(source, needs=ModelInputSpec(size=(8, 8), channels=1, normalisation=((0.25,), (0.5,))))

    monkeypatch.setattr(components, "resolve_model", resolve_with_needs)
    space = load_space(source=str(tmp_path), model={"choice": ["mlp", create_linear]})
    fields = LoopWorkload.open(space, Cache.open()).run_preflight(space, Cache.open()).manifest_fields
    first, second = (variant["preprocessing"] for variant in fields["variants"])
    assert (first["shape"], first["mean"], second["shape"]) == ([1, 8, 8], [0.25], [3, 64, 64])
    assert second["mean"] == pytest.approx([0.5] * 3, abs=0.02)
    assert fields["data"].keys() == {"train", "val", "test", "classes"}


def test_fingerprints_cover_every_variant(tmp_path):
    path = tmp_path / "net.py"
    space = load_space(model={"name": {"choice": ["mlp", f"{path}:create"]}})
    fingerprints = []
    for code in (MODEL_CODE, MODEL_CODE.replace("num_classes))", "num_classes, bias=False))")):
        path.write_text(code)
        fingerprints.append(LoopWorkload.open(space, Cache.open()).fingerprints)
    assert [part for part, digest in fingerprints[0].items() if digest != fingerprints[1][part]] == ["model"]


def test_open_rejects_variants_with_different_splits(monkeypatch):
    def open_with_size_as_seed(task, request):
        spec = request.spec.model_copy(update={"split_seed": request.spec.size})
        return task.open_data(replace(request, spec=spec))

    monkeypatch.setattr(components, "open_data", open_with_size_as_seed)
    with pytest.raises(
        InputError, match="With mlp at 12x12: the data has other samples or splits than with mlp at 8x8"
    ):
        LoopWorkload.open(load_space({"choice": [8, 12]}), Cache.open())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"size": {"choice": [8, 12]}, "model": create_fixed}, "With <python create_fixed> at 12x12: .*"),
        ({"size": {"choice": [8, 16]}, "model": "vae", "task": "generate"}, "sums its loss over the pixels"),
        ({"model": {"choice": ["mlp", "missing.py:create"]}}, "With missing.py:create: .*there is no file"),
        ({"model": {"choice": [lambda: None, lambda: None]}}, "each must have its own __name__"),
        ({"search": {"constraints": {"latency": {"max": 1}}}}, "no such metric. Did you mean 'latency_ms'"),
    ],
)
def test_launch_checks_reject_invalid_variants_and_constraints(values, message):
    space = load_space(**values)
    with pytest.raises(InputError, match=message):
        LoopWorkload.open(space, Cache.open()).run_preflight(space, Cache.open())


def test_dry_run_estimates_each_variant_and_the_mean_epoch_count(monkeypatch):
    monkeypatch.setattr(cost_estimate, "_measure_epoch_seconds", lambda trainer, _: trainer.config.data.size / 4)
    space = load_space({"choice": [8, 16]}, model=create_linear, epochs={"choice": [2, 8]}, search={"trials": 1})
    text = "\n".join(run_dry_run(space, Options(gpus_per_trial=0)))
    assert "at 8x8, 650 parameters" in text
    assert "at 16x16, 2,570 parameters" in text
    assert "about 3s an epoch" in text
    assert "15s in all" in text
