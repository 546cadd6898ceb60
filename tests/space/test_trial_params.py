import random
import re

import pytest

from tune_harness.errors import InputError
from tune_harness.space import Space, build_trial_params
from tune_harness.space.file import list_shipped_spaces
from tune_harness.space.overrides import parse_assignment

SPACE = """
lr: [{loguniform: [1e-3, 0.1]}, {loguniform: [1e-3, 0.1]}]
optimizer: {choice: [adam, {name: sgd, momentum: {uniform: [0.5, 0.9], guess: 0.8}}]}
batch_size: {int: [8, 64]}
clip_norm: {choice: [null, 1, {uniform: [2, 3]}, {uniform: [5, 6]}]}
schedule: {warmup_epochs: {uniform: [0%, 20%]}}
"""
DEFAULTS = {"lr.0": 0.01, "lr.1": 0.02, "optimizer": 0, "batch_size": 16, "clip_norm": 1, "schedule.warmup_epochs": 5}


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        ([], {}),
        (["lr.1=0.5", "batch_size=100"], {"lr.1": 0.5, "batch_size": 100}),
        (["lr=[1e-3, 2e-3]"], {"lr.0": 0.001, "lr.1": 0.002}),
        (["optimizer=SGD"], {"optimizer": 1, "optimizer[1].momentum": 0.8}),
        (["optimizer.momentum=0.6"], {"optimizer": 1, "optimizer[1].momentum": 0.6}),
        (["optimizer={name: sgd, momentum: 0}"], {"optimizer": 1, "optimizer[1].momentum": 0}),
        (["clip_norm=null"], {"clip_norm": 0}),
        (["clip_norm=5.5"], {"clip_norm": 3, "clip_norm[3]": 5.5}),
        (["schedule.warmup_epochs=12%"], {"schedule.warmup_epochs": 12}),
    ],
)
def test_build_trial_params_overrides_defaults(load, assignments, expected):
    assert build_trial_params(load(SPACE), map(parse_assignment, assignments), DEFAULTS) == DEFAULTS | expected


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("epochs=3", "epochs is not a searched key"),
        ("batchsize=3", "Did you mean 'batch_size'?"),
        ("batch_size=0", "batch_size is 0, but must be greater"),
        ("batch_size=1.5", "1.5 is not an integer"),
        ("batch_size.x=1", "batch_size is a single value"),
        ("lr=0.1", "must have the structure of"),
        ("lr.0=0", "its range is logarithmic"),
        ("optimizer=adamw", "matches no option of optimizer"),
        ("clip_norm=4", "matches several options of clip_norm"),
        ("schedule={per: epoch}", "the space fixes it at 'step'"),
        ("schedule.warmup_epochs=1", "must be a percentage"),
    ],
)
def test_build_trial_params_names_invalid_input(load, assignment, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build_trial_params(load(SPACE), [parse_assignment(assignment)], DEFAULTS)


def test_build_trial_params_accepts_key_without_params_prefix(load):
    space = load("objective: a:f\nparams: {LR: {uniform: [0, 1]}, n: {int: [1, 3]}}\nsearch: {metric: a, mode: min}")
    assert build_trial_params(space, [("LR", 0.1), ("params.n", 3)], {}) == {"params.LR": 0.1, "params.n": 3}


@pytest.mark.parametrize("name", list_shipped_spaces())
def test_build_trial_params_inverts_get_sampled_values(name):
    space = Space.load(name)
    generator = random.Random(0)
    for _ in range(10):
        params = space.sample_params(lambda domain: domain.from_quantile(generator.random()))
        assert build_trial_params(space, space.get_sampled_values(params).items(), {}) == params
