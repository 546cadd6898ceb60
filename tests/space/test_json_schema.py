import json
import re

import pytest
from jsonschema import Draft202012Validator

from tests.support import ROOT, run_cli
from tune_harness.errors import InputError
from tune_harness.space import Space
from tune_harness.space.file import list_shipped_spaces, parse_yaml, read_space_file
from tune_harness.space.json_schema import build_json_schema
from tune_harness.space.kinds import get_kind

MANUAL = (ROOT / "docs/spaces.md").read_text()


@pytest.fixture(scope="module")
def schema():
    schema = json.loads(json.dumps(build_json_schema()))
    Draft202012Validator.check_schema(schema)
    return schema


def iter_keys(section, prefix=""):
    for name, key in section["properties"].items():
        inner = key["anyOf"][0]
        yield from iter_keys(inner, f"{prefix}{name}.") if "properties" in inner else [(prefix + name, key)]


@pytest.mark.slow
def test_spaces_command_prints_schema(schema):
    assert json.loads(run_cli("spaces", "--schema").stdout) == schema


def test_schema_accepts_shipped_spaces_and_manual_examples(schema):
    examples = [parse_yaml(text, "example") for text in re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)]
    assert examples
    for written in (*map(read_space_file, list_shipped_spaces().values()), *examples):
        Draft202012Validator(schema).validate(written)
        values = {"data": "digits"} | written if get_kind(written) == "data" else written
        Draft202012Validator(schema).validate(Space.load(values).to_json_dict())


@pytest.mark.parametrize(
    "text",
    [
        *("epoch: 3", "epochs: 0", "seed: {int: [1, 2]}", "lr: {logunifrom: [1, 2]}", "lr: [0.1, -1]"),
        *("lr: {uniform: [1]}", "optimizer: adamm", "label_smoothing: 1", "data: {source: a, augment: {flp: true}}"),
        *("search: {trials: many}", "lr: {choice: [1], grid: [2]}"),
        *("objective: a.py:train", "params: {lr: 1}", "lr: {loguniform: [1, 2], step: 1}"),
        *("search: {constraints: {latency_ms: 5}}", "search: {constraints: {latency_ms: {maximum: 5}}}"),
    ],
)
def test_schema_rejects_what_load_rejects(schema, text):
    written = {"data": "digits"} | parse_yaml(text, "text")
    with pytest.raises(InputError):
        Space.load(written)
    assert not Draft202012Validator(schema).is_valid(written)


def test_manual_lists_every_key_with_its_default(schema):
    rows = re.findall(r"^\| `([a-z_.]+)` \| (?:`(.+?)`|required|the file's) \|", MANUAL, re.MULTILINE)
    keys = dict(iter_keys(schema))
    assert {key: parse_yaml(default, key) for key, default in rows} == {
        name: key.get("default") for name, key in keys.items()
    }
    assert [name for name, key in keys.items() if not key["description"]] == []
