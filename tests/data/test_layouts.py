"""Data sets in the layouts in which they are published. Image `i` has the class `NAMES[i % 3]`."""

import json
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

from tune_harness.cache import Cache
from tune_harness.data import DataRequirements, open_images
from tune_harness.errors import InputError
from tune_harness.space.data import DataSpec

NAMES = ["ant", "bee", "cat"]
TRAIN = range(18)
TEST = range(18, 24)
FORMAT_1 = DataRequirements(format_version=1)


def create_image(index):
    return np.full((2, 2, 3), index, np.uint8)


def format_template(template, index, offset=0):
    one_hot = ", ".join(str(int(index % 3 == column)) for column in range(3))
    values = {"i": index - offset, "c": NAMES[index % 3], "n": index % 3, "half": index % 2, "one_hot": one_hot}
    return template.format(**values)


def write_images(root, template, indices=TRAIN, offset=0):
    for index in indices:
        path = root / format_template(template, index, offset)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(create_image(index)).save(path, format="PNG")


def write_table(path, header, template, indices=TRAIN, offset=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([header, *(format_template(template, index, offset) for index in indices)]))


def get_expected(indices, names=NAMES):
    return {create_image(index).tobytes(): names[index % 3] for index in indices}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


@pytest.fixture
def assert_splits(load, contents):
    def assert_splits(source, names=NAMES, **settings):
        data = load(source, **settings)
        assert data.classes == names
        assert contents(data, ["train", "val"]) == get_expected(TRAIN, names)
        assert contents(data, ["test"]) == get_expected(TEST, names)

    return assert_splits


@pytest.mark.parametrize(
    ("train", "test", "unused"),
    [
        ("training_set/{c}", "test_set/{c}", "single_prediction"),
        ("seg_train/seg_train/{c}", "seg_test/seg_test/{c}", "seg_pred/seg_pred"),
        ("TrainImages/{c}", "testset/{c}", "train_masks/{c}"),
        ("train2017/{c}", "test/{c}", "extra"),
        ("train/{c}/images", "test/{c}/images", "train/{c}/masks"),
        ("train/images/{c}", "test/images/{c}", "val/images"),
        ("train/{c}/rgb", "test/{c}/{c}", "val"),
    ],
)
def test_directory_layout_provides_classes_and_splits(root, assert_splits, train, test, unused):
    write_images(root, train + "/{i}.png")
    write_images(root, test + "/{i}.png", TEST)
    write_images(root, unused + "/{i}.png", range(30, 33))
    assert_splits(root)


@pytest.mark.parametrize(
    "classes", [["bullet_train", "test_tube", "zebra"], ["car", "train_set"], ["mask", "photos"], ["images", "text"]]
)
def test_class_with_keyword_in_name_remains_class(root, load, classes):
    for index, name in enumerate(classes):
        write_images(root, name + "/{i}.png", range(index * 6, index * 6 + 6))
    assert load(root).classes == classes


@pytest.mark.parametrize("names", [["a_train", "a_test", "b_train", "b_test"], ["train_224", "train_512", "my_val"]])
def test_ambiguous_split_directories_are_rejected(root, load, names):
    for name in names:
        write_images(root, name + "/{c}/{i}.png", range(6))
    with pytest.raises(InputError, match=r"may be splits or classes.*data\.val"):
        load(root)


def test_replaced_split_adds_no_class(root, load):
    write_images(root, "train/{c}/{i}.png")
    write_images(root, "test/unknown/{i}.png", TEST)
    assert load(root, test=0).classes == NAMES
    assert load(root, FORMAT_1, test=0).classes == [*NAMES, "unknown"]


def test_replaced_split_needs_no_labels(write_npz, samples, load):
    file = write_npz(x_train=samples[0][:50], y_train=samples[1][:50], x_test=samples[0][50:])
    assert load(file, val=10, test=0).get_summary()["train"] == 40
    with pytest.raises(InputError, match="no labels for its test split"):
        load(file)


