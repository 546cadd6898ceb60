import copy
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from tune_harness.cache import Cache
from tune_harness.errors import InputError
from tune_harness.seeds import EpochSeeds
from tune_harness.space import Space
from tune_harness.trial.components import TrialComponents
from tune_harness.trial.trainer_factory import TrainerFactory

CODE = Path(__file__).with_name("edge_case_training.py")
MODEL = f"{Path(__file__).with_name('edge_case_models.py')}:Plain"
CPU = torch.device("cpu")
RATES = [0.003, 0.001]

# The classes of torch.optim import the compiler, which takes seconds.
pytestmark = pytest.mark.slow


def open_space(**values):
    defaults = {"data": {"source": "digits", "limit": 128}, "model": MODEL, "epochs": 3, "batch_size": 32, "lr": RATES}
    space = Space.load(defaults | {"precision": "fp32"} | values)
    variants = map(space.get_config, space.iter_boundary_params())
    return space, TrialComponents.open(space.base, Cache.open(), variants=variants)


def open_factory(**values):
    space, components = open_space(**values)
    return space, TrainerFactory(components, Cache.open(), CPU)


def create_trainer(**values):
    space, factory = open_factory(fast_paths=False, **values)
    return factory.create_trainer(space.base, "fp32")


def assert_equals_plain_loop(trainer, create_optimizer, create_scheduler, compute_loss=nn.functional.cross_entropy):
    model = copy.deepcopy(trainer.model)
    decay = trainer.config.optimizer.weight_decay
    optimizer = create_optimizer(
        [
            {"params": [value], "lr": RATES[name.startswith("out.")], "weight_decay": decay * (value.ndim > 1)}
            for name, value in model.named_parameters()
        ]
    )
    scheduler = create_scheduler(optimizer, 3 * trainer.steps)
    for epoch in range(3):
        first_rates = [optimizer.param_groups[index]["lr"] for index in (0, -1)]
        for images, labels in trainer.task.batches(EpochSeeds.for_epoch(0, epoch)):
            optimizer.zero_grad()
            compute_loss(model(images), labels).backward()
            optimizer.step()
            scheduler.step()
        assert trainer.train_until().row["lr"] == pytest.approx(first_rates)
    # The convolution's bias has only rounding error as its gradient, because a batch norm follows.
    for name in ("features.0.weight", "features.1.weight", "out.weight", "out.bias"):
        torch.testing.assert_close(trainer.model.get_parameter(name), model.get_parameter(name), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "class_name", "args"),
    [
        ("rmsprop", "RMSprop", {"alpha": 0.8, "momentum": 0.5}),
        ("torch.optim:NAdam", "NAdam", {"betas": [0.8, 0.9]}),
        ("adamw", "AdamW", {"amsgrad": True, "eps": 0.01}),
    ],
)
def test_optimizer_equals_plain_loop(name, class_name, args):
    trainer = create_trainer(optimizer={"name": name, "args": args, "weight_decay": 0.1})
    optimizer_class = getattr(torch.optim, class_name)
    assert_equals_plain_loop(trainer, lambda groups: optimizer_class(groups, **args), lr_scheduler.CosineAnnealingLR)


def create_sgd(groups):
    return torch.optim.SGD(groups, momentum=0.9)


def create_one_cycle(optimizer, total):
    return lr_scheduler.OneCycleLR(optimizer, [group["lr"] for group in optimizer.param_groups], total)


