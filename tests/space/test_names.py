import re
import shutil

import pytest

from tune_harness.errors import InputError
from tune_harness.experiment.identity import Identity
from tune_harness.space import Space
from tune_harness.space.names import TORCH_OPTIMIZERS

SPACE = """
optimizer: {choice: [RMSprop, own.py:Lion, {name: own.py:make, args: {Eps: {loguniform: [1e-8, 1e-4]}}}]}
schedule: {name: {choice: [cosine, own.py:decay]}, args: {Power: 2}}
loss: {name: own.py:focal, args: {Gamma: {uniform: [0, 2]}}}
"""


@pytest.mark.slow
def test_torch_optimizers_match_torch():
    from torch import optim

    classes = [value for value in vars(optim).values() if isinstance(value, type)]
    assert set(TORCH_OPTIMIZERS) == {item.__name__ for item in classes if issubclass(item, optim.Optimizer)} - {
        "Optimizer"
    }


def test_load_resolves_references_inside_choices(load, tmp_path):
    space = load(SPACE)
    params = {"optimizer[2].args.Eps": 1e-6, "schedule.name": 1, "loss.args.Gamma": 1.5}
    configs = [space.get_config(params | {"optimizer": index}) for index in range(3)]
    file = tmp_path / "own.py"
    assert [config.optimizer.name for config in configs] == ["rmsprop", f"{file}:Lion", f"{file}:make"]
    config = configs[2]
    assert (config.schedule.name, config.loss.name) == (f"{file}:decay", f"{file}:focal")
    assert [config.optimizer.args, config.schedule.args, config.loss.args] == [
        {"Eps": 1e-6},
        {"Power": 2},
        {"Gamma": 1.5},
    ]


def test_identity_has_reference_without_its_directory(load, tmp_path):
    recorded = Identity(load(SPACE), {})
    (tmp_path / "moved").mkdir()
    moved = Space.load(shutil.copy(tmp_path / "space.yaml", tmp_path / "moved"))
    assert Identity(moved, {}).list_differences(recorded) == []
    assert Identity(load(SPACE, f"loss.name={tmp_path}/own.py:dice"), {}).list_differences(recorded) == [
        'loss.name was "own.py:focal" and is now "own.py:dice"'
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer: rmsporp", "Did you mean 'rmsprop'?"),
        ("optimizer: {name: rmsprop, args: {lr: 1}}", "args must not contain lr"),
        ("optimizer: {name: sgd, args: {momentum: 0}}", "Set optimizer.momentum"),
        ("schedule: {args: {power: 2}}", "schedule.args would have no effect with schedule.name: cosine"),
        ("loss: focal", "loss.name is 'focal', but must be file.py:callable"),
        ("loss: {args: {gamma: 2}}", "loss.args would have no effect"),
    ],
)
def test_load_names_invalid_component(load, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text)


def test_data_args_are_tunable(load):
    space = load("data: {source: 'own.py:make', args: {Noise: {uniform: [0, 1]}}}")
    assert space.get_config({"data.args.Noise": 0.5}).data.args == {"Noise": 0.5}
