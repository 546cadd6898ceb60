"""Converting pydantic's errors to one message that names the key, the value and the rule."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from tune_harness.errors import InputError, format_option, format_suggestion
from tune_harness.space.domains import KINDS


def validate_section[Model: BaseModel](schema: type[Model], values: Mapping[str, Any], prefix: str = "") -> Model:
    """Validate `values` against `schema`.

    Args:
        schema: The pydantic model.
        values: The mapping to validate.
        prefix: The text before each key in an error message, such as "task.".

    Raises:
        InputError: A key or a value is invalid.
    """
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise InputError(_describe_error(schema, max(error.errors(), key=_rank_error), prefix)) from None


def _rank_error(error: Any) -> tuple[bool, int, bool]:
    """Rank by specificity: a misspelled key also causes a missing key, and a union reports each of its branches."""
    return error["type"] == "extra_forbidden", len(error["loc"]), not error["type"].endswith("_type")


def _describe_error(schema: type[BaseModel], error: Any, prefix: str) -> str:
    names = [name for name in error["loc"] if error["type"] == "extra_forbidden" or not _is_union_branch(name)]
    key = prefix + ".".join(map(str, names))
    value = error["input"]
    rule = re.sub(r"^(Value error, |Input )", "", error["msg"]).replace("should ", "must ")
    if error["type"] == "extra_forbidden":
        return f"{key}: unknown key. {_suggest_key(schema, names)}"
    if error["type"] == "missing":
        if key.startswith("data"):
            return f"{key} is missing. Give data.source, or pass {format_option('data')}."
        return f"{key} is missing."
    if not names:
        return f"{rule}."
    if error["type"] == "literal_error" and (keywords := re.findall(r"'(\w+)'", rule)):
        suggestion = format_suggestion(value, keywords)
        if suggestion.endswith("?"):
            return f"{key} is {value!r}, but {rule}. {suggestion}"
    if isinstance(value, dict) and value and error["type"].endswith("_type"):
        return f"{key}: '{next(iter(value))}' is not a kind of domain. {format_suggestion(next(iter(value)), KINDS)}"
    rule = rule.replace("a valid dictionary or instance of", "a mapping of the keys of")
    if not rule.endswith((".", "?")):
        rule += "."
    return f"{key} is {value!r}, but {rule}"


def _is_union_branch(name: object) -> bool:
    if not isinstance(name, str):
        return False
    return "[" in name or name in ("int", "float", "str", "bool") or name.startswith(("constrained-", "function-"))


def _suggest_key(schema: type[BaseModel], names: list[Any]) -> str:
    *parents, name = names
    paths = list(_iter_key_paths(schema))
    if same_name := [path for path in paths if path[-1] == name]:
        return f"Did you mean '{'.'.join(same_name[0])}'?"
    return format_suggestion(name, [path[-1] for path in paths if path[:-1] == parents])


def _iter_key_paths(schema: type[BaseModel]) -> Iterator[list[str]]:
    for name, field in schema.model_fields.items():
        yield [name]
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from ([name, *rest] for rest in _iter_key_paths(field.annotation))
