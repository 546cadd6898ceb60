from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.nn.functional import cross_entropy

from tests.tasks.spaces import FEW_SHOT, set_task_settings
from tune_harness.space import Space
from tune_harness.tasks import EpochSeeds
from tune_harness.tasks.adaptation import InnerLoop
from tune_harness.tasks.episodes import ClassPool, EpisodeSize
from tune_harness.training.evaluation import evaluate_model


@pytest.fixture
def space(alphabets):
    return FEW_SHOT | {"data": alphabets("ABCD")}


def get_classes(task, split):
    labels = np.concatenate([part.labels for part in task.context.split(split).parts.values()])
    return {task.context.data.classes[label] for label in labels}


def create_image_lookup(task, split):
    """Return a function from a model's input to its class, its number of quarter turns and its row."""
    (part,) = task.context.split(split).parts.values()
    images = 1 - part.read_images(torch.arange(len(part)))
    known = {
        image.rot90(turns, (1, 2)).numpy().tobytes(): (part.labels[row], turns, row)
        for row, image in enumerate(images)
        for turns in range(4)
    }
    return lambda image: known[image.numpy().tobytes()]


def collect_validation_episodes(trainer, monkeypatch):
    seen = []
    run = InnerLoop.__call__
    trainer.task.loss(trainer.model, trainer.task.get_example_batch())
    with monkeypatch.context() as patch:
        patch.setattr(InnerLoop, "__call__", lambda loop, *inputs: seen.append(inputs) or run(loop, *inputs))
        metrics = evaluate_model(trainer.task, trainer.model, "val", trainer.device)
    return [torch.cat(tensors) for tensors in zip(*seen, strict=True)], metrics


@given(st.lists(st.integers(5, 9), min_size=4, max_size=8), st.integers(2, 4), st.integers(1, 2), st.integers(1, 3))
def test_class_pool_draws_distinct_classes_and_images(sizes, ways, shots, queries):
    random = np.random.default_rng(0)
    labels = random.permutation(np.repeat(np.arange(len(sizes)) * 3, sizes))
    indices, _ = ClassPool(labels).draw(5, EpisodeSize(ways, shots, queries), random)
    for episode in indices:
        assert len(np.unique(episode)) == ways * (shots + queries)
        assert (labels[episode] == labels[episode[:, :1]]).all()
        assert len(set(labels[episode[:, 0]])) == ways


