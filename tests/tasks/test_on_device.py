"""Every task through the real loop, without Ray, on the CPU and on a GPU."""

import pytest
import torch

from tests.tasks.spaces import FEW_SHOT, GENERATE, get_task_spaces
from tune_harness.errors import InputError
from tune_harness.seeds import EpochSeeds
from tune_harness.tasks.adaptation import InnerLoop
from tune_harness.tasks.grid import SAMPLES_FILE
from tune_harness.training import checkpoint
from tune_harness.training.evaluation import evaluate_model
from tune_harness.weights.model_state import get_extras
from tune_harness.weights.reference import check_reference


@pytest.fixture(params=list(get_task_spaces("")))
def space(request, large_digits):
    return get_task_spaces(large_digits)[request.param] | {"epochs": 3}


@pytest.mark.slow
def test_task_learns_and_resumes_inside_epoch(space, create_trainer, device):
    baseline = create_trainer(space, device)
    expected = [baseline.train_until().row for _ in range(3)]
    assert expected[2]["train_loss"] < expected[0]["train_loss"]
    assert {tensor.device.type for tensor in baseline.task.get_example_batch()} == {device.type}

    first = create_trainer(space, device)
    rows = [first.train_until().row]
    assert [first.train_until(0) for _ in range(5)] == [None] * 5
    saved = first.save()
    second = create_trainer(space, device)
    second.load(saved)
    rows += [second.train_until().row for _ in range(2)]
    if device.type == "cpu":
        assert rows == expected
    # cuDNN's kernels are not deterministic.
    torch.testing.assert_close(rows, expected, rtol=0.05, atol=0.08)


@pytest.mark.slow
def test_checkpoint_reference_detects_other_weights(space, create_trainer):
    trainer = create_trainer(space)
    reference = get_extras(checkpoint.deserialize_file(trainer.save(), checkpoint.WEIGHTS_FILE)).reference
    check_reference(trainer.model, reference)
    with pytest.raises(InputError, match="not the model that was scored"):
        check_reference(create_trainer(space | {"seed": 1}).model, reference)


@pytest.mark.gpu
def test_gpu_scores_match_cpu(space, create_trainer):
    on_gpu = create_trainer(space, "cuda")
    on_cpu = create_trainer(space)
    row = on_gpu.train_until().row
    on_cpu.model.load_state_dict(checkpoint.deserialize_file(on_gpu.save(), checkpoint.WEIGHTS_FILE))
    scores = evaluate_model(on_cpu.task, on_cpu.model, "val", on_cpu.device)
    # A VAE's noise comes from another generator there.
    assert {name: row[f"val_{name}"] for name in scores} == pytest.approx(scores, rel=0.03, abs=0.03)


def test_sample_grid_depends_only_on_weights(create_trainer, device):
    trainer = create_trainer(GENERATE, device)
    grids = []
    for _ in range(2):
        trainer.train_until()
        grids.append(trainer.save()[SAMPLES_FILE])
    assert grids[0] != grids[1]
    torch.manual_seed(5)
    assert trainer.graph.captured if device.type == "cuda" else trainer.save()[SAMPLES_FILE] == grids[1]


def test_vectorized_gradient_matches_sequential(create_trainer, device):
    trainer = create_trainer(FEW_SHOT, device)
    model = trainer.model.double()
    support, labels, queries, _ = next(iter(trainer.task.batches(EpochSeeds(1, 2))))
    rates = {name: 0.4 for name, _ in model.named_parameters()}
    gradients = []
    for vectorized in (True, False):
        logits = InnerLoop(model, rates, 2, 5, True, vectorized)(support.double(), labels, queries.double())
        gradients.append(torch.autograd.grad(logits.square().mean(), list(model.parameters())))
    torch.testing.assert_close(*gradients)
