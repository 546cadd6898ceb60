"""Resolution of the `task` section of a space to the task's class and its validated settings."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import BaseModel, create_model

from tune_harness.cache import Cache
from tune_harness.errors import InputError, format_suggestion
from tune_harness.formats import FORMAT_VERSION
from tune_harness.space.schema import TaskSpec
from tune_harness.space.section import Section
from tune_harness.space.validation import validate_section
from tune_harness.tasks.base import Task
from tune_harness.usercode import Code, get_signature, is_code_reference

BUILT_IN = {"classify": "Classify", "few_shot": "FewShot", "generate": "Generate"}


@dataclass(frozen=True)
class TaskSource:
    """Loads the task's class. It pickles, and works on any node whose cache has its `entries`."""

    origin: str | Code

    @classmethod
    def resolve(cls, name: object, cache: Cache, format_version: int = FORMAT_VERSION) -> TaskSource:
        """Find the task `name`, and put its code into `cache`.

        Raises:
            InputError: `name` is neither built in nor a valid reference to code.
        """
        if not isinstance(name, str) or is_code_reference(name):
            return cls(Code.locate(name, cache, "task.name", format_version))
        if name not in BUILT_IN:
            raise InputError(
                f"task.name: '{name}' is neither built in nor 'file.py:Class'. {format_suggestion(name, BUILT_IN)}"
            )
        return cls(name)

    @property
    def fingerprint(self) -> str:
        return self.origin if isinstance(self.origin, str) else self.origin.fingerprint

    @property
    def entries(self) -> tuple[str, ...]:
        return () if isinstance(self.origin, str) else self.origin.entries

    def load(self, cache: Cache) -> type[Task]:
        """Return the task's class, for its class attributes and class methods.

        Raises:
            InputError: The import failed, or the class does not implement the protocol.
        """
        if isinstance(self.origin, str):
            return getattr(import_module(f"tune_harness.tasks.{self.origin}"), BUILT_IN[self.origin])
        return _validate_task_class(self.origin.load(cache), self.origin.label)

    def load_fresh(self, cache: Cache) -> type[Task]:
        """Return the task's class with unmodified class attributes and globals, for a new instance."""
        if isinstance(self.origin, Code):
            self.origin.load_fresh(cache, reserve=True)
        return self.load(cache)

    def intercept_files(self, cache: Cache) -> AbstractContextManager[None]:
        """Return a context in which the task reads the launch's version of its files."""
        return nullcontext() if isinstance(self.origin, str) else self.origin.intercept_files(cache)


def get_task_settings(task: type[Task], spec: TaskSpec) -> dict[str, Any]:
    """Return the task's keyword arguments, validated against its signature and completed with its defaults."""
    return dict(validate_section(_create_schema(task), spec.settings, "task."))


def _validate_task_class(target: object, label: str) -> type[Task]:
    if not isinstance(target, type):
        raise InputError(f"task.name: '{label}' must be a class.")
    task: Any = target if issubclass(target, Task) else type(target.__name__, (target, Task), {})
    if missing := sorted(task.__abstractmethods__):
        raise InputError(f"task.name: the class {target.__name__} lacks the method {', '.join(missing)}.")
    metrics = getattr(task, "metrics", None)
    if not metrics or not isinstance(metrics, dict) or not set(metrics.values()) <= {"max", "min"}:
        raise InputError(f"task.name: the class {target.__name__} needs an attribute like metrics = {{'loss': 'min'}}.")
    try:
        get_signature(task).bind_partial(None)
    except TypeError:
        raise InputError(
            f"task.name: {target.__name__}.__init__ must take the context as its first argument."
        ) from None
    return task


# One entry only: a class keeps the globals of its import alive, and those may hold a model.
@lru_cache(maxsize=1)
def _create_schema(task: type[Task]) -> type[BaseModel]:
    _context, *parameters = get_signature(task).parameters.values()
    keys = [item for item in parameters if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)]
    # Only the keys' annotations are evaluated: the context's may use a name imported under TYPE_CHECKING.
    annotations = {item.name: item.annotation for item in keys if item.annotation is not item.empty}
    names = getattr(inspect.unwrap(task.__init__), "__globals__", {})
    try:
        hints = get_type_hints(SimpleNamespace(__annotations__=annotations), names, include_extras=True)
    except NameError as error:
        raise InputError(f"task.name: in the annotations of {task.__name__}.__init__, {error}.") from None
    fields: dict[str, Any] = {
        item.name: (hints.get(item.name, Any), ... if item.default is item.empty else item.default) for item in keys
    }
    return create_model(task.__name__, __base__=Section, **fields)