@pytest.mark.parametrize(
    ("schedule", "create_scheduler"),
    [
        (
            {"name": f"{CODE}:decay", "args": {"power": 2}},
            lambda optimizer, total: lr_scheduler.PolynomialLR(optimizer, total, 2),
        ),
        (f"{CODE}:decay_by_step", lr_scheduler.PolynomialLR),
        ("torch.optim.lr_scheduler:OneCycleLR", create_one_cycle),
    ],
)
def test_schedule_equals_plain_loop(schedule, create_scheduler):
    assert_equals_plain_loop(create_trainer(schedule=schedule), create_sgd, create_scheduler)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (f"{CODE}:create_cosine", [1, 0.75, 0.25]),
        ({"name": f"{CODE}:create_cosine", "warmup_epochs": 2, "per": "epoch"}, [0.5, 0.75, 0.25]),
        ({"name": "torch.optim.lr_scheduler:StepLR", "args": {"step_size": 2, "gamma": 0.1}}, [1, 1, 0.1]),
        ({"name": "torch.optim.lr_scheduler:ExponentialLR", "args": {"gamma": 0.5}}, [1, 0.5, 0.25]),
        ({"name": f"{CODE}:create_plateau", "args": {"mode": "min"}}, [1, 1, 0.5]),
        ({"name": f"{CODE}:create_plateau", "args": {"mode": "max"}}, [1, 1, 0.5]),
    ],
)
def test_scheduler_steps_once_per_epoch(schedule, expected):
    trainer = create_trainer(schedule=schedule)
    assert [trainer.train_until().row["lr"][0] / RATES[0] for _ in range(3)] == pytest.approx(expected)


def test_loss_class_equals_plain_loop_and_leaves_validation_unchanged():
    trainer = create_trainer(loss={"name": "torch.nn:MultiMarginLoss", "args": {"margin": 3}})
    assert trainer.task.evaluate(trainer.model.eval(), "val") == create_trainer().task.evaluate(trainer.model, "val")
    trainer.model.train()
    assert_equals_plain_loop(trainer, create_sgd, lr_scheduler.CosineAnnealingLR, nn.MultiMarginLoss(margin=3))


def test_loss_function_gets_its_args():
    trainer = create_trainer(loss={"name": f"{CODE}:compute_focal_loss", "args": {"gamma": 0}})
    assert_equals_plain_loop(trainer, create_sgd, lr_scheduler.CosineAnnealingLR)


@pytest.mark.parametrize(
    "values",
    [
        {"optimizer": "rmsprop", "schedule": "torch.optim.lr_scheduler:OneCycleLR"},
        {"optimizer": f"{CODE}:NoisySign", "schedule": f"{CODE}:decay", "loss": f"{CODE}:StatefulLoss"},
        {"schedule": {"name": f"{CODE}:create_plateau", "args": {"mode": "min"}, "warmup_epochs": 1}},
    ],
)
def test_trainer_resumes_exactly_after_each_step(values):
    space, factory = open_factory(**values)
    baseline = factory.create_trainer(space.base, "fp32")
    expected = [baseline.train_until().row for _ in range(3)]
    rows = []
    trainer = factory.create_trainer(space.base, "fp32")
    while trainer.epoch < 3:
        if result := trainer.train_until(0):
            rows.append(result.row)
        files = trainer.save()
        trainer = factory.create_trainer(space.base, "fp32")
        trainer.load(files)
    assert rows == expected
    torch.testing.assert_close(trainer.model.state_dict(), baseline.model.state_dict(), rtol=0, atol=0)


def test_loss_parameters_are_trained():
    trainer = create_trainer(loss=f"{CODE}:StatefulLoss")
    (parameter,) = trainer._loss.get_parameters().values()
    initial = parameter.detach().clone()
    trainer.train_until(0)
    torch.testing.assert_close(parameter.detach(), initial - RATES[1] * parameter.grad)
    assert not torch.equal(parameter, initial)


