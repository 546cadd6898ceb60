"""Formatting a space as YAML, without its default values."""

import io
import os
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from tune_harness.messages import escape_control_characters
from tune_harness.space.domains import get_children, is_domain
from tune_harness.space.kinds import get_config_class
from tune_harness.space.overrides import is_location
from tune_harness.space.schema import expand_short_form, is_placeholder
from tune_harness.space.section import Section

_ALWAYS_WRITTEN_KEYS = ("model", "epochs", "lr")
_COMMENT_WIDTH = 110


def format_space(values: Mapping[str, Any], comments: Mapping[str, Sequence[str]], directory: str) -> str:
    """Return the text of a space file.

    Args:
        values: The space, as plain data.
        comments: By top-level key, the comments to write above it. Those of the key "" begin the file.
        directory: The absolute path of the file's directory. Paths in `values` are written relative to it.
    """
    text = io.StringIO()
    yaml = YAML(pure=True)
    yaml.width = 4096
    yaml.indent(sequence=4, offset=2)
    text.writelines(map(_format_comment, comments.get("", ())))
    changed = _remove_defaults(values, get_config_class(values).make_default())
    for key in values:
        if key not in changed and key not in _ALWAYS_WRITTEN_KEYS and not comments.get(key):
            continue
        value = changed.get(key, values[key])
        if key == "model" and key not in changed:
            value = expand_short_form(key, value)["name"]
        text.writelines(map(_format_comment, comments.get(key, ())))
        for item in _find_placeholders(value):
            text.write(_format_comment(f"{item} came from Python. Pass it again as {key}=, or name it here."))
        yaml.dump({key: _apply_style(value, key, directory)}, text)
    return text.getvalue()


def _find_placeholders(section: Any) -> list[Any]:
    """Return the section's values that are, or contain, placeholders of Python objects."""
    if not isinstance(section, dict):
        return []
    return [item for item in section.values() if _has_placeholder(item)]


def _has_placeholder(value: Any) -> bool:
    return is_placeholder(value) or any(map(_has_placeholder, get_children(value)))


def _remove_defaults(values: Mapping[str, Any], defaults: Section) -> dict[str, Any]:
    changed: dict[str, Any] = {}
    default_values = defaults.model_dump(mode="json")
    for key, value in values.items():
        section = getattr(defaults, key, None)
        if isinstance(section, Section) and not is_domain(value):
            if changed_section := _remove_defaults(expand_short_form(key, value), section):
                changed[key] = changed_section
        elif key not in default_values or value != default_values[key]:
            changed[key] = value
    return changed


def _apply_style(value: Any, key: str, directory: str) -> Any:
    """Return `value` with flow style for domains and flat lists, and with paths relative to `directory`."""
    styled: CommentedMap | CommentedSeq
    if isinstance(value, dict):
        uses_flow_style = is_domain(value)
        styled = CommentedMap()
        for name, item in value.items():
            styled[name] = _apply_style(item, key if uses_flow_style else f"{key}.{name}", directory)
    elif isinstance(value, list):
        styled = CommentedSeq(_apply_style(item, key, directory) for item in value)
        uses_flow_style = not any(isinstance(item, dict) for item in value)
    elif is_location(key) and isinstance(value, str) and os.path.isabs(value):
        relative = os.path.relpath(value, directory)
        # A path without a directory would be read as the name of a data set or a model.
        return relative if relative.startswith(os.pardir + os.sep) else os.path.join(os.curdir, relative)
    else:
        return value
    if uses_flow_style:
        styled.fa.set_flow_style()
    return styled


def _format_comment(text: str) -> str:
    lines = textwrap.wrap(" ".join(escape_control_characters(text).split()), _COMMENT_WIDTH)
    return "".join(f"# {line}\n" for line in lines)
