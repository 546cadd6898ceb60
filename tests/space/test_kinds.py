import argparse
import json
import re
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tune_harness.errors import InputError
from tune_harness.space import CommandConfig, ObjectiveConfig, Space, format_command
from tune_harness.space.writing import format_space

SEARCH = "search: {metric: loss, mode: min}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("objective: a.py:f\ndata: digits", "has data and objective, but must have exactly one"),
        ("objective: a.py:f\nlr: 0.1", "lr is a key of the built-in loop"),
        ("objective: a.py:f\nworking_directory: .", "working_directory applies only to a space with command"),
        ("objective: a.py", "must be file.py:callable"),
        ("objective: {choice: [a.py:f, a.py:g]}", "objective can't be a domain"),
        ("objective: a.py:f\nparam: {}", "Did you mean 'params'?"),
        ("objective: a.py:f\nparams: {lr: {logunifrom: [1, 2]}}", "Did you mean 'loguniform'?"),
        ("objective: a.py:f\nparams: {limit: .inf}", "params.limit is inf, but must be finite"),
        ("objective: a.py:f\nparams: {a.b: {int: [1, 2]}, a: {b: {int: [1, 3]}}}", "params.a.b is stated twice"),
        ("command: python a.py --lr {lr}", "Write [python, a.py, --lr, '{lr}']"),
        ("command: []", "must be a list of a program and its arguments"),
        ("command: [a, {lr}]", 'write "{lr}"'),
        ("command: [a, --lr={lr}]", "quote a string that contains braces"),
        ("command: [a, '{lrr}']\nparams: {lr: 1}", "unknown placeholder {lrr}. Did you mean 'lr'?"),
        ("command: [a, '{lr.__class__}']\nparams: {lr: 1}", "unknown placeholder {lr.__class__}"),
        ("command: [a, '{lr']", "unmatched '{'"),
        ("command: [a, '{o.m}']\nparams: {o: {choice: [{m: 1}, {n: 1}]}}", "unknown placeholder {o.m}"),
        ("command: [a, '{o.m}']\nparams: {o: {m: 1, n: {int: [1, 2]}}}", "params.o.n is a domain, but no argument"),
        ("command: [a]\nepochs: {int: [1, 2]}", "epochs is a domain, but no argument"),
        ("command: [a]\nparams: {seed: 1}", "{seed} is reserved"),
    ],
)
def test_load_names_invalid_input(load, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(SEARCH + text)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("search.mode=", "search.mode must be set"),
        ("search={}", "search.metric and search.mode must be set"),
        ("search.metric_pattern=loss", "exactly one capturing group"),
        ("search.metric_pattern=(", "must be a regular expression"),
    ],
)
def test_load_checks_search_section(load, assignment, message):
    with pytest.raises(InputError, match=message):
        load(SEARCH + "command: [a]", assignment)


def test_objective_keeps_params_as_written(load, tmp_path):
    text = "objective: train.py:train\nparams: {LR: {uniform: [0, 1]}, Net: {grid: 7, name: a.py}, grid: 2, a.b: 1}"
    space = load(SEARCH + text, "params.Net.Depth={int: [1, 3]}", "params.a.b=null")
    config = space.get_config({"params.LR": 0.25, "params.Net.Depth": 2})
    assert isinstance(config, ObjectiveConfig)
    assert (config.objective, config.epochs) == (f"{tmp_path}/train.py:train", 1)
    assert config.params == {"LR": 0.25, "Net": {"grid": 7, "name": "a.py", "Depth": 2}, "grid": 2, "a.b": None}
    assert Space.load(config.to_json_dict()).base == config


def test_objective_object_is_stored_as_placeholder():
    @dataclass
    class Train:
        width: int = 1

        def __call__(self, trial):
            return self.width

    train = Train()
    space = Space.load({"search": {"metric": "loss", "mode": "min"}}, [("objective", train)])
    assert space.base.objective is train
    assert space.base.to_json_dict()["objective"] == "<python Train>"
    stored = Space(json.loads(json.dumps(space.to_json_dict())))
    assert stored.find_placeholders() == {"objective": "<python Train>"}
    assert stored.apply_overrides([("objective", train)]).find_placeholders() == {}


def test_command_keeps_yaml_scalars_as_typed(load, tmp_path):
    config = load(SEARCH + "command: [./run, 1e-3, 1.10, 007, True, null, 2020-01-01, x]", "command.7=0x10").base
    assert isinstance(config, CommandConfig)
    assert config.command == ["./run", "1e-3", "1.10", "007", "True", "null", "2020-01-01", "0x10"]
    assert config.working_directory == str(tmp_path)
    assert load(SEARCH + "command: [a]\nworking_directory: src").base.working_directory == str(tmp_path / "src")


def test_format_command_expands_placeholders(load):
    config = load(
        SEARCH + "seed: 5\nepochs: 3\n"
        "command: [a, '{On}', '{none}', '{sizes}', '--s={sizes}', '{empty}', '{o.name}', '{o}', '{{{sizes.1}}}',"
        " '{output_directory}/{trial_id}', '{seed}-{epochs}']\n"
        "params: {On: true, none: null, sizes: [8, 16], empty: [], o: {name: '{seed} $HOME'}}"
    ).base
    assert format_command(config, "/out dir", "0007") == [
        *("a", "true", "null", "8", "16", "--s=[8,16]", "{seed} $HOME", '{"name":"{seed} $HOME"}', "{16}"),
        *("/out dir/0007", "5-3"),
    ]


@given(value=st.floats(allow_nan=False, allow_infinity=False))
def test_format_command_round_trips_floats_through_argparse(value):
    values = {"command": ["a", "--lr={lr}"], "params": {"lr": value}, "search": {"metric": "loss", "mode": "min"}}
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    assert parser.parse_args(format_command(Space.load(values).base, "out", "0")[1:]).lr == value


@pytest.mark.parametrize("text", ["objective: train.py:train", "command: [python, train.py, 1.10, '--lr={LR}']"])
def test_format_space_round_trips_in_another_directory(load, tmp_path, text):
    values = load(SEARCH + text + "\nparams: {LR: {uniform: [0, 1], step: 0.25}, limit: null}").to_json_dict()
    path = tmp_path / "refined" / "next.yaml"
    path.parent.mkdir()
    path.write_text(format_space(values, {}, str(path.parent)))
    assert str(tmp_path) not in path.read_text()
    assert Space.load(path).to_json_dict() == values
