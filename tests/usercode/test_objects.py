import os
import pickle
import subprocess
import sys
import threading

import pytest
import torch

from tune_harness.errors import InputError
from tune_harness.usercode import Code, get_signature

CELL = """
import abc, dataclasses, enum, functools, logging, re
import numpy as np
WIDTH = 11
NAMES = {"a", "b", "c", "d"}
TABLE = np.array([12.0])
log = logging.getLogger("cell")
class Kind(enum.Enum):
    ONE = 13
@dataclasses.dataclass(frozen=True)
class Settings:
    depth: int = 14
    extra: list = dataclasses.field(default_factory=lambda: [15])
@functools.cache
def helper(n):
    return 16 if n == 0 else helper(n - 1)
class Base(abc.ABC):
    scale = 17
    @property
    def size(self): return 18
    @staticmethod
    def fixed(): return 19
class Net(Base):
    def __init__(self):
        super().__init__()
        self.total = WIDTH + TABLE[0] + Kind.ONE.value + Settings().depth + Settings().extra[0] + helper(2)
def outer(closed):
    def make(bound, default=20, *, keyword=21):
        log.debug(re.compile("x"))
        net = Net()
        inner = sum(22 for name in NAMES if name in {"a", "x", "y"})
        return int(net.total + net.scale + net.size + net.fixed() + closed + bound + default + keyword + inner)
    return make
target = functools.partial(outer(23), 24)
"""
NUMBERS = range(11, 25)


def run_cell(text, filename="<cell-1>"):
    scope = {"__name__": "__main__"}
    exec(compile(text, filename, "exec"), scope)
    return scope


def call_in_worker(code, cache, directory):
    script = "import pickle, sys; code, cache = pickle.load(sys.stdin.buffer); print(code.load(cache)())"
    return int(
        subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps((code, cache)), cwd=directory)
    )


def test_fingerprint_ignores_cell_rerun_and_calls(cache):
    first = Code.locate(run_cell(CELL)["target"], cache)
    again = run_cell("\n# moved down\n" + CELL, "<cell-2>")["target"]
    assert Code.locate(again, cache).fingerprint == first.fingerprint
    again()
    assert Code.locate(again, cache).fingerprint == first.fingerprint


@pytest.mark.parametrize("number", NUMBERS)
def test_fingerprint_depends_on_every_constant(cache, number):
    old = Code.locate(run_cell(CELL)["target"], cache)
    new = Code.locate(run_cell(CELL.replace(str(number), str(number + 100)))["target"], cache)
    assert old.fingerprint != new.fingerprint
    assert (old.load(cache)(), new.load(cache)()) == (sum(NUMBERS), sum(NUMBERS) + 100)


@pytest.mark.slow
def test_fingerprint_is_equal_across_processes(cache, tmp_path):
    suffix = "from tune_harness.usercode.code import *\nprint(Code.locate(target, Cache.open()).fingerprint)"
    outputs = {
        subprocess.check_output([sys.executable, "-c", CELL + suffix], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(outputs) == 1
    assert call_in_worker(Code.locate(run_cell(CELL)["target"], cache), cache, tmp_path) == sum(NUMBERS)


def test_load_preserves_live_class_and_other_versions(cache):
    scope = run_cell("N = 1\nclass Net:\n    def n(self): return N")
    loaded = []
    for scope["N"] in (2, 3):
        loaded.append(Code.locate(scope["Net"], cache).load(cache))
    scope["N"] = 4
    assert [net().n() for net in (*loaded, scope["Net"])] == [2, 3, 4]


def test_fingerprint_depends_on_tensor_values(cache):
    def compute_fingerprint(seed):
        torch.manual_seed(seed)
        layer, scale = torch.nn.Linear(2, 2), torch.tensor(1, dtype=torch.bfloat16)
        return Code.locate(lambda: (layer, scale), cache).fingerprint

    assert compute_fingerprint(0) == compute_fingerprint(0) != compute_fingerprint(1)


LIBRARY_CELL = """
import functools, typing, pydantic, torch
T = typing.TypeVar("T")
class Pair(typing.NamedTuple):
    first: int = 31
class Settings(pydantic.BaseModel):
    size: int = pydantic.Field(32, ge=1)
class Net(torch.nn.Module, typing.Generic[T]):
    @functools.cached_property
    def cached(self): return 33
    @torch.no_grad()
    def forward(self): return Pair().first + Settings().size + self.cached + 34
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", range(31, 35))
def test_fingerprint_covers_generated_and_decorated_classes(cache, number):
    scope = run_cell(LIBRARY_CELL)
    scope["Net"]()()
    old = Code.locate(scope["Net"], cache)
    assert Code.locate(run_cell(LIBRARY_CELL, "<cell-2>")["Net"], cache).fingerprint == old.fingerprint
    new = Code.locate(run_cell(LIBRARY_CELL.replace(str(number), str(number + 100)))["Net"], cache)
    assert (old.load(cache)()(), new.load(cache)()()) == (130, 230)


def get_seven():
    return len(NUMBERS) // 2


@pytest.mark.slow
def test_load_in_worker_without_defining_module(cache, tmp_path):
    assert call_in_worker(Code.locate(get_seven, cache), cache, tmp_path) == 7


@pytest.mark.slow
def test_load_includes_referenced_and_imported_modules(cache, tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    (project / "eager_part.py").write_text("N = 1")
    (project / "late_part.py").write_text("N = 10")
    monkeypatch.syspath_prepend(project)
    cell = """
import eager_part
def make():
    def late():
        from late_part import N
        return N
    return late() + eager_part.N
"""
    scope = run_cell(cell)
    codes = [Code.locate(scope["make"], cache)]
    (project / "late_part.py").write_text("N = 20")
    codes.append(Code.locate(scope["make"], cache))
    scope["eager_part"].N = 2
    codes.append(Code.locate(scope["make"], cache))
    del sys.modules["eager_part"]
    assert [code.load(cache)() for code in codes] == [11, 21, 22]
    project.rename(tmp_path / "gone")
    assert call_in_worker(codes[0], cache, tmp_path) == 11


def test_locate_rejects_unpicklable_object(cache):
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"^model.name: '<lambda>' can't be sent.*lock"):
        Code.locate(lambda: lock, cache)


UNRESOLVED_CELL = """
import torch
class Net(torch.nn.Linear):
    shape: OnlyForTypeCheckers
    def __init__(self, num_classes: int, other: OnlyForTypeCheckers = None): super().__init__(2, num_classes)
    def twin(self) -> Net: ...
"""


def test_locate_allows_unresolved_annotations(cache):
    assert list(get_signature(run_cell(UNRESOLVED_CELL)["Net"]).parameters) == ["num_classes", "other"]
    net = run_cell(UNRESOLVED_CELL)["Net"]
    code = Code.locate(net, cache)
    assert code.load(cache)(7).out_features == 7
    assert Code.locate(net, cache).fingerprint == code.fingerprint
