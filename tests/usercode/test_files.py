import pickle
import shutil
import subprocess
import sys

import pytest

from tune_harness.cache import Cache
from tune_harness.errors import HarnessError, InputError
from tune_harness.usercode import Code, is_code_reference

PROJECT = {
    "model.py": "import json\nimport layers\nfrom parts.deep import DEPTH\n"
    "def make():\n    from late import LATE\n    return layers.WIDTH, DEPTH, LATE\n",
    "layers.py": "WIDTH = 1\n",
    "late.py": "LATE = 1\n",
    "parts/__init__.py": "",
    "parts/deep.py": "from . import base\nDEPTH = base.BASE\n",
    "parts/base.py": "BASE = 1\n",
    "unrelated.py": "",
}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


@pytest.mark.parametrize("text", ["a:b", "a.b:C.d", "model.py:make", "/my é/a-b.py:make", "timm.models:resnet18"])
def test_is_code_reference_accepts_references(text):
    assert is_code_reference(text)


@pytest.mark.parametrize("text", ["timm:resnet18", "s3://a/b.py:c", "resnet18", "model.py", "a/b:c", "a:", "a:1"])
def test_is_code_reference_rejects_other_names(text):
    assert not is_code_reference(text)


@pytest.mark.parametrize("edited", PROJECT)
def test_fingerprint_depends_on_imported_modules(tmp_path, cache, edited):
    reference = f"{write_files(tmp_path / 'a', PROJECT)}/model.py:make"
    before = Code.locate(reference, cache).fingerprint
    write_files(tmp_path / "a", {edited: PROJECT[edited] + "EDITED = 1\n"})
    assert (Code.locate(reference, cache).fingerprint == before) == (edited == "unrelated.py")


@pytest.mark.parametrize("extra", [{}, {"__init__.py": ""}])
def test_fingerprint_ignores_location(tmp_path, cache, extra):
    before = Code.locate(f"{write_files(tmp_path / 'a', PROJECT | extra)}/model.py:make", cache)
    (tmp_path / "a").rename(tmp_path / "b é.1")
    after = Code.locate(f"{tmp_path}/b é.1/model.py:make", cache)
    assert before.fingerprint == after.fingerprint
    assert after.load(cache)() == (1, 1, 1)


def test_load_separates_projects_with_equal_file_names(tmp_path, cache):
    other = PROJECT | {"layers.py": "WIDTH = 2\n", "late.py": "LATE = 3\n", "parts/base.py": "BASE = 4\n"}
    first = Code.locate(f"{write_files(tmp_path / 'a', PROJECT)}/model.py:make", cache).load(cache)
    second = Code.locate(f"{write_files(tmp_path / 'b', other)}/model.py:make", cache).load(cache)
    assert (first(), second()) == ((1, 1, 1), (2, 4, 3))
    assert "layers" not in sys.modules


def test_load_ignores_edits_after_locate(tmp_path, cache):
    files = PROJECT | {
        "late.py": "from pathlib import Path\nLATE = Path(__file__).with_name('n').read_text()",
        "n": "x",
    }
    reference = f"{write_files(tmp_path, files)}/model.py:make"
    old = Code.locate(reference, cache)
    write_files(tmp_path, {"parts/base.py": "BASE = 2\n", "late.py": "LATE = 2\n"})
    assert old.load(cache)() == (1, 1, "x")
    assert Code.locate(reference, cache).load(cache)() == (1, 2, 2)


def test_locate_finds_new_optional_module(tmp_path, cache):
    text = "try:\n    from optional_part import N\nexcept ImportError:\n    N = 0\n"
    reference = f"{write_files(tmp_path, {'tries.py': text})}/tries.py:N"
    assert Code.locate(reference, cache).load(cache) == 0
    write_files(tmp_path, {"optional_part.py": "N = 1"})
    assert Code.locate(reference, cache).load(cache) == 1