def test_outputs_in_data_directory_are_not_data(root):
    write_images(root, "{c}/{i}.png")
    for directory in ("runs/first/trials", "report-histograms", "cache/unpacked"):
        write_images(root, directory + "/{i}.png", TEST)
    (root / "runs/first/experiment.json").write_text(json.dumps({"format": 2, "fingerprints": {}}))
    (root / "ant/experiment.json").write_text(json.dumps({"microscope": 2}))
    (root / "report.html").touch()
    assert open_images(DataSpec(source=root), Cache(root / "cache")).classes == NAMES


def test_kaggle_ids_resolve_to_directory_of_their_split(root, assert_splits):
    write_images(root, "train_images/{i}.png")
    write_images(root, "train_masks/{i}.png", range(30, 48), offset=30)
    write_images(root, "test_images/{i}.png", TEST, offset=18)
    write_table(root / "train.csv", "id_code,diagnosis", "{i},{c}")
    write_table(root / "test.csv", "id_code,diagnosis", "{i},{c}", TEST, offset=18)
    write_table(root / "sample_submission.csv", "id_code,diagnosis", "{i},ant", TEST, offset=18)
    assert_splits(root)
    assert_splits(root / "train.csv", test=root / "test.csv")


def test_kaggle_test_table_without_labels_is_skipped(root, load, contents):
    write_images(root, "train/{i}.png")
    write_images(root, "test/{i}.png", TEST)
    write_table(root / "train.csv", "image_name,age,target", "{i},{half},{c}")
    write_table(root / "test.csv", "image_name,age", "{i},{half}", TEST)
    assert contents(load(root)) == get_expected(TRAIN)


def test_roboflow_one_hot_table_in_each_split(root, assert_splits):
    for split, indices in (("train", TRAIN), ("test", TEST)):
        write_images(root, split + "/{i}.jpg", indices)
        write_table(root / split / "_classes.csv", "filename, ant, bee, cat", "{i}.jpg, {one_hot}", indices)
    assert_splits(root)


def test_hugging_face_metadata_in_each_split(root, assert_splits):
    for split, indices in (("train", TRAIN), ("test", TEST)):
        write_images(root, split + "/part_{half}/{i}.png", indices)
        row = '{{"file_name": "part_{half}/{i}.png", "label": "{c}"}}'
        write_table(root / split / "metadata.jsonl", "", row, indices)
    assert_splits(root)


def test_mmpretrain_lists_in_meta_directory(root, assert_splits):
    for split, indices in (("train", TRAIN), ("test", TEST)):
        write_images(root, split + "/my photo {i}.png", indices, offset=indices[0])
        write_table(root / "meta" / f"{split}.txt", "", "my photo {i}.png {n}", indices, offset=indices[0])
    assert_splits(root, list("012"))
    assert_splits(root / "meta/train.txt", list("012"), test=root / "meta/test.txt")


def test_table_labels_images_outside_class_directories(root, assert_splits):
    write_images(root, "Train/{c}/{i}.png")
    write_images(root, "Test/{i}.png", TEST)
    write_table(root / "Train.csv", "Width,Roi.X1,ClassId,Path", "2,{half},{n},Train/{c}/{i}.png")
    write_table(root / "Test.csv", "Width,Roi.X1,ClassId,Path", "2,{half},{n},Test/{i}.png", TEST)
    assert_splits(root)


@pytest.mark.parametrize(
    ("header", "row"), [("file,label", "{i}.png,{n}"), ("file,width", "{i}.png,{half}"), ("file,url", "{i}.png,u{i}")]
)
def test_class_directories_are_kept_beside_table_without_other_labels(root, load, contents, header, row):
    write_images(root, "{c}/{i}.png")
    write_table(root / "notes.csv", header, row, range(2, 20))
    assert contents(load(root)) == get_expected(TRAIN)


def test_table_replaces_directories_that_are_not_classes(root, load, contents):
    write_images(root, "part_{half}/{i}.png")
    write_table(root / "metadata.csv", "file_name,label", "part_{half}/{i}.png,{c}")
    assert contents(load(root)) == get_expected(TRAIN)
    assert load(root, labels="directory").classes == load(root, FORMAT_1).classes == ["part_0", "part_1"]


