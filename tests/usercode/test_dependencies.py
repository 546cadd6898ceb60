"""The modules and files that a model uses are part of the identity, and trials see the launch's version."""

import builtins
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tune_harness.cache import Cache
from tune_harness.errors import HarnessError, InputError

CPU = torch.device("cpu")
MODEL = """
import importlib, importlib.util, json, os, runpy, sys, numpy, torch
from pathlib import Path
from torch import nn
HERE = Path(__file__).parent
def load_path(path):
    spec = importlib.util.spec_from_file_location("loaded", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
{module_code}
class Net(nn.Linear):
    def __init__(self, kind="a"):
        super().__init__(16, 3)
        self.value = {expression}
    def forward(self, images):
        {forward_code}
        return super().forward(images.flatten(1))
"""
INSERT_PATH = "sys.path.insert(0, str(HERE / 'library'))\n"
READERS = {
    "inserted_path": (INSERT_PATH + "from helper import VALUE", "VALUE", "library/helper.py", "VALUE = {}"),
    "import_module": ("", "importlib.import_module('blocks.' + kind).VALUE", "blocks/a.py", "VALUE = {}"),
    "dunder_import": ("", "__import__('block_' + kind).VALUE", "block_a.py", "VALUE = {}"),
    "spec_from_path": ("", "load_path(HERE / 'library/a.py').VALUE", "library/a.py", "VALUE = {}"),
    "run_path": ("", "runpy.run_path(str(HERE / 'a.py'))['VALUE']", "a.py", "VALUE = {}"),
    "read_at_import": ("VALUE = json.loads((HERE / 'a.json').read_text())", "VALUE", "a.json", "{}"),
    "relative_path": ("", "int(Path('a.txt').read_text()) if Path('a.txt').exists() else 0", "a.txt", "{}"),
    "library_reader": ("", "int(numpy.loadtxt(HERE / 'a.txt'))", "a.txt", "{}"),
}


def format_model(module_code="", expression="0", forward_code="pass"):
    return MODEL.format(module_code=module_code, expression=expression, forward_code=forward_code)


def copy_to_node(components, cache, node_cache):
    for key in components.entries:
        shutil.copytree(cache.get_path(key), node_cache.get_path(key))
    return pickle.loads(pickle.dumps(components))


@pytest.mark.parametrize("reader", READERS)
def test_dependency_is_identity_and_is_shipped(cache, write_project, open_components, tmp_path, monkeypatch, reader):
    module_code, expression, name, content = READERS[reader]
    write_project({"model.py": format_model(module_code, expression), name: content.format(1)})
    original, _ = open_components("model.py:Net")
    assert open_components("model.py:Net")[0].fingerprints == original.fingerprints

    write_project({name: content.format(2)})
    edited, _ = open_components("model.py:Net")
    assert edited.fingerprints["model"] != original.fingerprints["model"]
    assert [components.model.build(cache, {}, {}).value for components in (original, edited)] == [1, 2]

    (tmp_path / "project").rename(tmp_path / "moved")
    monkeypatch.chdir(tmp_path / "moved")
    assert open_components("model.py:Net")[0].fingerprints == edited.fingerprints

    monkeypatch.chdir(tmp_path)
    shutil.rmtree(tmp_path / "moved")
    node_cache = Cache(tmp_path / "node")
    assert copy_to_node(original, cache, node_cache).model.build(node_cache, {}, {}).value == 1


@pytest.mark.slow
def test_new_process_builds_without_project(cache, write_project, open_components, tmp_path):
    model = format_model(INSERT_PATH + "import helper", "helper.VALUE + int((HERE / 'a.txt').read_text())")
    write_project({"model.py": model, "library/helper.py": "VALUE = 1", "a.txt": "10"})
    components, _ = open_components("model.py:Net")
    shutil.rmtree(tmp_path / "project")
    script = "import pickle, sys; model, cache = pickle.load(sys.stdin.buffer); print(model.build(cache, {}, {}).value)"
    payload = pickle.dumps((components.model, cache))
    assert subprocess.check_output([sys.executable, "-c", script], input=payload, cwd=tmp_path).strip() == b"11"


def test_dependency_of_other_domain_value_is_identity(write_project, open_components):
    model = format_model(expression="importlib.import_module('blocks.' + kind).VALUE")
    write_project({"model.py": model, "blocks/a.py": "VALUE = 1", "blocks/b.py": "VALUE = 2"})
    args = {"kind": {"choice": ["a", "b"]}}
    fingerprints = set()
    for name in ("blocks/a.py", "blocks/b.py", "blocks/unused.py"):
        write_project({name: "VALUE = 3"})
        fingerprints.add(open_components("model.py:Net", args=args)[0].model.fingerprint)
    assert len(fingerprints) == 2


@pytest.mark.parametrize(
    "expression",
    [
        "(print(1, file=(log := open('log.txt', 'a')), flush=True), log.close(), Path('log.txt').read_text())",
        "Path('table').read_text() if Path('table').exists() else Path('table').write_text('1')",
        "Path(torch.__file__).read_text(), Path('/proc/uptime').read_text()",
    ],
)
def test_logs_caches_and_library_files_keep_identity(write_project, open_components, expression):
    write_project({"model.py": format_model(expression=expression)})
    original_open = builtins.open
    assert open_components("model.py:Net")[0].fingerprints == open_components("model.py:Net")[0].fingerprints
    assert builtins.open is original_open


def test_format1_fingerprint_ignores_dependencies(write_project, open_components):
    write_project({"model.py": format_model(expression="Path('a.txt').read_text()"), "a.txt": "1"})
    expected = open_components("model.py:Net", format_version=1)[0].fingerprints
    write_project({"a.txt": "2"})
    assert open_components("model.py:Net", format_version=1)[0].fingerprints == expected


@pytest.mark.parametrize(
    "expression", ["Path('weights').read_bytes()", "load_file('weights')", "os.close(os.open('weights', os.O_RDONLY))"]
)
def test_uncopied_file_is_identity_and_is_verified(cache, write_project, open_components, monkeypatch, expression):
    monkeypatch.setattr("tune_harness.usercode.files.MAX_COPIED_FILE_BYTES", 10)
    write_project({"model.py": format_model("from safetensors.torch import load_file", expression)})
    save_file({"weight": torch.zeros(2)}, "weights")
    original, _ = open_components("model.py:Net")
    assert original.model.code.files.entries == ()
    save_file({"weight": torch.ones(3)}, "weights")
    assert open_components("model.py:Net")[0].fingerprints != original.fingerprints
    with pytest.raises(HarnessError, match="weights has changed since the launch"):
        original.model.build(cache, {}, {})


@pytest.mark.parametrize("statement", ["Path('late.py').read_text()", "importlib.import_module('la' + 'te')"])
def test_file_first_used_in_training_is_reported(cache, write_project, open_components, statement):
    write_project({"model.py": format_model(forward_code=f"if self.training: {statement}"), "late.py": ""})
    components, config = open_components("model.py:Net")
    with components.intercept_files(cache):
        task = components.create_task(config, cache, CPU)
        task.loss(components.model.build(cache, {}, {}), task.get_example_batch())
    late_files = components.pop_late_files()
    assert list(late_files) == ["late.py"]
    assert components.pop_late_files() == {}
    components.check_late_files(late_files)
    Path("late.py").write_text("VALUE = 1")
    with pytest.raises(InputError, match=r"late\.py has changed"):
        components.check_late_files(late_files)