def test_class_pool_assigns_labels_uniformly():
    indices, _ = ClassPool(np.arange(8) // 2).draw(1200, EpisodeSize(3, 1, 1), np.random.default_rng(0))
    _, counts = np.unique(indices[:, :, 0] // 2, axis=0, return_counts=True)
    assert len(counts) == 4 * 3 * 2
    assert stats.chisquare(counts).pvalue > 0.01


def test_meta_batch_has_inverted_and_rotated_training_classes(space, create_trainer):
    task = create_trainer(set_task_settings(space, ways=4, shots=2, queries=3)).task
    lookup_image = create_image_lookup(task, "train")
    batches = list(task.batches(EpochSeeds(1, 2)))
    turns = set()
    assert len(batches) == task.steps_per_epoch() == 48 // 4
    assert [tensor.shape for tensor in batches[0]] == [(4, 8, 1, 28, 28), (4, 8), (4, 12, 1, 28, 28), (4, 12)]
    for support, support_labels, queries, query_labels in batches:
        assert support.min() == 0 and support.max() <= 1 and support.mean() < 0.5
        episodes = torch.cat([support, queries], 1), torch.cat([support_labels, query_labels], 1).tolist()
        for images, labels in zip(*episodes, strict=True):
            found = list(map(lookup_image, images))
            meanings = {(label, *origin[:2]) for label, origin in zip(labels, found, strict=True)}
            assert len(set(found)) == 20
            assert len(meanings) == len({meaning[1:] for meaning in meanings}) == 4
            turns |= {origin[1] for origin in found}
    assert turns == {0, 1, 2, 3}


@pytest.mark.parametrize(("split_by", "counts"), [("class", [14, 5, 5]), ("folder", [12, 6, 6])])
def test_splits_have_disjoint_classes_or_alphabets(space, create_trainer, split_by, counts):
    task = create_trainer(set_task_settings(space, split_by=split_by)).task
    splits = [get_classes(task, split) for split in ("train", "val", "test")]
    assert list(map(len, splits)) == counts and len(set.union(*splits)) == 24
    assert split_by == "class" or [len({name[0] for name in names}) for names in splits] == [2, 1, 1]


@pytest.mark.slow
def test_validation_episodes_are_equal_across_trials(space, create_trainer, monkeypatch):
    first = create_trainer(space)
    other = set_task_settings(space, rotations=False, ways=7, eval_ways=5, inner_lr=0.1) | {"seed": 3, "batch_size": 7}
    episodes, _ = collect_validation_episodes(first, monkeypatch)
    torch.testing.assert_close(
        collect_validation_episodes(create_trainer(other), monkeypatch)[0], episodes, rtol=0, atol=0
    )
    lookup_image = create_image_lookup(first.task, "val")
    assert {lookup_image(image)[1] for side in episodes[::2] for image in side.flatten(0, 1)} == {0}


@pytest.mark.slow
def test_validation_matches_fine_tuning_per_episode(space, create_trainer, monkeypatch):
    trainer = create_trainer(set_task_settings(space, inner_lr=0.05, eval_inner_steps=2) | {"label_smoothing": 0.3})
    episodes, metrics = collect_validation_episodes(trainer, monkeypatch)
    accuracies = []
    losses = []
    truth = torch.arange(5).repeat_interleave(2)
    for support, labels, queries in zip(*episodes, strict=True):
        learner = deepcopy(trainer.model).train()
        optimizer = torch.optim.SGD(learner.parameters(), 0.05)
        for _ in range(2):
            optimizer.zero_grad()
            cross_entropy(learner(support), labels).backward()
            optimizer.step()
        logits = learner(queries)
        accuracies.append((logits.argmax(1) == truth).double().mean().item())
        losses.append(cross_entropy(logits, truth).item())
    assert len(accuracies) == 24
    expected = {"accuracy": np.mean(accuracies), "loss": np.mean(losses), "accuracy_ci95": 1.96 * stats.sem(accuracies)}
    assert metrics == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_task_settings_change_gradient(space, create_trainer):
    variants = [
        set_task_settings(space, **change) for change in ({"first_order": True}, {"inner_steps": 2}, {"inner_lr": 0.1})
    ]
    gradients = []
    for variant in (space, *variants, space | {"label_smoothing": 0.2}):
        trainer = create_trainer(variant)
        trainer.train_until(0)
        gradients.append(trainer.model.head.weight.grad)
    assert not any(torch.allclose(gradients[0], other, atol=1e-4) for other in gradients[1:])


@pytest.mark.slow
def test_joined_sources_have_separate_sizes_and_scores(space, alphabets, create_trainer):
    sources = [alphabets("ABCD"), alphabets("EFGH", side=21)]
    trainer = create_trainer(set_task_settings(space, ways=2) | {"data": {"source": sources, "val": 0.3, "test": 0}})
    assert {batch[0].shape[-1] for batch in trainer.task.batches(EpochSeeds(0, 0))} == {28, 21}
    row = trainer.train_until().row
    by_source = [value for name, value in row.items() if name.startswith("val_accuracy/")]
    assert len(by_source) == 2 and row["val_accuracy"] == pytest.approx(np.mean(by_source))


def test_shipped_spaces_pass_preflight(alphabets, run_launch_checks):
    paper = Space.load("maml_omniglot", [("data.source", alphabets("ABCD")), ("data.val", 5)]).to_dict()
    # Four blocks of 64 filters with a norm each, and a linear layer on their means.
    assert run_launch_checks(paper).parameters == {"body": 9 * 64 + 3 * 9 * 64 * 64 + 4 * 2 * 64, "head": 5 * 65}
    assert run_launch_checks("few_shot").objective.metric == "val_accuracy"
