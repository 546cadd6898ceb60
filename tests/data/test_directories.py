import io
import tarfile
import unicodedata
import zipfile

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from tune_harness.data import DataRequirements, limits, store
from tune_harness.data.sources import files
from tune_harness.errors import InputError


def test_split_directories_are_kept_when_a_class_is_missing(
    tmp_path, samples, write_image_directory, load, contents, expected
):
    images, labels = samples
    val = np.flatnonzero(labels > 0)[:10]
    train = np.setdiff1d(np.arange(60), val)
    write_image_directory(tmp_path / "set" / "wrapper" / "Train", images[train], labels[train])
    write_image_directory(tmp_path / "set" / "wrapper" / "valid", images[val], labels[val])
    Image.new("RGB", (3, 3)).save(tmp_path / "set" / "cover.png")
    data = load(tmp_path / "set")
    assert contents(data, ["val"]) == expected(images[val], labels[val])
    assert contents(data, ["train", "test"]) == expected(images[train], labels[train])


@pytest.mark.parametrize(
    ("directories", "classes"),
    [
        (["bus", "car", "train"], ["bus", "car", "train"]),
        (["Greek/a", "Greek/b", "Latin/a"], ["Greek/a", "Greek/b", "Latin/a"]),
        (["cat", "cat/more", "dog"], ["cat", "dog"]),
        (["10", "9", "1"], ["1", "9", "10"]),
        ([unicodedata.normalize("NFD", "café"), "a [1]", "B"], ["B", "a [1]", "café"]),
    ],
)
def test_class_names_follow_directories(tmp_path, samples, write_image_directory, load, directories, classes):
    assert (
        load(write_image_directory(tmp_path / "set", samples[0], np.array(directories)[samples[1]])).classes == classes
    )


@pytest.mark.parametrize(
    ("directories", "cause"),
    [
        (["cat/train", "cat/test", "dog/train"], "Splits must be the top directories"),
        (["cat"] * 3, "two classes or more"),
        ([""] * 3, "has no labels"),
        (["test/a", "test/b", "val/a"], "no training split"),
        (["train/a", "train/b", "val/A"], "match none"),
    ],
)
def test_invalid_layout_is_rejected(tmp_path, samples, write_image_directory, load, directories, cause):
    with pytest.raises(InputError, match=cause):
        load(write_image_directory(tmp_path / "set", samples[0], np.array(directories)[samples[1]]))


def test_missing_source_error_suggests_closest_name(tmp_path, load):
    with pytest.raises(InputError, match=r"data\.source: .*doesn't exist\. Did you mean 'digits'"):
        load(str(tmp_path / "digts"))


def test_flat_directory_loads_when_labels_are_optional(tmp_path, samples, write_image_directory, load, contents):
    data = load(write_image_directory(tmp_path / "set", samples[0], [""] * 60), DataRequirements(labels=False))
    assert data.classes == []
    assert contents(data) == {image.tobytes(): None for image in samples[0]}


def test_default_size_is_typical_size_up_to_224(tmp_path, write_image_directory, load):
    images = [np.full((300, 600), shade, np.uint8) for shade in range(5)] + [np.zeros((9, 9, 3), np.uint8)]
    directory = write_image_directory(tmp_path / "set", images, [0, 1] * 3)
    assert load(directory).shape == (3, 112, 224)
    assert load(directory, DataRequirements(size=(20, 30))).shape == (3, 20, 30)
    assert load(directory, DataRequirements(size=(20, 30)), size=16).shape == (3, 16, 16)


def test_16_bit_directory_keeps_bit_depth(tmp_path, write_image_directory, load, cache):
    images = np.arange(20, dtype=np.uint16)[:, None, None].repeat(2, 1).repeat(2, 2)
    data = load(write_image_directory(tmp_path / "set", images, [0, 1] * 10), val=2, test=0)
    (part,) = data.split("train", cache, torch.device("cpu")).parts.values()
    assert len(part.read_images(torch.arange(18)).unique()) == 18


