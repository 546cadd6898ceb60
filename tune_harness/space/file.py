"""Finding and reading a space file."""

import os
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import ConstructorError, DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from tune_harness.errors import InputError, format_suggestion

MAX_BYTES = 256_000
MAX_VALUES = 20_000
MAX_DEPTH = 24

_TOO_MANY_VALUES = f"a space may hold at most {MAX_VALUES:,} values, with its aliases and merge keys expanded"
_TOO_DEEP = f"values may be nested at most {MAX_DEPTH} deep"


def list_shipped_spaces() -> dict[str, Path]:
    """Return the path of each space in the package, by name."""
    return {path.stem: path for path in sorted(Path(str(files("search_spaces"))).glob("*.yaml"))}


def find_space(name: str | os.PathLike[str]) -> Path:
    """Return the file at `name`, or else the shipped space of that name.

    Raises:
        InputError: Neither exists.
    """
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped = list_shipped_spaces()
    if str(name) in shipped:
        return shipped[str(name)]
    raise InputError(f"space: '{name}' is neither a file nor a shipped space. {format_suggestion(path.stem, shipped)}")


def read_space_file(path: Path) -> dict[str, Any]:
    """Return the mapping in the file at `path`, not yet validated.

    Raises:
        InputError: The file is unreadable, exceeds a limit or is not a YAML mapping.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: a space file may have at most {MAX_BYTES:,} bytes.")
    values = parse_yaml(content, str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path}: a space file is a mapping of keys to values, such as 'epochs: 10'.")
    return values


def parse_yaml(content: str | bytes, location: str, key: str = "") -> Any:
    """Parse YAML 1.2, in which 1e-3 is a number and a key may occur only once.

    Args:
        content: The YAML text.
        location: The file or option that error messages name.
        key: The dotted key whose value `content` is, or "" for a complete space.

    Raises:
        InputError: `content` is malformed or exceeds a limit.
    """
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _CheckedConstructor
    is_command = key.partition(".")[0] == "command"
    if is_command:
        yaml.constructor.preprocess = _convert_to_strings
    elif not key:
        yaml.constructor.preprocess = _convert_command_to_strings
    try:
        values = yaml.load(content)
    except MarkedYAMLError as error:
        raise InputError(
            f"{location}, line {error.problem_mark.line + 1}: {_describe_error(error, content)}."
        ) from None
    except RecursionError:
        raise InputError(f"{location}: {_TOO_DEEP}.") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{location} is not YAML in UTF-8: {str(error).splitlines()[0]}.") from None
    check_size(values, location)
    return values


def check_size(values: Any, location: str) -> None:
    """Check the count and the depth of `values`, in which shared references can form a cycle or billions of values.

    Raises:
        InputError: `values` exceeds `MAX_VALUES` or `MAX_DEPTH`. The message starts with `location`.
    """
    level = [values]
    value_count = 0
    for _ in range(MAX_DEPTH + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
        value_count += sum(map(len, containers))
        if value_count > MAX_VALUES:
            raise InputError(f"{location}: {_TOO_MANY_VALUES}.")
        level = [item for container in containers for item in container]
    if level:
        raise InputError(f"{location}: {_TOO_DEEP}.")


class _CheckedConstructor(SafeConstructor):
    """Checks the node graph before construction, which copies the entries of every merge key."""

    preprocess: Callable[[Node], Node] | None = None

    def construct_document(self, node: Node) -> Any:
        _check_nodes(node)
        if self.preprocess:
            node = self.preprocess(node)
        return super().construct_document(node)


def _check_nodes(root: Node) -> None:
    """Visit each node once per reference, as an expansion would, and stop at `MAX_VALUES`."""
    pending = [root]
    value_count = 0
    while pending:
        node = pending.pop()
        if isinstance(node, ScalarNode):
            continue
        value_count += len(node.value)
        if value_count > MAX_VALUES:
            raise ConstructorError(problem=_TOO_MANY_VALUES, problem_mark=node.start_mark)
        if isinstance(node, MappingNode):
            _check_unique_keys(node)
            pending.extend(child for entry in node.value for child in entry)
        else:
            pending.extend(node.value)


def _check_unique_keys(mapping: MappingNode) -> None:
    """Reject a repeated key. ruamel.yaml skips its own check in a mapping that has a merge key."""
    names = set()
    for key, _ in mapping.value:
        if isinstance(key, ScalarNode):
            if key.value in names:
                raise DuplicateKeyError(problem=f'found duplicate key "{key.value}"', problem_mark=key.start_mark)
            names.add(key.value)


def _convert_command_to_strings(root: Node) -> Node:
    if isinstance(root, MappingNode):
        for index, (key, value) in enumerate(root.value):
            if str(key.value).lower() == "command" and isinstance(value, SequenceNode):
                root.value[index] = (key, _convert_to_strings(value))
    return root


def _convert_to_strings(node: Node) -> Node:
    """Copy a scalar or a sequence so that it keeps its spelling: a program must get 1.10 and 007, not 1.1 and 7."""
    if isinstance(node, ScalarNode):
        return ScalarNode("tag:yaml.org,2002:str", node.value, node.start_mark, node.end_mark)
    if isinstance(node, SequenceNode):
        return SequenceNode(node.tag, list(map(_convert_to_strings, node.value)), node.start_mark, node.end_mark)
    return node


def _describe_error(error: MarkedYAMLError, content: str | bytes) -> str:
    problem = str(error.problem)
    if isinstance(error, DuplicateKeyError):
        return f"{problem.split(' with value')[0]}: a key may stand only once"
    if "'\\t'" in problem:
        return "found a tab, but YAML is indented with spaces"
    if "'`'" in problem:
        return f"{problem}. Remove the Markdown code fence around the YAML"
    if problem.endswith("but got '{'"):
        return f'{problem}. Inside [...], quote a string that contains braces, as in "--lr={{lr}}"'
    if "\N{NO-BREAK SPACE}".encode() in os.fsencode(content):
        return f"{problem}. The text has no-break spaces (U+00A0), which YAML does not treat as whitespace"
    return problem
