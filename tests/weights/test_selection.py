"""Finding the state_dict in checkpoints as training scripts save them."""

import argparse
import collections
import dataclasses
import datetime
import enum
import pathlib

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.weights.test_files import PLAIN, assert_same
from tune_harness.errors import InputError
from tune_harness.weights import read_weights
from tune_harness.weights.keys import match_equivalent_keys

OTHER = {key: value + 1 for key, value in PLAIN.items()}


class Mode(enum.Enum):
    TRAIN = 1


class AttributeDict(dict):
    pass


class History(list):
    pass


@dataclasses.dataclass(slots=True)
class Settings:
    rate: float


class CreatesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def create_optimizer_state():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"generator": state},
        lambda state: {"run": {"best": {"net": state}}},
        lambda state: {"parts": [3, state]},
        lambda state: {"net": state, "loss": torch.tensor(0.3), "class_weights": torch.ones(4)},
        lambda state: {"net": state, "rng": torch.get_rng_state(), "optimizer": create_optimizer_state()},
        lambda state: {"state": {"best": torch.tensor(0.9)}, "net": state},
    ],
)
def test_read_weights_finds_only_state_dict(tmp_path, wrap):
    torch.save(wrap(PLAIN), tmp_path / "w.pt")
    assert_same(read_weights(tmp_path / "w.pt"), PLAIN)


def test_read_weights_finds_hdf5_group(tmp_path):
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file.update({f"run/net/{key}": value.numpy() for key, value in PLAIN.items()}, epoch=3)
    assert_same(read_weights(tmp_path / "w.h5"), PLAIN)


def test_read_weights_lists_candidates_and_takes_key(tmp_path):
    torch.save({"online": PLAIN, "ema": {"shadow": OTHER, "decay": 0.9}}, path := tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"'online' \(2 tensors\), 'ema.shadow' \(2 tensors\). Set key"):
        read_weights(path)
    assert_same(read_weights(path, key="ema.shadow"), OTHER)
    with pytest.raises(InputError, match="Did you mean 'online'"):
        read_weights(path, key="onlin")


def test_read_weights_prefers_conventional_key(tmp_path):
    torch.save({"ema": OTHER, "model": PLAIN}, path := tmp_path / "w.pt")
    assert_same(read_weights(path), PLAIN)
    assert_same(read_weights(path, key="ema"), OTHER)


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}], ids=["zip", "5", "legacy"]
)
def test_read_weights_skips_other_objects_without_running_them(tmp_path, options):
    state = nn.BatchNorm1d(2).bfloat16().state_dict(keep_vars=True)
    objects = {
        "args": argparse.Namespace(output=pathlib.PureWindowsPath("c:/runs"), device=torch.device("cpu")),
        "scalars": [np.float32(1), np.str_("a"), datetime.datetime(2020, 1, 1), {Mode.TRAIN: {1, 2}}, range(3)],
        "config": AttributeDict(settings=Settings(0.1), cache=collections.defaultdict(dict, a={})),
        "history": History([1.0, 2.0]),
        "callback": Settings.__eq__,
        "file": CreatesFile(tmp_path / "created"),
    }
    torch.save(AttributeDict(objects, net=state), tmp_path / "w.ckpt", **options)
    assert_same(read_weights(tmp_path / "w.ckpt"), state)
    assert not (tmp_path / "created").exists()


def test_read_weights_refuses_pickled_model(tmp_path):
    torch.save({"model": nn.Linear(2, 2), "epoch": 1}, tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"pickled torch\.nn\.modules\.linear\.Linear.*state_dict\(\)"):
        read_weights(tmp_path / "w.pt")


@given(st.data())
def test_match_equivalent_keys_ignores_wrappers_anywhere(data):
    wrappers = st.lists(st.sampled_from(["module", "model", "_orig_mod", "_checkpoint_wrapped_module"]), max_size=2)

    def wrap_key(key):
        return ".".join(name for part in key.split(".") for name in [*data.draw(wrappers), part])

    keys = ["stem.weight", "blocks.0.conv.weight", "blocks.1.conv.weight", "blocks.1.module_gate.weight", "model"]
    expected = {wrap_key(key): wrap_key(key) for key in keys}
    assert match_equivalent_keys(expected, list(expected.values())[::-1]) == expected


def test_match_equivalent_keys_skips_ambiguous_keys():
    assert match_equivalent_keys(["model.fc.weight", "module.fc.weight"], ["fc.weight"]) == {}