def test_load_does_not_shadow_libraries_across_projects(tmp_path, cache):
    write_files(tmp_path, {"a/first.py": "import filelock", "a/filelock.py": "", "b/second.py": "import filelock"})
    assert not hasattr(Code.locate(f"{tmp_path}/a/first.py:filelock", cache).load(cache), "FileLock")
    assert hasattr(Code.locate(f"{tmp_path}/b/second.py:filelock", cache).load(cache), "FileLock")


@pytest.mark.slow
def test_load_uses_cache_without_source_files(tmp_path, cache):
    code = Code.locate(f"{write_files(tmp_path / 'a', PROJECT)}/model.py:make", cache)
    shutil.rmtree(tmp_path / "a")
    node = Cache(tmp_path / "node")
    with pytest.raises(HarnessError, match="missing or damaged"):
        code.load(node)
    for key in code.entries:
        shutil.copytree(cache.get_path(key), node.get_path(key))
    script = "import pickle, sys; c, n = pickle.load(sys.stdin.buffer); print(c.load(n)(), 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps((code, node)))
    assert output.strip() == b"(1, 1, 1) False"


def test_load_shares_classes_between_task_and_model(tmp_path, cache):
    write_files(
        tmp_path, {"net.py": "class Net: pass", "task.py": "import net\ndef fits(m): return isinstance(m, net.Net)"}
    )
    net = Code.locate(f"{tmp_path}/net.py:Net", cache).load(cache)
    assert Code.locate(f"{tmp_path}/task.py:fits", cache).load(cache)(net())


@pytest.mark.parametrize("reference", ["nets.small:N", "nets/small.py:N"])
@pytest.mark.parametrize("extra", [{}, {"nets/__init__.py": "__all__ = ['blocks']"}])
def test_load_imports_packages_in_working_directory(tmp_path, cache, monkeypatch, reference, extra):
    small = "import helpers.sizes\nfrom .blocks import A\nfrom . import *\nN = A + helpers.sizes.B"
    files = {"nets/small.py": small, "nets/blocks.py": "A = 2", "helpers/sizes.py": "B = 3"}
    monkeypatch.chdir(write_files(tmp_path / "a", files | extra))
    code = Code.locate(reference, cache)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(tmp_path / "a")
    assert code.load(cache) == 5


def test_load_uses_installed_libraries(tmp_path, cache, monkeypatch):
    files = {"random.py": "import random, filelock\nBOTH = random, filelock", "filelock/logs.py": ""}
    monkeypatch.chdir(write_files(tmp_path, files))
    assert Code.locate("random.py:BOTH", cache).load(cache) == (sys.modules["random"], sys.modules["filelock"])
    code = Code.locate("filelock:FileLock", cache)
    assert (code.load(cache), code.entries) == (sys.modules["filelock"].FileLock, ())


@pytest.mark.parametrize(
    ("text", "reference", "message"),
    [
        ("", "modle.py:make", "no file 'modle.py'. Did you mean 'model.py'"),
        ("", "model.py", "must have the form"),
        ("", "no_such_module:make", "No module named 'no_such_module'"),
        ("def make(): pass", "model.py:mkae", "Did you mean 'make'"),
        ("\ndef make(:", "model.py:make", r"SyntaxError.*model.py, line 2"),
        ("\n\nimport absent", "model.py:make", r"No module named 'absent'.*model.py, line 3"),
        ("import json\njson.loads('')", "model.py:make", r"JSONDecodeError.*model.py, line 2"),
        ("raise SystemExit(3)", "model.py:make", r"SystemExit: 3"),
    ],
)
def test_load_reports_invalid_reference(tmp_path, cache, monkeypatch, text, reference, message):
    monkeypatch.chdir(write_files(tmp_path, {"model.py": text}))
    with pytest.raises(InputError, match=f"^task.name: .*{message}"):
        Code.locate(reference, cache, "task.name").load(cache)