def get_data(source="create_splits", **args):
    return {"source": f"{CODE}:{source}", "args": args}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"optimizer": {"name": "rmsprop", "args": {"alpah": 1}}}, "optimizer.args.*unexpected keyword.*alpah"),
        ({"optimizer": {"name": "adagrad", "args": {"eps": {"choice": [1, 2, -1]}}}}, "'eps': -1.*Invalid epsilon"),
        ({"optimizer": "lbfgs"}, "requires a closure"),
        ({"optimizer": {"name": "rprop", "weight_decay": 0.1}}, "weight_decay=0.1 would have no effect"),
        ({"optimizer": f"{CODE}:HiddenState"}, r"state that its state_dict\(\) omits"),
        ({"optimizer": f"{CODE}:create_flat_optimizer"}, "must pass the list of parameter groups"),
        ({"schedule": f"{CODE}:decay_ambiguously"}, "parameter 't' is ambiguous"),
        ({"schedule": f"{CODE}:decay_randomly"}, "must be a pure function"),
        ({"schedule": f"{CODE}:decay_below_zero"}, "must be finite and at least 0"),
        ({"loss": f"{CODE}:compute_growing_loss"}, r"state that its state_dict\(\) omits"),
        ({"loss": {"name": "torch.nn:NLLLoss", "args": {"reduction": "none"}}}, "tensor with one value"),
        ({"loss": "torch.nn:NLLLoss", "label_smoothing": 0.1}, "label_smoothing would have no effect"),
        ({"loss": "torch.nn:NLLLoss", "task": "generate", "model": "vae"}, "the task Generate defines loss"),
        ({"data": {"source": "digits", "args": {"gain": 1}}}, "data.source is not a callable"),
        ({"data": get_data(gian=1)}, "data.args.*unexpected keyword"),
        ({"data": get_data(val_gain={"uniform": [0.5, 1]})}, "different val images"),
        ({"data": get_data("Ramps", gain={"uniform": [0.5, 1]})}, "different val images"),
        ({"data": get_data(length={"choice": [40, 30]})}, "different sample counts"),
        ({"data": get_data(shift={"choice": [0, 1]})}, "different train labels"),
    ],
)
def test_open_rejects_invalid_component(values, message):
    with pytest.raises(InputError, match=message):
        open_space(**values)


def test_data_args_change_only_training_images():
    space, components = open_space(data=get_data(gain={"uniform": [0.5, 2]}))
    sums = {}
    for gain in (0.5, 2, 1):
        task = components.create_task(space.get_config({"data.args.gain": gain}), Cache.open(), CPU)
        for split in ("train", "val"):
            (part,) = task.context.split(split).parts.values()
            sums[split, gain] = next(part.batches(100, normalise=False))[0][:, 0, 0, 0].sum().item()
        assert sums["train", gain] == pytest.approx(gain * sum(range(40)) / 100)
        assert sums["val", gain] == pytest.approx(sum(range(80, 90)) / 100)


def test_data_args_apply_when_first_option_has_none():
    space, components = open_space(data={"source": f"{CODE}:create_splits", "args": {"choice": [{}, {"gain": 0}]}})
    maxima = []
    for option in (1, 0):
        task = components.create_task(space.get_config({"data.args": option}), Cache.open(), CPU)
        (part,) = task.context.split("train").parts.values()
        maxima.append(part.read_images(torch.arange(40)).max().item())
    assert maxima == pytest.approx([0, 0.39])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("values", "is_graphed"),
    [
        ({"schedule": f"{CODE}:decay"}, True),
        ({"schedule": f"{CODE}:create_cosine"}, False),
        ({"optimizer": "rmsprop"}, False),
        ({"loss": f"{CODE}:StatefulLoss"}, False),
    ],
)
def test_cuda_graph_replays_only_built_in_step(values, is_graphed):
    space, components = open_space(**values)
    trainer = TrainerFactory(components, Cache.open(), torch.device("cuda")).create_trainer(space.base, "fp32")
    trainer.train_until()
    assert ("cuda_graph" in trainer.optimization_names) == is_graphed


def test_each_choice_is_fingerprinted_and_loads_without_its_file(tmp_path):
    file = Path(shutil.copy(CODE, tmp_path / "own.py"))
    values = {"loss": {"choice": [f"{CODE}:StatefulLoss", f"{file}:compute_focal_loss"]}, "model": "convnet"}
    original = open_space(**values)[1].fingerprints
    file.write_text(file.read_text().replace("gamma=2", "gamma=3"))
    space, components = open_space(**values)
    assert [name for name, value in components.fingerprints.items() if value != original[name]] == ["loss"]
    assert open_space(optimizer="rmsprop")[1].fingerprints.keys() == {"data", "model", "task"}
    file.unlink()
    config = space.get_config({"loss": 1})
    factory = TrainerFactory(pickle.loads(pickle.dumps(components)), Cache.open(), CPU)
    trainer = factory.create_trainer(config, "fp32")
    row = trainer.train_until().row
    without_code = TrainerFactory(
        TrialComponents(components.data, components.model, components.task), Cache.open(), CPU
    )
    assert without_code.evaluate_checkpoint(config, trainer.save(), "val")["loss"] == pytest.approx(row["val_loss"])
