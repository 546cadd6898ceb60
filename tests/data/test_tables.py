import shutil

import pytest

from tune_harness.errors import InputError

NAMES = ["café", "dog", "sea lion"]


@pytest.fixture
def write_table(tmp_path, samples, write_image_directory):
    # The last two images have no row, so that a test can append one.
    write_image_directory(tmp_path / "set", [*samples[0], *(255 - samples[0][:2])], ["images"] * 62)

    def write(head, row, tail="", encoding="utf-8"):
        rows = [row.format(n=n, label=NAMES[label], number=label) for n, label in enumerate(samples[1])]
        (tmp_path / "set" / "labels.csv").write_bytes((head + "".join(rows) + tail).encode(encoding))
        return tmp_path / "set" / "labels.csv"

    return write


@pytest.mark.parametrize(
    ("head", "row", "settings"),
    [
        ("", "images/{n}.png,{label}\n", {}),
        ("\ufeffFile Name;Class\r\n", "images\\{n}.png; {label} \r\n;\r\n", {}),
        ("sep=;\nMy photos;;\n\nlabel;path;\n", '"{label}";"{n}.png";\n', {}),
        (",image,animal\n", "{n},images/{n}.png,{label}\n", {}),
        ("id\tpath\tlabel\tnote\n", "{n}\timages/{n}.png\t{label}\ta, b\r", {}),
        ("path,x,y,kind\n", "{n}.png,{n},7,{label}\n", {}),
        ("My photos\nimage_id,label\n", "{n},{label}\n", {}),
        (",photo,animal\n", "{n},images/{n},{label}\n", {}),
        ("", "images/{n}.png {label}\n", {}),
        ("photo,mask,kind,label\n", "{n}.png,0.png,{label},x\n", {"images": "photo", "labels": "Kind"}),
    ],
)
def test_table_reads_spreadsheet_dialects(write_table, samples, load, contents, expected, head, row, settings):
    assert contents(load(write_table(head, row), **settings)) == expected(samples[0], [NAMES[n] for n in samples[1]])


def test_table_normalizes_numeric_labels(write_table, load):
    table = write_table("path,label\n", "{n}.png,{number}.0\n", "60.png,1\n61.png,2E+00\n")
    assert load(table).classes == ["0", "1", "2"]


def test_table_split_column_assigns_splits(write_table, load):
    summary = load(
        write_table("path,label,split\n", "{n}.png,{label},train\n", "60.png,dog,Valid\n"), test=0
    ).get_summary()
    assert (summary["train"], summary["val"]) == (60, 1)


def test_archive_with_table_provides_labels(write_table, tmp_path, load):
    write_table("path,label\n", "{n}.png,{label}\n")
    assert load(shutil.make_archive(tmp_path / "set", "zip", tmp_path, "set")).classes == NAMES


def test_table_requires_encoding_other_than_utf8(write_table, load):
    table = write_table("path,label\n", "{n}.png,{label}\n", encoding="cp1252")
    with pytest.raises(InputError, match=r"data\.encoding"):
        load(table)
    assert load(table, encoding="cp1252").classes == NAMES


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        ("0.png,\n", "line 62: '0.png' has no label"),
        ("0.png,#N/A\n", "line 62: '0.png' has no label"),
        ("0.png,dog, large\n", "line 62 has more cells"),
        ("0,dog\n", "line 62: '0' is not the path of an image"),
        ("gone.png,dog\n", r"don't exist: .*gone\.png"),
        ("0.png,#REF!\n", "line 62: '#REF!' is not a label"),
        ("0.png,dog\0\n", "line 62: .* is not a label"),
        ("0.png,Dog\n", "'Dog' and 'dog'"),
        ("images/0.png,wolf\n", r"labels .*0\.png as '.*' in line 2 and as 'wolf' in line 62"),
        ('60.png,"[1, 2]"\n', "line 62: .* has several values"),
    ],
)
def test_table_error_names_invalid_row(write_table, load, tail, cause):
    with pytest.raises(InputError, match=cause):
        load(write_table("path,label\n", "{n}.png,{label}\n", tail))


def test_table_warns_of_singleton_label(write_table, load, capsys):
    load(write_table("path,label\n", "{n}.png,{label}\n", "60.png,dgo\n"))
    assert "check their spelling: 'dgo'" in capsys.readouterr().err


def test_table_rejects_ambiguous_label_column(write_table, load):
    table = write_table("path,animal,location\n", "{n}.png,{label},zoo\n")
    with pytest.raises(InputError, match=r"'animal', 'location'.*data\.labels"):
        load(table)
    with pytest.raises(InputError, match="Did you mean 'animal'"):
        load(table, labels="animals")


@pytest.mark.parametrize(
    ("head", "row", "cause"),
    [
        ("path,label,site\n", "{n}.png,,{label}\n", "line 2: '0.png' has no label"),
        ("path,patient_id\n", "{n}.png,{number}\n", r"Set data\.labels"),
        ("path,x,y\n", "{n}.png,{n},{number}\n", r"Set data\.labels"),
    ],
)
def test_table_without_labels_is_rejected(write_table, load, head, row, cause):
    with pytest.raises(InputError, match=cause):
        load(write_table(head, row))
