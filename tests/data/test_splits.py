from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tune_harness.data import DataRequirements
from tune_harness.data.splits import UNUSED, Samples, assign_splits
from tune_harness.errors import InputError
from tune_harness.space.data import DataSpec

SPLITS = ("train", "val", "test")


def split_samples(ids, labels, groups=None, **settings):
    zeros = np.zeros(len(ids), np.int8)
    samples = Samples(np.array(ids, np.uint64), np.array(labels), zeros, zeros, groups, "patient_id")
    return assign_splits(samples, [], DataSpec(source="x", **settings), "sample", 1)


@given(st.lists(st.integers(1, 80), min_size=1, max_size=8), st.floats(0.05, 0.3), st.integers(0, 2**70))
def test_splits_are_stratified_and_train_every_class(sizes, fraction, seed):
    labels = np.repeat(np.arange(len(sizes) + 1), [*sizes, 50])
    splits = split_samples(range(len(labels)), labels, val=fraction, test=fraction, split_seed=seed)
    for held_out in (1, 2):
        assert (splits == held_out).sum() == round(fraction * len(labels))
        counts = np.bincount(labels[splits == held_out], minlength=len(sizes) + 1)
        assert np.abs(counts - fraction * np.bincount(labels)).max() < 3
    assert set(labels[splits == 0]) == set(labels)


@given(st.lists(st.integers(0, 39), max_size=60), st.integers(0, 99))
def test_duplicates_stay_in_one_split_despite_different_labels(copies, seed):
    ids = np.array([*range(40), *copies])
    splits = split_samples(ids, np.arange(len(ids)) % 2, split_seed=seed)
    assert len(set(zip(ids, splits, strict=True))) == 40
    assert set(splits) == {0, 1, 2}


def test_test_split_depends_only_on_seed():
    ids, labels = range(400), np.arange(400) % 4
    test = split_samples(ids, labels) == 2
    assert np.array_equal(split_samples(ids, labels, val=100, limit=20) == 2, test)
    assert ((split_samples(ids, labels, split_seed=1) == 2) & test).sum() < test.sum() / 2


def test_limit_is_stratified_and_keeps_rare_class():
    labels = np.repeat([0, 1, 2], [600, 300, 2])
    assert Counter(labels[split_samples(range(902), labels, limit=31) == 0].tolist()) == {0: 20, 1: 10, 2: 1}


@pytest.mark.parametrize(
    "settings",
    [{"val": 0}, {"val": 1.0}, {"val": -3}, {"test": 2.5}, {"test": True}, {"val": {"a": 1}}, {"val": float("nan")},
     {"val": 1790}, {"test": []}, {"val": "nowhere"}],
)  # fmt: skip
def test_invalid_amount_error_names_key(load, write_npz, samples, settings):
    with pytest.raises(InputError, match=f"^data.{next(iter(settings))}: "):
        load(write_npz(x=samples[0], y=samples[1]), **settings)


def test_held_out_sources_are_fully_used_at_training_shape(samples, write_npz, load, contents, expected):
    images, labels = samples
    val, test = (
        write_npz("val.npz", x=images[40:], y=labels[40:]),
        write_npz("test.npz", x=images[:5, :6], y=labels[:5]),
    )
    data = load(write_npz(x=images[:40], y=labels[:40]), val=val, test=test)
    assert contents(data, ["train"]) == expected(images[:40], labels[:40])
    assert contents(data, ["val"]) == expected(images[40:], labels[40:])
    assert [len(image) for image in contents(data, ["test"])] == [images[0].size] * 5
    assert contents(data.merge_val_into_train(), ["train"]) == expected(images, labels)


def test_merge_val_into_train_joins_samples(samples, write_npz, load, contents):
    data = load(write_npz(x=samples[0], y=samples[1]))
    assert contents(data.merge_val_into_train(), ["train"]) == contents(data, ["train", "val"])


def test_normalization_uses_only_training_split(samples, write_npz, load, cache):
    images, labels = samples
    data = load(write_npz(x_train=images[:40] // 4, y_train=labels[:40], x_test=images[40:], y_test=labels[40:]))
    (part,) = data.split("train", cache, torch.device("cpu")).parts.values()
    std, mean = torch.std_mean(next(part.batches(100))[0], dim=(0, 2, 3), correction=0)
    torch.testing.assert_close((mean, std), (torch.zeros(3), torch.ones(3)))


@pytest.mark.parametrize(("by", "amount", "counts"), [("class", 0.25, [6, 3, 3]), ("folder", 1, [6, 3, 3])])
def test_few_shot_splits_share_no_class(samples, write_npz, load, contents, by, amount, counts):
    images, labels = samples[0], np.array([f"{top}/{name}" for top in "ABCD" for name in "abc"] * 5)
    # The source's own test split has every class, so it is merged.
    file = write_npz(x_train=images[:48], y_train=labels[:48], x_test=images[48:], y_test=labels[48:])
    data = load(file, DataRequirements(split_by=by), val=amount, test=amount)
    classes = [set(contents(data, [name]).values()) for name in SPLITS]
    assert list(map(len, classes)) == counts
    assert len(set.union(*classes)) == 12
    assert len(contents(data)) == 60
    assert by == "class" or [len({name[0] for name in names}) for names in classes] == [2, 1, 1]


def test_few_shot_test_source_excludes_training_classes(samples, write_npz, load, contents):
    seen = write_npz(x=samples[0][:30], y=list("abc") * 10)
    data = load(
        seen, DataRequirements(split_by="class"), val=1, test=write_npz("b.npz", x=samples[0][30:], y=list("cde") * 10)
    )
    assert set(contents(data, ["test"]).values()) == {"d", "e"}


@given(st.lists(st.integers(1, 6), min_size=30, max_size=80), st.integers(0, 2**32))
def test_groups_stay_in_one_split_and_every_class_trains(sizes, seed):
    groups = np.repeat(np.arange(len(sizes)), sizes).astype(str)
    labels = np.random.default_rng(seed).choice(4, len(groups), p=[0.7, 0.2, 0.08, 0.02])
    splits = split_samples(range(len(groups)), labels, groups, split_seed=seed)
    assert len(set(zip(groups, splits, strict=True))) == len(sizes)
    assert set(labels[splits == 0]) == set(labels)
    for held_out in (1, 2):
        assert abs((splits == held_out).sum() - 0.15 * len(groups)) <= max(sizes) / 2 + 0.5


@pytest.mark.parametrize("seed", range(5))
def test_groups_are_stratified_by_their_rarest_class(seed):
    # 20 of 200 patients have one positive image among five.
    labels = np.zeros((200, 5), int)
    labels[:20, 0] = 1
    groups = np.arange(200).repeat(5).astype(str)
    splits = split_samples(range(1000), labels.ravel(), groups, val=0.2, test=0.2, split_seed=seed)
    assert np.bincount(splits).tolist() == [600, 200, 200]
    assert np.bincount(splits[labels.ravel() == 1]).tolist() == [12, 4, 4]


def test_image_in_every_group_is_only_in_training_split():
    ids = np.arange(200).reshape(40, 5)
    ids[:, 0] = 0
    splits = split_samples(ids.ravel(), np.arange(200) // 100, np.arange(40).repeat(5).astype(str))
    assert set(splits[ids.ravel() == 0]) == {0, UNUSED}
    assert ((splits == 1).sum(), (splits == 2).sum()) == (24, 24)


def test_too_few_groups_error_names_setting():
    with pytest.raises(InputError, match=r"'patient_id'; data\.groups=none"):
        split_samples(range(40), np.arange(40) % 2, (np.arange(40) % 2).astype(str))
