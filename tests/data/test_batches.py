from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tune_harness.data import DataRequirements, JoinedLoader, batches, readers
from tune_harness.errors import InputError
from tune_harness.space.data import Augment

CPU = torch.device("cpu")
GPU = torch.device("cuda")
ALL_AUGMENTATIONS = Augment(crop=2, flip=True, cutout=3, resized_crop=0.5)


@pytest.fixture
def data(samples, write_npz, load):
    return load(write_npz(x=samples[0], y=samples[1]))


def read_epoch(split, augment=ALL_AUGMENTATIONS, order_seed=1, augment_seed=2, size=8, **options):
    return list(split.train_batches(size, augment, order_seed=order_seed, augment_seed=augment_seed, **options))


def as_bytes(image):
    return (image * 255).round().byte().permute(1, 2, 0).numpy().tobytes()


@pytest.mark.parametrize(("size", "sizes"), [(8, [8] * 5), (42, [42]), (100, [42])])
def test_train_batches_repeat_no_sample(data, cache, contents, size, sizes):
    split = data.split("train", cache, CPU)
    actual = read_epoch(split, Augment(), size=size, normalise=False)
    assert [len(labels) for _, labels in actual] == sizes
    assert split.steps(size) == len(sizes)
    seen = {as_bytes(image): str(label.item()) for batch in actual for image, label in zip(*batch, strict=True)}
    assert len(seen) == sum(sizes)
    assert seen.items() <= contents(data, ["train"]).items()


def test_train_batches_depend_only_on_seeds(data, cache, monkeypatch):
    split, state = data.split("train", cache, CPU), torch.get_rng_state()
    first = read_epoch(split)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(x.dtype == torch.float32 and x.is_contiguous(memory_format=torch.channels_last) for x, _ in first)
    monkeypatch.setattr(batches, "_CPU_CHUNK_VALUES", 2 * 8 * 360)
    torch.testing.assert_close(read_epoch(split), first, rtol=0, atol=0)
    (images, labels), (_, reordered) = read_epoch(split, augment_seed=3)[0], read_epoch(split, order_seed=3)[0]
    assert torch.equal(labels, first[0][1])
    assert not torch.equal(images, first[0][0])
    assert not torch.equal(reordered, labels)


def test_split_is_reused_and_take_equals_batches(data, cache):
    (part,) = data.split("val", cache, CPU).parts.values()
    images, labels = next(part.batches(100, normalise=False))
    rows = torch.tensor([[8, 0], [3, 3]])
    assert torch.equal(part.read_images(rows), images[rows])
    assert labels.tolist() == part.labels.tolist()
    assert part in data.split("val", cache, CPU).parts.values()


def test_batches_apply_required_channels_and_normalization(samples, write_npz, load, cache):
    file, mean, std = write_npz(x=samples[0][..., 0], y=samples[1]), (0.1, 0.2, 0.3), (0.5, 0.25, 2.0)
    (gray,), (color,) = (
        load(file, needs).split("val", cache, CPU).parts.values()
        for needs in (DataRequirements(), DataRequirements(channels=3, normalization=(mean, std)))
    )
    expected = (gray.read_images(torch.arange(9)) - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[
        :, None, None
    ]
    torch.testing.assert_close(next(color.batches(9))[0], expected)


def test_joined_sources_keep_sizes_and_match_classes_by_name(samples, write_npz, load, cache):
    intensities = {"cat": 0, "dog": 100, "eel": 200}

    def write(name, classes, shape):
        noise = np.random.default_rng(0).integers(50, size=(40, *shape))
        return write_npz(
            name, x=(noise.T + [intensities[name] for name in classes] * 20).T.astype("u1"), y=classes * 20
        )

    data = load([write("a.npz", ["dog", "eel"], (6, 6)), write("b.npz", ["cat", "dog"], (9, 7, 3))])
    split = data.split("train", cache, CPU)
    actual = read_epoch(split, Augment(), size=4, normalise=False)
    assert (data.classes, list(split.parts)) == (list(intensities), ["a", "b"])
    assert Counter(images.shape[1:] for images, _ in actual) == {(3, 6, 6): 7, (3, 9, 7): 7}
    assert all(torch.equal((images.mean((1, 2, 3)) * 2.55).long(), labels) for images, labels in actual)
    with pytest.raises(InputError, match=r"3 channels, which can't be converted to 4"):
        load([write("b.npz", ["cat", "dog"], (9, 7, 3)), write("c.npz", ["cat", "dog"], (9, 7, 4))])


def test_joined_sources_keep_duplicates_in_one_split(samples, write_npz, load, contents):
    file = write_npz(x=samples[0], y=samples[1])
    data = load([file, file])
    assert sum(len(contents(data, [name])) for name in ("train", "val", "test")) == 60


def test_joined_loader_samples_in_proportion_to_remaining_batches():
    loader = JoinedLoader(DataLoader(range(4), batch_size=2), DataLoader(range(10, 16), batch_size=2), seed=3)
    epochs = [[batch.tolist() for batch in loader] for _ in range(1000)]
    assert len(loader) == 5
    assert all(sorted(actual) == [[0, 1], [2, 3], [10, 11], [12, 13], [14, 15]] for actual in epochs)
    # 2/5 * 1/4 for both batches of the short loader first, and likewise 1/10 for each of the other orders.
    orders = Counter(tuple(batch[0] < 10 for batch in actual) for actual in epochs)
    assert len(orders) == 10
    assert all(65 < count < 135 for count in orders.values())
    loader.set_epoch(7)
    assert [batch.tolist() for batch in loader] == epochs[7]


@pytest.fixture(params=["resident", "streamed"])
def gpu_split(request, data, cache, monkeypatch):
    monkeypatch.setattr(batches, "_GPU_CHUNK_VALUES", 2 * 8 * 360)
    if request.param == "streamed":
        monkeypatch.setattr(readers, "RESIDENT_FRACTION", 0)
    split = data.split("train", cache, GPU)
    assert isinstance(split.parts["set"]._reader, readers.ResidentReader) == (request.param == "resident")
    return split


@pytest.mark.gpu
@pytest.mark.parametrize("augment", [Augment(), Augment(crop=2, flip=True, cutout=3), ALL_AUGMENTATIONS])
def test_gpu_batches_equal_cpu_batches(gpu_split, data, cache, augment):
    def read_all_batches(split):
        part = split.parts["set"]
        return [*read_epoch(split, augment), *part.batches(16), (part.read_images(torch.tensor([5, 0, 5])),)]

    actual = read_all_batches(gpu_split)
    assert all(batch[0].is_contiguous(memory_format=torch.channels_last) for batch in actual)
    assert all(tensor.is_cuda for batch in actual for tensor in batch)
    # Interpolation may round to the next of the 256 levels.
    tolerance = 0.02 if augment.resized_crop < 1 else 1e-6
    expected = read_all_batches(data.split("train", cache, CPU))
    torch.testing.assert_close(actual, expected, check_device=False, rtol=0, atol=tolerance)


@pytest.mark.gpu
def test_gpu_batches_do_not_synchronize(gpu_split):
    from tune_harness.data import augment_images

    part = gpu_split.parts["set"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(read_epoch(gpu_split)) == 5
        assert len(list(part.batches(16))) == 3
        assert augment_images(part.read_images(torch.tensor([1, 2])), ALL_AUGMENTATIONS, torch.Generator()).is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")