def test_broken_images_are_reported_at_every_open(tmp_path, samples, write_image_directory, load, capsys):
    directory = write_image_directory(tmp_path / "set", *samples)
    (directory / "0" / "empty.jpg").touch()
    (directory / "1" / "cut.png").write_bytes(next((directory / "1").iterdir()).read_bytes()[:200])
    (directory / "2" / "dangling.png").symlink_to("nowhere")
    for _ in range(2):
        assert load(directory).get_summary()["train"] == 42
        message = capsys.readouterr().err
        assert all(name in message for name in ("empty.jpg", "cut.png", "dangling.png"))
    for file in (directory / "0").iterdir():
        file.write_text("version https://git-lfs")
    with pytest.raises(InputError, match="32 of the 62 images in set are broken"):
        load(directory)


def test_oversized_image_is_rejected(tmp_path, samples, write_image_directory, load):
    directory = write_image_directory(tmp_path / "set", *samples)
    (directory / "0" / "bomb.pgm").write_bytes(b"P5 12000 12000 255 ")
    with pytest.raises(InputError, match=r"bomb\.pgm has more than the limit of 120,000,000 pixels"):
        load(directory)


def test_interrupted_decode_resumes(tmp_path, samples, write_image_directory, load, contents, expected, monkeypatch):
    directory, decode, calls = write_image_directory(tmp_path / "set", *samples), files._decode_files, []

    def decode_until_interrupted(paths, *arguments):
        calls.append(paths)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return decode(paths, *arguments)

    monkeypatch.setattr(store, "_BLOCK_BYTES", samples[0][:10].nbytes)
    monkeypatch.setattr(files, "_decode_files", decode_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        load(directory)
    assert contents(load(directory)) == expected(*samples)
    assert len(calls) == 6 + 1
    load(directory.rename(tmp_path / "moved"))
    assert len(calls) == 6 + 1


@pytest.mark.slow
def test_parallel_decode_matches_and_ends_workers(
    tmp_path, samples, write_image_directory, load, contents, expected, monkeypatch
):
    monkeypatch.setattr(files, "_MIN_PARALLEL_FILES", 1)
    monkeypatch.setattr(files, "_MAX_FILES_PER_JOB", 7)
    monkeypatch.setattr(files, "run_in_process", None)
    assert contents(load(write_image_directory(tmp_path / "set", *samples))) == expected(*samples)
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    assert not [child for child in children if "popen_loky" in " ".join(child.cmdline())]


def test_archive_writes_nothing_outside_cache(tmp_path, load):
    with zipfile.ZipFile(tmp_path / "up.zip", "w") as archive:
        archive.writestr("../../outside.png", "x")
    with tarfile.open(tmp_path / "link.tar", "w") as archive:
        link, file = tarfile.TarInfo("link"), tarfile.TarInfo("link/outside.png")
        link.type, link.linkname, file.size = tarfile.SYMTYPE, str(tmp_path), 1
        archive.addfile(link)
        archive.addfile(file, io.BytesIO(b"x"))
    for name, cause in [("up.zip", "outside its directory"), ("link.tar", "absolute path")]:
        with pytest.raises(InputError, match=cause):
            load(tmp_path / name)
    assert not list(tmp_path.rglob("outside.png"))


def test_archive_over_expansion_limit_is_rejected(tmp_path, load, monkeypatch):
    monkeypatch.setattr(limits, "ALWAYS_ALLOWED_BYTES", 2**20)
    np.savez_compressed(tmp_path / "bomb.npz", x=np.zeros((2, 2048, 1024), np.uint8), y=[0, 1])
    (tmp_path / "bomb.zip").write_bytes((tmp_path / "bomb.npz").read_bytes())
    with tarfile.open(tmp_path / "bomb.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo("a/zeros.png")
        member.size = 2**22
        archive.addfile(member, io.BytesIO(bytes(member.size)))
    for name in ("bomb.npz", "bomb.zip", "bomb.tar.gz"):
        with pytest.raises(InputError, match="unpacks to 4 MiB"):
            load(tmp_path / name)


@pytest.mark.parametrize(
    "name", ["set.zip", "set.tar.xz", "set.npz", "set.h5", "set.csv", "set.pdf", "images-idx3-ubyte.gz"]
)
def test_corrupt_file_error_names_file(tmp_path, load, name):
    (tmp_path / name).write_bytes(b"not what it says")
    with pytest.raises(InputError, match=f"data.source: .*{name}"):
        load(tmp_path if "idx" in name else tmp_path / name)
