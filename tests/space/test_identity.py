import shutil

import pytest

from tune_harness.experiment.identity import Identity
from tune_harness.space import Space

FINGERPRINTS = dict.fromkeys(("data", "model", "task"), "x")
FORMAT_1_DIGESTS = {
    "few_shot": "8319279c",
    "finetune": "6eba1119",
    "generate": "e28b2ddf",
    "init_std": "ae6336e7",
    "label_smoothing": "b061444c",
    "lr_sweep": "81c60e7a",
    "maml_omniglot": "16118553",
    "recipe": "57fc5d00",
    "schedule": "01b88bfd",
}
"""Computed by release 0.1.0 with `FINGERPRINTS`. They name the default directories of existing experiments."""
SEARCH = "search: {metric: loss, mode: min}\n"


@pytest.mark.parametrize(("name", "expected"), FORMAT_1_DIGESTS.items())
def test_digest_of_shipped_space_is_unchanged(name, expected):
    assert Identity(Space.load(name), FINGERPRINTS).compute_digest() == expected


def test_identity_ignores_warm_start_and_trial_timeout(load, tmp_path):
    warm = load("search: {warm_start: earlier, trial_timeout: 5m}")
    assert warm.base.search.warm_start == str(tmp_path / "earlier")
    assert load("search: {warm_start: 's3://bucket/a'}").base.search.warm_start == "s3://bucket/a"
    cold = Identity(load(""), FINGERPRINTS)
    assert Identity(warm, FINGERPRINTS).compute_digest() == cold.compute_digest()
    assert Identity(warm, FINGERPRINTS).list_differences(cold) == []


@pytest.mark.parametrize("text", ["objective: train.py:train", "command: [python, train.py]"])
def test_identity_ignores_project_directory(load, tmp_path, text):
    original = Identity(load(SEARCH + text), {})
    (tmp_path / "moved").mkdir()
    moved = Identity(Space.load(shutil.copy(tmp_path / "space.yaml", tmp_path / "moved")), {})
    assert moved.space.to_json_dict() != original.space.to_json_dict()
    assert (moved.compute_digest(), moved.list_differences(original)) == (original.compute_digest(), [])


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("params.n=1.0", "params.n was 1 and is now 1.0"),
        ("params.other=null", "params.other was unset and is now null"),
        ("epochs=10", "epochs was 1 and is now 10"),
        ("command.0=b", 'command was ["a"] and is now ["b"]'),
        ("search.mode=max", 'search.mode was "min" and is now "max"'),
        ("search.constraints.size.max=5", "search.constraints.size.max was null and is now 5.0"),
    ],
)
def test_identity_detects_changed_value(load, assignment, expected):
    text = SEARCH + "command: [a]\nparams: {n: 1}"
    recorded = Identity(load(text), {})
    changed = Identity(load(text, assignment), {})
    assert changed.list_differences(recorded) == [expected]
    assert changed.compute_digest() != recorded.compute_digest()


def test_identity_detects_changed_code_and_kind(load):
    space = load(SEARCH + "objective: package.train:run")
    edited = Identity(space, {"objective": "b"})
    assert edited.list_differences(Identity(space, {"objective": "a"})) == [
        "the objective at package.train:run has changed"
    ]
    assert edited.list_differences(Identity(load(""), FINGERPRINTS)) == ["the space had data and now has objective"]
