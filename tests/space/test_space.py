import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tune_harness.errors import InputError
from tune_harness.space import ModelVariant, Space, combinations
from tune_harness.space.durations import parse_duration
from tune_harness.space.file import list_shipped_spaces
from tune_harness.space.overrides import parse_assignment


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "epoch: unknown key. Did you mean 'epochs'?"),
        ("optimizer: {weight_decy: 1}", "optimizer.weight_decy: unknown key. Did you mean 'weight_decay'?"),
        ("weight_decay: 1", "Did you mean 'optimizer.weight_decay'?"),
        ("data: {source: digits, augment: {flp: true}}", "data.augment.flp: unknown key. Did you mean 'flip'?"),
        ("lr: 1\nlr: 2", 'line 3: found duplicate key "lr"'),
        ("lr: 1\nLR: 2", "lr: a key may stand only once"),
        ("lr: {uniform: [1, 0.1]}", "lr: uniform is [1, 0.1], but the low end must come first"),
        ("lr: {loguniform: [0, 1]}", "must be above 0"),
        ("lr: {uniform: [0, .inf]}", "not a finite number"),
        ("lr: {uniform: 3}", "must be two numbers"),
        ("lr: {logunifrom: [0.1, 1]}", "Did you mean 'loguniform'?"),
        ("lr: {low: 1, high: 2}", "lr: 'low' is not a kind of domain"),
        ("lr: {uniform: [0, 1], guess: 2}", "the guess 2 must lie inside"),
        ("lr: {choice: []}", "one value or more"),
        ("lr: {grid: [1, 1]}", "lists 1 twice"),
        ("lr: {choice: [1], grid: [2]}", "a domain has one kind"),
        ("lr: [1, 2, 3]", "lr lists 3 rates, but groups has 2 (body, head)"),
        ("lr: {choice: [[1, 2], [1]]}", "lr lists 1 rates"),
        ("lr: -1", "lr is -1, but must be greater than or equal to 0"),
        ("lr: [0.1, fast]", "lr.1 is 'fast', but must be a valid number"),
        ("lr: true", "lr is True, but must be a number"),
        ("lr: 0", "nothing would be trained"),
        ("label_smoothing: {uniform: [0, 1.5]}", "label_smoothing is 1.5, but must be less than 1"),
        ("batch_size: {uniform: [32, 64]}", "must be a valid integer"),
        ("seed: {int: [1, 3]}", "seed can't be a domain"),
        ("epochs: {uniform: [1, 3], step: 0.5}", "epochs is 1.5, but must be a valid integer"),
        ("epochs: {int: [2, 9]}\nschedule: {warmup_epochs: 3}", "epochs is only 2"),
        ("batch_size: {logint: [0, 8]}", "must be above 0"),
        ("batch_size: {logint: [1.5, 8]}", "1.5 is not an integer"),
        ("batch_size: {int: [1, 8], step: 0.5}", "the step 0.5 is not an integer"),
        ("batch_size: {int: [2, 8], step: 2, guess: 5}", "the guess 5 must be 2 plus a multiple of the step 2"),
        ("lr: {loguniform: [0.1, 1], step: 0.1}", "only int and uniform take a step"),
        ("lr: {uniform: [0.1, 1], step: 0}", "step is 0, but must be above 0"),
        ("lr: {uniform: [0.1, 1], step: 1}", "at most high - low = 0.9"),
        ("lr: {uniform: [0.1, 1], step: 1e-300}", "at most 1,000,000,000,000 steps"),
        (
            "search: {constraints: {latency_ms: 5}}",
            "search.constraints.latency_ms is 5, but must be a mapping with min",
        ),
        ("search: {constraints: {latency_ms: {maximum: 5}}}", "must be a mapping with min, max or both"),
        (
            "search: {constraints: {top-5: {min: 2, max: 1}}}",
            "search.constraints.top-5 is {'min': 2, 'max': 1}, but min",
        ),
        ("search: {trial_timeout: 0}", "search.trial_timeout is 0"),
        ("search: {metric_pattern: '(.*)'}", "search.metric_pattern applies only to a space with command"),
        ("params: {lr: 1}", "params applies only to a space with objective or command"),
        ("optimizer: {<<: {name: sgd}, momentum: 0.1, momentum: 0.2}", 'found duplicate key "momentum"'),
        ("data: {source: {choice: [digits, mnist]}}", "data.source can't be a domain"),
        ("optimizer: adamm", "Did you mean 'adam'?"),
        ("optimizer: {name: adam, momentum: 0.5}", "optimizer.momentum would have no effect with optimizer.name: adam"),
        ("init: {std: 0.1}", "init.std would have no effect with init.name: default"),
        ("schedule: {milestones: [3]}", "schedule.milestones would have no effect"),
        ("schedule: {name: multistep, milestones: [30]}", "no effect in 10 epochs"),
        ("schedule: {name: multistep, gammas: [1, 1, 1]}", "3 values for 2 milestones"),
        ("schedule: {warmup_epochs: 11}", "epochs is only 10"),
        ("schedule: {warmup_epochs: 120%}", "from 0% to 100%"),
        ("checkpoints: {keep_trials: 0}", "checkpoints.keep_trials is 0"),
        ("checkpoints: {every: soon}", "checkpoints.every is 'soon', but must be a length of time"),
        ("search: {sampler: grid}\nlr: {uniform: [0, 1]}", "which has no grid"),
        ("data: {source: digits, train_on_val: true}", "search.metric must be train_loss"),
        ("{data: {source: a, train_on_val: true}, search: {metric: train_loss}, lr: {grid: [1, 2]}}", "to compare"),
        ("description:\xa0 a\nlr: 1", "no-break spaces"),
        ("data: {val: 0.1}", "data.source is missing"),
        ("search:\n\ttrials: 3", "line 3: found a tab"),
        ("model: {args: {day: 2020-01-01}}", "model.args.day is datetime"),
        ("model: {args: {limit: .inf}}", "model.args.limit is inf, but must be finite"),
        ("model: {args: {x: !!python/name:os.system ''}}", "could not determine a constructor"),
    ],
)
def test_load_names_invalid_input(load, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "lr: " + "[" * 3000 + "]" * 3000,
        "lr: &loop [*loop]",
        "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
        "#" * 10**6,
        "m0: &m0 {a: 1}\n" + "".join(f"m{n + 1}: &m{n + 1} {{<<: [*m{n}, *m{n}, *m{n}]}}\n" for n in range(40)),
        "lr: &loop {<<: *loop}",
    ],
    ids=["deep", "loop", "aliases", "long", "merge-keys", "merge-cycle"],
)
def test_load_rejects_file_past_limits(load, text):
    with pytest.raises(InputError, match="at most"):
        load(text)