@pytest.mark.parametrize(
    ("header", "row", "indices"),
    [
        ("image_id,dx,age", "{i},{c},{i}", TRAIN),
        ("file,label,site", "{i}.png,{c},{half}", TRAIN),
        ("file,label", "{i}.png,{c}", range(12)),
    ],
)
def test_ambiguous_labels_error_names_choice(root, load, contents, header, row, indices):
    write_images(root, "part_{half}/{i}.png")
    write_table(root / "metadata.csv", header, row, indices)
    with pytest.raises(InputError, match=r"data\.labels=directory"):
        load(root)
    assert contents(load(root / "metadata.csv", labels=header.split(",")[1])) == get_expected(indices)


def test_overlapping_tables_are_rejected(root, load):
    write_images(root, "images/{i}.png")
    for name in ("first.csv", "second.csv"):
        write_table(root / name, "file,label", "{i}.png,{c}")
    with pytest.raises(InputError, match=r"'first\.csv', 'second\.csv'.*data\.source"):
        load(root)


def test_id_with_two_files_is_rejected(root, load):
    write_images(root, "small/{i}.png")
    write_images(root, "large/{i}.png")
    write_table(root / "labels.csv", "id,label", "{i},{c}")
    with pytest.raises(InputError, match=r"'0' matches .*large/0\.png.*small/0\.png"):
        load(root / "labels.csv")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("30.png,1,1,0", "has the labels 'ant', 'bee'"),
        ("30.png,0,0,0", "no label"),
        ("30.png,1E+00,NA,0", "'NA' is in a one-hot column"),
    ],
)
def test_one_hot_row_requires_one_label(root, load, row, cause):
    write_images(root, "{i}.png", [*TRAIN, 30])
    write_table(root / "labels.csv", "file,ant,bee,cat\n" + row, "{i}.png,{one_hot}")
    with pytest.raises(InputError, match=f"line 2.* {cause}"):
        load(root / "labels.csv")


def test_leading_rows_are_never_taken_for_captions(root, load, contents):
    write_images(root, "{i}.png")
    write_images(root, "{i}.heic", [30])
    write_table(root / "labels.csv", "file,label\n30.heic,ant", "{i}.png,{c}")
    assert contents(load(root / "labels.csv")) == get_expected([*TRAIN, 30])
    assert contents(load(root / "labels.csv", FORMAT_1)) == get_expected(TRAIN)
    write_table(root / "labels.csv", "file,label\n30.raw,ant", "{i}.png,{c}")
    with pytest.raises(InputError, match=r"line 2: '30\.raw' is not the path of an image"):
        load(root / "labels.csv")


@pytest.mark.parametrize(("suffix", "text"), [(".cls", "{c}\n"), (".json", '{{"label": "{c}"}}')])
def test_webdataset_shards_provide_labels_and_splits(root, tmp_path, load, assert_splits, suffix, text):
    for name, indices in (("x-train-008", range(9)), ("x-train-009", range(9, 18)), ("x-test-000", TEST)):
        write_images(tmp_path / name, "{i}.jpg", indices)
        for index in indices:
            (tmp_path / name / f"{index}{suffix}").write_text(format_template(text, index))
        shutil.make_archive(root / name, "tar", tmp_path / name)
    assert_splits(root)
    assert_splits(str(root / "x-train-{008..009}.tar"), test=root / "x-test-000.tar")
    (tmp_path / "x-test-000" / f"18{suffix}").unlink()
    with pytest.raises(InputError, match="1 of 6 images have no label"):
        load(tmp_path / "x-test-000")


@pytest.mark.parametrize(("name", "settings"), [("caé".encode(), {}), ("café".encode("cp437"), {"encoding": "cp437"})])
def test_unmarked_zip_names_are_decoded(root, tmp_path, load, name, settings):
    write_images(root, "{i}.png")
    file = tmp_path / "set.zip"
    with zipfile.ZipFile(file, "w") as archive:
        for index in TRAIN:
            archive.write(root / f"{index}.png", f"{['QQQQ', 'dog'][index % 2]}/{index}.png")
    file.write_bytes(file.read_bytes().replace(b"QQQQ", name))
    assert load(file, **settings).classes == [name.decode(settings.get("encoding", "utf-8")), "dog"]
    assert load(file, FORMAT_1).classes == [name.decode("cp437"), "dog"]
