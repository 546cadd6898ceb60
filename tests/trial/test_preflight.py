import pytest

from tests.trial.conftest import MODELS_FILE, load_space
from tune_harness.cache import Cache
from tune_harness.errors import InputError
from tune_harness.trial.components import TrialComponents
from tune_harness.trial.preflight import run_preflight

TASKS_FILE = MODELS_FILE.with_name("edge_case_tasks.py")
FRACTION = {"uniform": [0.1, 0.5]}


def get_notices(space, **options):
    return run_preflight(space, TrialComponents.open(space.base, Cache.open()), Cache.open(), **options).notices


def get_unused_keys(space):
    return {notice.split()[0] for notice in get_notices(space) if "unused" in notice}


@pytest.mark.parametrize("activation", ["softmax", "manual_softmax", "sigmoid"])
def test_preflight_refuses_probabilities_except_in_format_1(activation):
    space = load_space("Activated", {"activation": activation})
    with pytest.raises(InputError, match=f"Remove the final {activation.removeprefix('manual_')}"):
        get_notices(space)
    assert get_notices(space, format_version=1) == ()


@pytest.mark.parametrize("activation", ["log_softmax", "small_positive"])
def test_preflight_accepts_logits(activation):
    assert get_notices(load_space("Activated", {"activation": activation})) == ()


def test_preflight_names_ignored_lightning_methods():
    (notice,) = get_notices(load_space("Lightning"))
    assert "training_step() and configure_optimizers() of Lightning will be ignored" in notice


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"scale": FRACTION, "swallowed": FRACTION}, {"swallowed"}),
        ({"stored": {"int": [1, 9]}}, {"stored"}),
        ({"idle_rate": FRACTION}, {"idle_rate"}),
        ({"late_step": {"int": [50, 90]}}, set()),
        ({"gated": FRACTION}, {"gated"}),
        ({"gated": FRACTION, "gate": {"choice": [False, True]}}, set()),
    ],
)
def test_preflight_names_unused_model_arguments(args, expected):
    assert get_unused_keys(load_space("ManyArguments", args)) == {f"model.args.{name}" for name in expected}


@pytest.mark.parametrize(("depth", "expected"), [(0, {"model.args.width"}), ({"choice": [0, 1]}, set())])
def test_preflight_names_unused_argument_of_built_in_model(depth, expected):
    model = {"name": "mlp", "args": {"depth": depth, "width": {"choice": [8, 16]}}}
    assert get_unused_keys(load_space(model=model)) == expected


@pytest.mark.parametrize(
    ("task_name", "settings", "values", "expected"),
    [
        ("Unsmoothed", {}, {"label_smoothing": FRACTION, "batch_size": {"choice": [4, 8]}}, {"label_smoothing"}),
        ("Unsmoothed", {"swallowed": FRACTION}, {}, {"task.swallowed"}),
        ("Unsmoothed", {"scale": FRACTION, "evaluation_offset": FRACTION}, {}, set()),
        ("SmoothedLate", {}, {"label_smoothing": FRACTION}, set()),
    ],
)
def test_preflight_names_keys_that_task_ignores(task_name, settings, values, expected):
    assert get_unused_keys(load_space(task={"name": f"{TASKS_FILE}:{task_name}", **settings}, **values)) == expected


@pytest.mark.parametrize(("model_name", "expected"), [("create_linear", {"lr.0"}), ("Plain", set())])
def test_preflight_names_rate_of_empty_group(model_name, expected):
    assert (
        get_unused_keys(load_space(model_name, lr=[FRACTION, FRACTION], init={"choice": ["xavier", "kaiming"]}))
        == expected
    )
