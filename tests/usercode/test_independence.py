"""Every model and task starts from the module state that the import left."""

import gc
import importlib
import pickle
import sys
import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn

from tune_harness.errors import InputError
from tune_harness.models import resolve_model
from tune_harness.models.factory import CallableFactory
from tune_harness.space.model import ModelSpec
from tune_harness.usercode import Code

CPU = torch.device("cpu")
HEADER = """
import functools, sys, torch
from torch import nn
def make_layer(): return nn.Linear(2, 2)
def wrap(layer): return nn.Sequential(layer, nn.Linear(2, 2))
"""
SHARING_FACTORIES = {
    "global": "LAYER = make_layer()\ndef make(): return wrap(LAYER)",
    "lazy_global": "LAYER = None\ndef make():\n global LAYER\n LAYER = LAYER or make_layer()\n return wrap(LAYER)",
    "class_attribute": "class Holder: layer = make_layer()\ndef make(): return wrap(Holder.layer)",
    "lazy_class_attribute": "class Holder: pass\n"
    "def make():\n Holder.layer = getattr(Holder, 'layer', None) or make_layer()\n return wrap(Holder.layer)",
    "default_argument": "def make(layer=make_layer()): return wrap(layer)",
    "lru_cache": "get_layer = functools.cache(make_layer)\ndef make(): return wrap(get_layer())",
    "partial": "make = functools.partial(wrap, make_layer())",
    "closure": "make = (lambda layer: lambda: wrap(layer))(make_layer())",
    "storage": "WEIGHT = torch.randn(2, 2)\n"
    "def make():\n layer = make_layer()\n layer.weight = nn.Parameter(WEIGHT[:])\n return wrap(layer)",
}


def build_seeded(source, cache, seed=0, **args):
    torch.manual_seed(seed)
    return source.build(cache, args, {})


