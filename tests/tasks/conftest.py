import functools
import itertools

import numpy as np
import pytest
import torch
from PIL import Image

from tests.trial.conftest import device  # noqa: F401
from tune_harness.cache import Cache
from tune_harness.space import Space
from tune_harness.trial.components import TrialComponents
from tune_harness.trial.preflight import run_preflight
from tune_harness.trial.trainer_factory import TrainerFactory


@pytest.fixture(autouse=True)
def _one_thread():
    torch.set_num_threads(1)


@pytest.fixture
def create_trainer():
    def build(space, device_type="cpu"):
        config = Space.load(space).base
        factory = TrainerFactory(TrialComponents.open(config, Cache.open()), Cache.open(), torch.device(device_type))
        return factory.create_trainer(config, factory.choose_precision(config))

    return build


@pytest.fixture
def run_launch_checks():
    """Runs all that a launch does before it starts a trial."""

    def run(space):
        space = Space.load(space)
        return run_preflight(space, TrialComponents.open(space.base, Cache.open()), Cache.open())

    return run


@pytest.fixture(scope="session")
def alphabets(tmp_path_factory):
    """Writes a tree like Omniglot's: dark on white, six characters in each alphabet, and six drawings of each."""

    @functools.cache
    def write(names, side=35):
        root = tmp_path_factory.mktemp(names)
        for name, character in itertools.product(names, range(6)):
            (directory := root / name / f"character{character}").mkdir(parents=True)
            generator = np.random.default_rng([ord(name), character])
            ink = np.kron(generator.random((7, 7)) < 0.25, np.ones((side // 7, side // 7), dtype=bool))
            for drawing in range(6):
                Image.fromarray(~(ink & (generator.random(ink.shape) < 0.9))).save(directory / f"{drawing}.png")
        return str(root)

    return write


@pytest.fixture(scope="session")
def large_digits(tmp_path_factory):
    """Some digits at twice the size and under fewer classes, to be joined with `digits`."""
    from sklearn.datasets import load_digits

    digits, path = load_digits(), tmp_path_factory.mktemp("large") / "large.npz"
    chosen = np.flatnonzero(digits.target >= 6)[:300]
    images = np.kron(digits.images[chosen] * 15, np.ones((2, 2))).astype(np.uint8)
    np.savez(path, images=images, labels=digits.target[chosen])
    return str(path)