def test_parse_assignment_rejects_nested_merge_keys():
    levels = (f"&m{n + 1} {{<<: [*m{n}, *m{n}]}}" for n in range(60))
    with pytest.raises(InputError, match="at most 20,000 values"):
        parse_assignment(f"lr=[&m0 {{a: 1}}, {', '.join(levels)}]")


def test_load_applies_merge_keys(load):
    space = load("optimizer: {choice: [&sgd {name: sgd, momentum: 0.5, nesterov: true}, {<<: *sgd, momentum: 0.8}]}")
    optimizer = space.get_config({"optimizer": 1}).optimizer
    assert (optimizer.momentum, optimizer.nesterov) == (0.8, True)


def test_load_accepts_bom_crlf_and_any_case(load):
    typed = load("\ufeff---\r\nData: digits\r\n\r\nLR: 1e-3\r\nOptimizer: AdamW\r\nclip_norm: None\r\nsearch:\r\n")
    assert typed.to_json_dict() == load("lr: 0.001\noptimizer: {name: adamw}").to_json_dict()


@pytest.mark.parametrize(("text", "amount"), [("'0.2'", 0.2), ("7%", 0.07), ("'500'", 500)])
def test_load_parses_split_size(load, text, amount):
    assert repr(load(f"description:\ndata: {{source: digits, val: {text}}}").base.data.val) == repr(amount)


def test_override_replaces_one_value(load):
    text = "optimizer: adam\nlr: [0.1, {uniform: [0, 1]}]\ninit: {name: normal, std: 1}"
    space = load(text, "optimizer.weight_decay=1e-2", "lr.0={loguniform: [1e-3, 1]}", "init.std=0.02").to_json_dict()
    assert (space["optimizer"]["name"], space["optimizer"]["weight_decay"]) == ("adam", 0.01)
    assert space["lr"] == [{"loguniform": [0.001, 1]}, {"uniform": [0, 1]}]
    assert space["init"] == {"name": "normal", "std": 0.02}
    for assignment, message in {"lr.2=1": "list of 2", "lr.1.x=1": "is a domain", "lr": "KEY=VALUE"}.items():
        with pytest.raises(InputError, match=message):
            load(text, assignment)


