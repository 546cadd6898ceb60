"""The space file as a JSON Schema, with which editors complete and check it."""

import ast
import inspect
from itertools import pairwise
from typing import Any

from tune_harness.space.checks import is_tunable
from tune_harness.space.domains import CHOICES, KINDS, RANGES
from tune_harness.space.kinds import CONFIG_CLASSES
from tune_harness.space.schema import SHORT_FORMS
from tune_harness.space.section import Section

Schema = dict[str, Any]

_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_DOMAIN = {"$ref": "#/$defs/Domain"}


def build_json_schema() -> Schema:
    """Return one schema with the keys of every kind of space. No key is required, since an override may give it."""
    properties: Schema = {}
    keys_by_kind = {}
    for kind, config_class in CONFIG_CLASSES.items():
        own = _build_section_schema(config_class, "")["properties"]
        # `epochs` keeps the built-in loop's default, and `search` gains the keys of a command.
        properties = properties | own | {key: rule for key, rule in properties.items() if key != "search"}
        keys_by_kind[kind] = {"propertyNames": {"enum": list(own)}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A tune_harness space",
        "type": "object",
        "properties": properties,
        "additionalProperties": False,
        "dependentSchemas": keys_by_kind,
        "$defs": {"Domain": _build_domain_schema()},
    }


def _build_domain_schema() -> Schema:
    number = {"type": ["number", "string"]}
    return {
        "type": "object",
        "description": "Each trial samples its own value.",
        "properties": {
            **{kind: {"type": "array", "items": number, "minItems": 2, "maxItems": 2} for kind in RANGES},
            **{kind: {"type": "array", "minItems": 1} for kind in CHOICES},
            "step": {"description": "The distance between consecutive values.", "exclusiveMinimum": 0, **number},
            "guess": {"description": "The value to try first."},
        },
        "oneOf": [{"required": [kind]} for kind in KINDS],
        "dependentSchemas": {"step": {"anyOf": [{"required": ["int"]}, {"required": ["uniform"]}]}},
        "additionalProperties": False,
    }


def _build_section_schema(section: type[Section], prefix: str) -> Schema:
    generated = section.model_json_schema()
    descriptions = _read_field_docstrings(section)
    properties = {}
    for name, field in section.model_fields.items():
        path = prefix + name
        rule = {"description": descriptions.get(name, "")}
        if inspect.isclass(field.annotation) and issubclass(field.annotation, Section):
            forms = [_build_section_schema(field.annotation, f"{path}.")]
            if path in SHORT_FORMS:
                forms.append(forms[0]["properties"][SHORT_FORMS[path]])
            forms.append({"type": "null"})
        else:
            own = generated["properties"][name]
            forms = [_convert_value_schema(own, path, generated.get("$defs", {}))]
            if "default" in own:
                rule["default"] = own["default"]
        if is_tunable(path):
            forms.append(_DOMAIN)
        properties[name] = {**rule, "anyOf": forms}
    return {"type": "object", "properties": properties, "additionalProperties": generated["additionalProperties"]}


def _convert_value_schema(schema: Schema, path: str, definitions: Schema) -> Schema:
    """Convert pydantic's schema of one value, so that references are inlined and list items may be domains."""

    def convert_item(item: Schema) -> Schema:
        converted = _convert_value_schema(item, path, definitions)
        if path == "command":
            return {"type": ["string", "number", "boolean"]}
        return {"anyOf": [converted, _DOMAIN]} if is_tunable(path) else converted

    if "$ref" in schema:
        return definitions[schema["$ref"].rpartition("/")[2]]
    value = {_BOUNDS.get(word, word): rule for word, rule in schema.items() if word not in ("title", "default")}
    if "anyOf" in value:
        value["anyOf"] = [_convert_value_schema(form, path, definitions) for form in value["anyOf"]]
    if "items" in value:
        value["items"] = convert_item(value["items"])
    if "prefixItems" in value:
        value["prefixItems"] = [convert_item(item) for item in value["prefixItems"]]
    if isinstance(value.get("additionalProperties"), dict):
        value["additionalProperties"] = _convert_value_schema(value["additionalProperties"], path, definitions)
    return value or {"type": ["string", "number", "array", "null"]}


def _read_field_docstrings(section: type[Section]) -> dict[str, str]:
    """Parse the docstring of each field. Pydantic can do that too, but then every command would do it at import."""
    docstrings = {}
    for base in reversed(section.__mro__):
        if issubclass(base, Section):
            (definition,) = ast.parse(inspect.getsource(base)).body
            for field, docstring in pairwise(ast.iter_child_nodes(definition)):
                if isinstance(field, ast.AnnAssign) and isinstance(docstring, ast.Expr):
                    docstrings[ast.unparse(field.target)] = ast.literal_eval(docstring.value)
    return docstrings