def flatten_parameters(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def update_parameters(model):
    for parameter in model.parameters():
        parameter.data += 1


@pytest.fixture
def install_module(tmp_path, monkeypatch):
    directory = tmp_path / "site-packages"
    directory.mkdir()
    monkeypatch.syspath_prepend(directory)
    name = f"installed_{tmp_path.name}"

    def write_module(text):
        (directory / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        return name

    yield write_module
    sys.modules.pop(name, None)


@pytest.mark.parametrize("origin", ["file", "installed", "object"])
@pytest.mark.parametrize("holder", SHARING_FACTORIES)
def test_build_returns_independent_models(cache, write_project, install_module, holder, origin):
    text = HEADER + SHARING_FACTORIES[holder]
    if origin == "file":
        write_project({"model.py": text})
        name = "model.py:make"
    elif origin == "installed":
        name = f"{install_module(text)}:make"
    else:
        scope = {"__name__": "__main__"}
        exec(text, scope)
        name = scope["make"]
    source = resolve_model(ModelSpec(name=name), cache)
    first = build_seeded(source, cache)
    second = build_seeded(source, cache)
    expected = flatten_parameters(first)
    update_parameters(first)
    assert torch.equal(flatten_parameters(second), expected)
    assert torch.equal(flatten_parameters(build_seeded(source, cache)), expected)


@pytest.mark.parametrize(
    ("state", "expression"),
    [
        ("STATE = []", "STATE.append(0) or len(STATE)"),
        ("import itertools; STATE = itertools.count()", "next(STATE)"),
        ("import random; STATE = random.Random(1)", "STATE.random()"),
        ("import numpy; STATE = numpy.random.default_rng(1)", "STATE.random()"),
        ("import numpy; STATE = numpy.random.RandomState(1)", "STATE.rand()"),
        ("import numpy; STATE = numpy.zeros(1)", "STATE.__iadd__(1).item()"),
        ("STATE = torch.Generator()", "torch.rand(1, generator=STATE).item()"),
        ("STATE = torch.zeros(1)", "STATE.data.add_(1).item()"),
        ("class STATE: count = 0", "setattr(STATE, 'count', STATE.count + 1) or STATE.count"),
    ],
)
def test_build_resets_state_changed_by_forward(cache, write_project, state, expression):
    write_project({"model.py": f"{HEADER}{state}\nclass Net(nn.Module):\n def forward(self): return {expression}"})
    source = resolve_model(ModelSpec(name="model.py:Net"), cache)
    model = build_seeded(source, cache)
    expected = [model(), model()]
    assert expected[0] != expected[1]
    model = build_seeded(source, cache)
    assert [model(), model()] == expected


def test_build_imports_stateless_code_once(cache, write_project):
    text = """
import dataclasses, enum, logging, pathlib, re, typing, numpy
ROOT, LOGGER, PATTERN = pathlib.Path(__file__).parent, logging.getLogger("model"), re.compile("a")
MEAN, TABLE, ACTIVATIONS = torch.ones(2), numpy.ones(2), {"relu": nn.ReLU}
class Kind(enum.Enum): ONE = 1
@dataclasses.dataclass
class Settings: width: typing.Optional[int] = 2
class Net(nn.Linear):
    def __init__(self, width: int = 2):
        from late import OFFSET
        super().__init__(Settings().width, width + OFFSET + Kind(1).value)
        LOGGER.debug("%s", str(ROOT / "a"))
    @torch.no_grad()
    def forward(self): return ACTIVATIONS["relu"]()(super().forward(MEAN)) * TABLE.sum()
"""
    write_project({"model.py": HEADER + text, "late.py": "OFFSET = 1"})
    source = resolve_model(ModelSpec(name="model.py:Net"), cache)
    first = build_seeded(source, cache)
    first()
    assert type(build_seeded(source, cache)) is type(first)


def test_import_ignores_and_preserves_generator_state(cache, write_project):
    write_project({"model.py": HEADER + SHARING_FACTORIES["global"]})
    source = resolve_model(ModelSpec(name="model.py:make"), cache)
    models = [build_seeded(pickle.loads(pickle.dumps(source)), cache, seed) for seed in (1, 2)]
    assert torch.equal(models[0][0].weight, models[1][0].weight)
    torch.manual_seed(2)
    assert torch.equal(models[1][1].weight, nn.Linear(2, 2).weight)


def test_import_under_torch_mode_is_not_reused(cache, write_project):
    text = "TABLE = torch.ones(1)\nclass Net(nn.Module):\n def forward(self): return TABLE"
    write_project({"model.py": HEADER + text})
    code = Code.locate("model.py:Net", cache)
    with torch.device("meta"):
        assert code.load_fresh(cache)()().is_meta
    assert code.load_fresh(cache)()().item() == 1


@pytest.mark.slow
def test_torch_compile_does_not_modify_state(cache, write_project):
    text = "class Net(nn.Linear):\n def forward(self, inputs): return super().forward(inputs).relu()"
    write_project({"model.py": HEADER + text})
    source = resolve_model(ModelSpec(name="model.py:Net"), cache)
    model = build_seeded(source, cache, in_features=2, out_features=2)
    torch.compile(model, backend="eager")(torch.ones(2))
    assert type(build_seeded(source, cache, in_features=2, out_features=2)) is type(model)


def test_reset_frees_shared_layers(cache, write_project):
    write_project({"model.py": HEADER + SHARING_FACTORIES["global"]})
    source = resolve_model(ModelSpec(name="model.py:make"), cache)
    layer = weakref.ref(build_seeded(source, cache)[0])
    build_seeded(source, cache)
    gc.collect()
    assert layer() is None


def test_callable_factory_leaves_live_objects_unchanged(cache):
    backbone = nn.Linear(2, 2)
    expected = flatten_parameters(backbone)

    def make_model():
        return nn.Sequential(backbone)

    source = replace(resolve_model(ModelSpec(name=make_model), cache), factory=CallableFactory(make_model))
    update_parameters(build_seeded(source, cache))
    assert torch.equal(flatten_parameters(backbone), expected)


def test_build_refuses_trained_library_parameters(cache, install_module):
    name = install_module(HEADER + "LAYER = make_layer()\ndef make(shared): return LAYER if shared else make_layer()")
    source = resolve_model(ModelSpec(name=f"{name}:make"), cache)
    build_seeded(source, cache, shared=False)
    build_seeded(source, cache, shared=True)
    with pytest.raises(InputError, match="parameters of a previous model"):
        build_seeded(source, cache, shared=True)


TASK = """
from tune_harness.tasks.classify import Classify
class Counting(Classify):
    instances = []
    def __init__(self, context):
        super().__init__(context)
        self.instances.append(0)
    def is_own_model(self, model): return isinstance(model, Net)
class Net(nn.Sequential):
    def __init__(self): super().__init__(nn.Flatten(), nn.Linear(16, 3))
"""


@pytest.mark.parametrize("origin", ["file", "object"])
def test_create_task_resets_class_state_and_shares_import(cache, write_project, open_components, origin):
    write_project({"both.py": HEADER + TASK})
    scope = {"__name__": "__main__"}
    exec(HEADER + TASK, scope)
    names = ("both.py:Net", "both.py:Counting") if origin == "file" else (scope["Net"], scope["Counting"])
    components, config = open_components(*names)
    for _ in range(3):
        task = components.create_task(config, cache, CPU)
        assert task.is_own_model(components.model.build(cache, {}, {}))
        assert task.instances == [0]
    assert scope["Counting"].instances == []


def test_create_task_resets_installed_class_state(cache, install_module, open_components):
    components, config = open_components("mlp", f"{install_module(HEADER + TASK)}:Counting")
    assert [components.create_task(config, cache, CPU).instances for _ in range(2)] == [[0], [0]]


@pytest.mark.parametrize(
    "text",
    [
        "sys.exit(0)",
        "Counting.__init__ = lambda self, context: sys.exit(0)",
        "Counting.open_data = lambda request: sys.exit(0)",
        "Counting.loss = lambda *arguments: sys.exit(0)",
        "Net.__init__ = lambda self: sys.exit(0)",
    ],
)
def test_system_exit_is_input_error(cache, write_project, open_components, text):
    def build_trial():
        components, config = open_components("both.py:Net", "both.py:Counting")
        components.create_task(config, cache, CPU)
        components.model.build(cache, {}, {})

    write_project({"both.py": HEADER + TASK + text})
    with pytest.raises(InputError, match=r"SystemExit: 0 .*both.py"):
        build_trial()