def test_load_resolves_paths_against_their_origin(load, tmp_path, monkeypatch):
    (tmp_path / "photos").mkdir()
    monkeypatch.chdir(tmp_path / "photos")
    config = load("data: [photos, mnist]\nmodel: nets/a.py:make", "model.weights=start.pt").base
    assert config.data.source == [str(tmp_path / "photos"), "mnist"]
    assert (config.model.name, config.model.weights) == (f"{tmp_path}/nets/a.py:make", f"{tmp_path}/photos/start.pt")


@pytest.mark.parametrize(
    ("text", "trials"),
    [
        ("", 1),
        ("lr: {uniform: [0, 1]}", 24),
        ("lr: {grid: [1, 2, 3]}\nclip_norm: {grid: [1, null]}", 6),
        (f"lr: {{grid: {list(range(1, 31))}}}\nclip_norm: {{uniform: [1, 2]}}", 30),
        ("lr: {choice: [1, 2]}\nsearch: {trials: 9}", 2),
        ("batch_size: {int: [1, 40]}\nsearch: {sampler: grid}", 40),
        ("lr: {uniform: [0.1, 0.5], step: 0.1}\nbatch_size: {logint: [2, 8]}\nsearch: {sampler: grid}", 35),
    ],
)
def test_trials_default_and_limit(load, text, trials):
    assert load(text).trials == trials


def test_get_combination_enumerates_nested_choices(load):
    space = load("optimizer: {choice: [adam, {name: sgd, momentum: {grid: [0, 0.5]}}]}\nbatch_size: {int: [1, 2]}")
    configs = [space.get_config(combinations.get_combination(space.tree, index)) for index in range(space.size)]
    found = {(config.optimizer.name, config.optimizer.momentum, config.batch_size) for config in configs}
    assert found == {(*optimizer, size) for optimizer in [("adam", 0.9), ("sgd", 0), ("sgd", 0.5)] for size in (1, 2)}


@pytest.mark.slow
@pytest.mark.parametrize("name", list_shipped_spaces())
@given(generator=st.randoms(use_true_random=False))
def test_sampled_config_is_a_valid_space(name, generator):
    space = Space.load(name)
    config = space.get_config(
        space.sample_params(lambda domain: domain.from_quantile(generator.random()))
    ).to_json_dict()
    assert Space.load(config).base.to_json_dict() == config


def test_parse_duration_units():
    assert [parse_duration(text) for text in ("45s", "90m", "1h30m", "1.5 H", "2d", 7)] == [
        45,
        5400,
        5400,
        5400,
        172800,
        7,
    ]


def test_epochs_domain_scales_schedule_percentages(load):
    space = load("epochs: {choice: [4, {int: [10, 30], step: 10}]}\nschedule: {warmup_epochs: 25%}")
    samples = [combinations.get_combination(space.tree, index) for index in range(space.size)]
    assert [space.get_epoch_count(params) for params in samples] == [4, 10, 20, 30]
    assert [space.get_config(params).warmup_epochs for params in samples] == [1, 2.5, 5, 7.5]
    assert (space.max_epoch_count, load("epochs: 7").max_epoch_count) == (30, 7)


def test_constraints_report_violations(load):
    search = load("search: {constraints: {parameter_count: {max: 1e6}, F1: {min: 0.5, max: 0.9}}}").base.search
    assert search.bounds == (("parameter_count", -math.inf, 10**6), ("F1", 0.5, 0.9))
    assert search.find_violated_constraints({"parameter_count": 10**6, "F1": 0.5}) == []
    assert search.find_violated_constraints({"parameter_count": 10**6 + 1}) == ["parameter_count"]
    assert search.find_violated_constraints({"F1": math.nan}) == ["F1"]


def test_list_model_variants_is_distinct(load, tmp_path):
    assert load("model: {args: {width: {int: [1, 999]}}}").list_model_variants() == [
        ModelVariant("convnet", None, None)
    ]
    space = load(
        "data: {source: digits, size: {choice: [8, [8, 16]]}}\n"
        "model: {choice: [a.py:make, {name: a.py:make, args: {Width: 2}}, {name: resnet18, weights: start.pt}]}"
    )
    models = [(f"{tmp_path}/a.py:make", None), ("resnet18", f"{tmp_path}/start.pt")]
    assert space.list_model_variants() == [ModelVariant(*model, size) for model in models for size in (8, (8, 16))]
    config = space.get_config({"model": 1, "data.size": 1})
    assert (ModelVariant.from_config(config), config.model.args) == (space.list_model_variants()[1], {"Width": 2})
    with pytest.raises(InputError, match="at most 64 combinations"):
        load("data: {source: digits, size: {int: [8, 224]}}").list_model_variants()
