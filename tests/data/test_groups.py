"""`data.groups` for each kind of source. Sample `i` belongs to patient `i // 3`, and has the label `i // 30`."""

import numpy as np
import pytest
from PIL import Image

from tune_harness.data import DataRequirements
from tune_harness.errors import InputError
from tune_harness.models import ModelInputSpec
from tune_harness.space.data import DataSpec
from tune_harness.tasks.request import DataRequest

INDICES = np.arange(60)
IMAGES = np.broadcast_to(INDICES.astype(np.uint8)[:, None, None, None], (60, 2, 2, 3))
SPLITS = ("train", "val", "test")


@pytest.fixture
def directory(tmp_path):
    for index, image in enumerate(IMAGES):
        (tmp_path / "set" / str(index // 30)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "set" / str(index // 30) / f"p{index // 3}_{index}.png")
    return tmp_path / "set"


@pytest.fixture
def write_table(directory):
    def write(header, row="{path},{label},p{patient}", name="table.csv", indices=INDICES):
        rows = [row.format(path=f"{i // 30}/p{i // 3}_{i}.png", label=i // 30, patient=i // 3, i=i) for i in indices]
        (directory / name).write_text("\n".join([header, *rows]))
        return directory / name

    return write


@pytest.fixture
def count_patients(contents):
    """A function that sums the splits' patient counts. The sum is 20 if no patient is in two splits."""
    return lambda data: sum(len({image[0] // 3 for image in contents(data, [split])}) for split in SPLITS)


@pytest.mark.parametrize("title", ["patient_id", "Subject", "PatientID", "StudyInstanceUID"])
def test_evident_column_groups_by_default(write_table, load, count_patients, capsys, title):
    table = write_table(f"path,label,{title}")
    assert count_patients(load(table)) == 20
    assert f"20 groups of '{title}'" in capsys.readouterr().err
    assert count_patients(load(table, groups="none")) > 20
    assert load(table, DataRequirements(format_version=1)).fingerprint == load(table, groups="none").fingerprint


def test_named_column_groups(write_table, load, count_patients):
    table = write_table("path,label,farm")
    assert count_patients(load(table)) > 20
    assert count_patients(load(table, groups="farm")) == 20


def test_coarsest_evident_column_is_used(write_table, load, count_patients):
    assert count_patients(load(write_table("path,label,lesion_id,patient", "{path},{label},{i},{patient}"))) == 20


def test_label_column_is_not_used_as_groups(write_table, load, directory):
    table = write_table("path,subject", "{path},{label}")
    assert load(table).get_summary()["val"] == load(directory).get_summary()["val"] == 9


@pytest.mark.parametrize(
    ("header", "row"), [("path,label,patient", "{path},{label},{patient}"), ("path,patient", "{path},{patient}")]
)
def test_table_beside_class_directories_provides_groups(write_table, directory, load, count_patients, header, row):
    write_table(header, row)
    assert count_patients(load(directory)) == 20


@pytest.mark.parametrize("pattern", [r"^p(\d+)_", r"p\d+", r"^(\d)/(p\d+)"])
def test_file_name_pattern_groups(directory, load, count_patients, pattern):
    assert count_patients(load(directory, groups=pattern)) == 20


@pytest.mark.parametrize("setting", ["patient", r"p(1\d)_", "p("])
def test_unmatched_setting_is_rejected(directory, load, setting):
    with pytest.raises(InputError, match=r"data\.groups: .* must be a column"):
        load(directory, groups=setting)


def test_array_file_groups(write_npz, load, count_patients):
    assert count_patients(load(write_npz(x=IMAGES, y=INDICES // 30, subject_id=INDICES // 3))) == 20
    assert count_patients(load(write_npz(x=IMAGES, y=INDICES // 30, farm=INDICES // 3), groups="farm")) == 20


def test_given_splits_that_share_group_are_reported(write_table, load, capsys):
    train = write_table("path,label,patient_id", indices=INDICES[:-4])
    load(train, val=write_table("path,label,patient_id", name="val.csv", indices=INDICES[-4:]))
    assert "share 1 groups of 'patient_id' ('p18')" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "values", "groups", "format_version", "is_grouped"),
    [
        ("patient_id", INDICES // 3, "auto", 2, True),
        ("patient_id", (INDICES // 3).astype(str), "auto", 2, True),
        ("farm", (INDICES // 3).astype(str), "farm", 2, True),
        ("patient_id", (INDICES // 3).astype(str), "none", 2, False),
        ("patient_id", INDICES // 3, "auto", 1, False),
    ],
)
def test_request_arrays_groups(cache, name, values, groups, format_version, is_grouped):
    request = DataRequest(DataSpec(source="x", groups=groups), {}, cache, ModelInputSpec(), None, format_version)
    data = request.arrays(lambda source: {"x": INDICES, name: values})
    assert (sum(len(set(data.rows[split] // 3)) for split in SPLITS) == 20) == is_grouped
    assert (name in data.shapes) == (values.dtype.kind == "i")
