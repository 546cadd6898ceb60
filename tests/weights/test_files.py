import argparse
import os

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from tune_harness.errors import HarnessError, InputError
from tune_harness.weights import WEIGHT_SUFFIXES, load_hdf5, read_weights, rename_keys, save_hdf5, write_weights

TIED = torch.arange(6.0).reshape(2, 3)
EDGE_CASES = {
    "a.weight": TIED,
    "b.weight": TIED,
    "transposed": TIED.T,
    "slice": TIED[:1, 1],
    "count": torch.tensor(7),
    "brain": torch.tensor([1e-30, 3.0], dtype=torch.bfloat16),
    "half": torch.tensor(0.1, dtype=torch.float16),
    "mask": torch.tensor([True, False]),
    "odd": torch.tensor([float("nan"), float("inf")]),
    "empty": torch.zeros(0, 2),
    "é/slash": torch.ones(1),
}
PLAIN = {"fc.weight": TIED, "fc.bias": torch.ones(2)}


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("suffix", WEIGHT_SUFFIXES)
def test_write_weights_round_trips_edge_cases(tmp_path, suffix):
    write_weights(EDGE_CASES, tmp_path / f"w{suffix}")
    assert_same(read_weights(tmp_path / f"w{suffix}"), EDGE_CASES)


def test_weight_formats_open_with_their_libraries(tmp_path):
    state = nn.BatchNorm1d(2).state_dict()
    for suffix in WEIGHT_SUFFIXES:
        write_weights(state, tmp_path / f"w{suffix}")
    assert_same(torch.load(tmp_path / "w.pt", weights_only=True), state)
    assert torch.load(tmp_path / "w.pt", weights_only=True)._metadata == state._metadata
    assert_same(safetensors.torch.load_file(tmp_path / "w.safetensors"), state)
    with h5py.File(tmp_path / "w.h5") as file:
        assert_same({key: torch.tensor(file[key][()]) for key in file}, state)


def test_write_weights_detects_corruption(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors.torch, "load_file", lambda path: PLAIN | {"fc.bias": torch.zeros(2)})
    with pytest.raises(HarnessError, match="does not give back"):
        write_weights(PLAIN, tmp_path / "w.safetensors")


@pytest.mark.parametrize("container", ["state_dict", "state", "model"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_read_weights_finds_conventional_keys(tmp_path, container, prefix):
    state = {prefix + key: value for key, value in PLAIN.items()}
    others = {"best": np.float32(1), "curve": np.ones(2), "args": argparse.Namespace(lr=1), "loss": torch.ones(())}
    torch.save({container: state, **others}, tmp_path / "w.pth.tar")
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file.update({f"{container}/{key}": value.numpy().astype(">f4") for key, value in state.items()}, epoch=3)
    for name in ("w.pth.tar", "w.h5"):
        assert_same(read_weights(tmp_path / name), PLAIN)
        assert_same(read_weights(tmp_path / name, verbatim=True), state)


def test_read_weights_keeps_partial_prefix(tmp_path):
    torch.save(state := PLAIN | {"module.weight": TIED}, tmp_path / "w.pt")
    assert_same(read_weights(tmp_path / "w.pt"), state)


def test_read_weights_never_runs_pickled_code(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    torch.save({"state_dict": PLAIN, "extra": CreatesDirectory()}, tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"pickled os\.makedirs"):
        read_weights(tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", WEIGHT_SUFFIXES)
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_read_weights_names_truncated_file(tmp_path, suffix, kept_fraction):
    write_weights(PLAIN, path := tmp_path / f"w{suffix}")
    os.truncate(path, int(path.stat().st_size * kept_fraction))
    with pytest.raises(InputError, match=f"w{suffix}' can't be read"):
        read_weights(path)


def test_read_weights_rejects_other_files(tmp_path):
    torch.save([TIED], tmp_path / "w.pt")
    with pytest.raises(InputError, match="holds no tensors by name"):
        read_weights(tmp_path / "w.pt")
    with pytest.raises(InputError, match="must end in"):
        read_weights(tmp_path / "w.txt")


def test_hdf5_round_trips_model(tmp_path):
    first, second = nn.Linear(2, 3), nn.Linear(2, 3)
    save_hdf5(first, tmp_path / "w.h5")
    load_hdf5(tmp_path / "w.h5", second)
    assert_same(second.state_dict(), first.state_dict())
    with pytest.raises(InputError, match="size mismatch for weight"):
        load_hdf5(tmp_path / "w.h5", nn.Linear(3, 3))


KEYS = {"layer1.w": 1, "layer10.w": 2, "fc.w": 3}


@pytest.mark.parametrize(
    ("renames", "keys"),
    [
        ({"layer1": "a"}, ["a.w", "layer10.w", "fc.w"]),
        ({"layer1.": "fc.", "fc.": "layer1."}, ["fc.w", "layer10.w", "layer1.w"]),
        ({"": "net", "fc": ""}, ["net.layer1.w", "net.layer10.w", "w"]),
    ],
)
def test_rename_keys_replaces_prefixes(renames, keys):
    assert rename_keys(KEYS, renames) == dict(zip(keys, KEYS.values(), strict=True))


@pytest.mark.parametrize(
    ("renames", "message"),
    [
        ({"fcc": "a"}, "Did you mean 'fc'"),
        ({"layer1": "fc"}, "both be called 'fc.w'"),
        ({"fc.w": ""}, "without a name"),
    ],
)
def test_rename_keys_rejects_invalid_renames(renames, message):
    with pytest.raises(InputError, match=message):
        rename_keys(KEYS, renames)


def test_write_weights_stores_extra_state_only_in_pt(tmp_path):
    state = PLAIN | {"fc._extra_state": {"version": 2, "scales": [torch.ones(2)]}}
    write_weights(state, tmp_path / "w.pt")
    assert_same(torch.load(tmp_path / "w.pt", weights_only=True), state)
    for suffix in (".h5", ".safetensors"):
        with pytest.raises(InputError, match=rf"dict at 'fc._extra_state', but \{suffix} stores only tensors"):
            write_weights(state, tmp_path / f"w{suffix}")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="requires /dev/full")
@pytest.mark.parametrize("suffix", WEIGHT_SUFFIXES)
def test_write_weights_names_full_disk(tmp_path, suffix):
    (path := tmp_path / f"w{suffix}").symlink_to("/dev/full")
    with pytest.raises(HarnessError, match="No space left on device"):
        write_weights(PLAIN, path)
