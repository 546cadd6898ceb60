"""A digest of what a Python object computes, the same in every process.

A pickle is unsuitable: its bytes depend on file names, line numbers, addresses and the iteration order of sets.
"""

import dis
import hashlib
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle

from tune_harness.usercode.released_names import get_released_module
from tune_harness.usercode.sources import iter_absolute_names, list_imported_names

_SCALAR_TYPES = (type(None), type(...), bool, int, float, complex, str)
# Source locations, and attributes that Python and pydantic derive from the other attributes.
_IGNORED_ATTRIBUTE = re.compile(
    r"__(annotat\w+|builtins|cached|dict|doc|file|firstlineno|loader|module|path|signature|slotnames|spec|weakref"
    r"|warningregistry|pydantic_(core_schema|parent_namespace|serializer|setattr_handlers|validator))__"
    r"|_abc_impl"
)


class Digest:
    """Hashes the object graph that `pickler` would serialize."""

    def __init__(self, pickler: cloudpickle.Pickler) -> None:
        self.imports: set[str] = set()
        """The modules that the functions import when they are called."""
        self.files: set[str] = set()
        """The files that define those functions."""
        self._pickler = pickler
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, object]] = {}

    def get_hexdigest(self) -> str:
        return self._hash.hexdigest()

    def add(self, value: object) -> Digest:
        pending = [value]
        while pending:
            value = pending.pop()
            self._write(type(value).__name__.encode())
            if type(value) in _SCALAR_TYPES:
                self._write(ascii(value).encode())
            elif type(value) in (bytes, bytearray, memoryview):
                self._write(value)
            elif id(value) in self._seen:
                self._write(b"seen %d" % self._seen[id(value)][0])
            else:
                # The compiler may merge equal constants. Holding a reference to `value` keeps its id unique.
                if type(value) not in (tuple, frozenset, CodeType):
                    self._seen[id(value)] = len(self._seen), value
                parts = self._get_parts(value)
                self._write(b"%d parts" % len(parts))
                pending.extend(reversed(parts))
        return self

    def _write(self, data: Any) -> None:
        self._hash.update(b"%d:" % len(data))
        self._hash.update(data)

    def _get_parts(self, value: Any) -> list[Any]:
        if type(value) in (tuple, list):
            return list(value)
        if type(value) is dict:
            return list(value.items())
        if type(value) in (set, frozenset):
            return sorted(map(self._hash_member, value))
        if isinstance(value, TypeVar):  # Its pickle holds a random id.
            return [value.__name__]
        if isinstance(value, CodeType):
            arguments = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags
            names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
            return [value.co_code, value.co_exceptiontable, value.co_consts, arguments, names]
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            dense = value.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
            return [str(value.dtype), tuple(value.shape), value.requires_grad, dense.view(torch.uint8).numpy().data]
        return self._get_reduced_parts(value)

    def _get_reduced_parts(self, value: Any) -> list[Any]:
        reduction = self._pickler.reducer_override(value)
        if isinstance(value, type | FunctionType):
            if reduction is NotImplemented or len(reduction) == 2:
                return [get_released_module(value.__module__, value.__qualname__), value.__qualname__]
            if isinstance(value, type):
                return [value.__qualname__, type(value), value.__bases__, _get_attributes(value)]
            return self._get_function_parts(value, reduction[2][1]["__globals__"])
        if reduction is NotImplemented:
            reduce = self._pickler.dispatch_table.get(type(value))
            reduction = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduction, str):
            return [getattr(value, "__module__", None), reduction]
        if isinstance(value, ModuleType):
            return [value.__name__, _get_attributes(value) if len(reduction[1]) > 1 else None]
        return [list(part) if isinstance(part, Iterator) else part for part in reduction]

    def _get_function_parts(self, function: FunctionType, used_globals: dict[str, Any]) -> list[Any]:
        if imports := set(
            iter_absolute_names(_iter_imports(function.__code__), function.__globals__.get("__package__"))
        ):
            self.imports |= imports
            self.files.add(function.__code__.co_filename)
        defaults = function.__defaults__, function.__kwdefaults__
        return [function.__code__, defaults, function.__closure__, sorted(used_globals.items()), vars(function)]

    def _hash_member(self, member: object) -> str:
        digest = Digest(self._pickler)
        digest.imports, digest.files = self.imports, self.files
        if type(member) not in _SCALAR_TYPES:
            digest._seen = dict(self._seen)
        return digest.add(member).get_hexdigest()


def _get_attributes(owner: object) -> list[tuple[str, Any]]:
    return sorted(item for item in vars(owner).items() if not _IGNORED_ATTRIBUTE.fullmatch(item[0]))


def _iter_imports(code: CodeType) -> Iterator[str]:
    instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    for level, members, instruction in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if instruction.opname == "IMPORT_NAME":
            yield from list_imported_names(instruction.argval, members.argval or (), level.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_imports(constant)
