"""Imports of the user's modules under a private package name, so that two modules with one name do not collide.

The user's own `sys.modules` entries are not touched: a notebook's live objects stay separate from those of a trial.
"""

import builtins
import importlib
import os
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import decode_source, module_from_spec, resolve_name
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from tune_harness.usercode.pickling import deserialize_object
from tune_harness.usercode.seeding import fork_seeded_rng
from tune_harness.usercode.sources import Source, SourceCollector, is_imported_library
from tune_harness.usercode.state import StateSnapshot


class Namespace(MetaPathFinder, Loader):
    """A private package of the user's modules. It is an entry of `sys.meta_path`, and tracks their module state."""

    def __init__(self, package: str) -> None:
        self.package = package
        self.builtins = {**vars(builtins), "__import__": self._import, "open": staticmethod(_open_file)}
        self.discovered_sources: dict[str, Source] = {}
        """The modules that were found at run time, through `sys.path` or `importlib`."""
        self.is_reserved = False
        """Whether a task was loaded, and its model is still to be loaded from the same import."""
        self._added_import_paths: set[Path] = set()
        self._sources: dict[str, Source] = {}
        self._filenames: dict[str, Path] = {}
        self._external_names: set[str] = set()
        self._objects: dict[bytes, object] = {}
        self._states: list[StateSnapshot] = []
        self._library_states: dict[str, StateSnapshot] = {}
        self._untracked_modules: dict[str, str] = {}
        self._pending_modules: list[ModuleType] = []
        self._is_stale = False
        self._generation = 0
        self._file_version: object = None
        self._depends_on_files = False

    @classmethod
    def open(
        cls,
        sources: Mapping[str, Source],
        filenames: Mapping[str, Path],
        external_names: frozenset[str],
        roots: Iterable[Path],
    ) -> Namespace:
        """Return a namespace with `sources`. A task and a model that import the same modules share one."""
        existing = [finder for finder in sys.meta_path if isinstance(finder, cls)]
        namespace = next((candidate for candidate in existing if candidate._can_merge(sources, external_names)), None)
        if namespace is None:
            namespace = cls(f"_user_code_{len(existing)}")
            sys.meta_path.insert(0, namespace)
        namespace._sources.update(sources)
        namespace._filenames.update(filenames)
        namespace._external_names |= external_names
        if sources:  # For imports by a computed name.
            sys.path.extend(str(root) for root in roots if str(root) not in sys.path)
        return namespace

    @classmethod
    def list_added_import_paths(cls) -> list[Path]:
        """Return the directories that the user's code has added to `sys.path` in this process."""
        return [path for finder in sys.meta_path if isinstance(finder, cls) for path in finder._added_import_paths]

    def record_import_paths(self, previous_paths: list[str]) -> None:
        """Note the entries of `sys.path` that are not in `previous_paths`, and remove those of repeated imports."""
        if sys.path != previous_paths:
            self._added_import_paths.update(Path(os.path.abspath(path)) for path in set(sys.path) - set(previous_paths))
            sys.path[:] = dict.fromkeys(sys.path)

    def import_module(self, name: str) -> ModuleType:
        with fork_seeded_rng(0):
            return importlib.import_module(self.resolve_name(name))

    def resolve_name(self, name: str) -> str:
        """Return the private name of a user's module, or `name` itself for a library."""
        package = name.partition(".")[0]
        if package == self.package or (not self._has_module(package) and is_imported_library(name)):
            return name
        if not self._has_module(name):
            self._discover_module(name)
        return f"{self.package}.{name}" if self._has_module(package) else name

    def load_object(self, payload: bytes) -> object:
        """Deserialize `payload` once for each import of this namespace, and track the state of the result."""
        if payload not in self._objects:
            self._mark_if_torch_mode_active()
            with fork_seeded_rng(0):
                target = deserialize_object(payload, self.builtins, f"{self.package}.{self._generation}.")
            self._objects[payload] = target
            self._states.append(StateSnapshot([target], self._is_user_definition))
        return self._objects[payload]

    def copy_library_class_if_modified(self, target: Any) -> object:
        """Return `target`. For an installed class whose module state has changed, execute a copy of its module."""
        if not isinstance(target, type) or self._is_user_definition(target):
            return target
        name = target.__module__
        module = sys.modules[name]
        class_name = target.__name__
        if name.startswith("tune_harness.") or vars(module).get(class_name) is not target:
            return target
        if name not in self._library_states:
            self._library_states[name] = StateSnapshot([module], lambda item: getattr(item, "__module__", "") == name)
        spec = module.__spec__
        if spec is None or spec.loader is None or not self._library_states[name].is_modified():
            return target
        copy = module_from_spec(spec)
        with fork_seeded_rng(0):
            spec.loader.exec_module(copy)
        return getattr(copy, class_name)

    def select_file_version(self, version: object) -> None:
        """Discard the imported modules if they read files or discovered modules under another `version`."""
        if version is not self._file_version and self._depends_on_files:
            self._reset()
            self.discovered_sources.clear()
            self._depends_on_files = False
        self._file_version = version

    def record_file_read(self) -> None:
        """Note that a file was read. During an import, its content may become module state."""
        if self._pending_modules:
            self._depends_on_files = True

    def record_untracked_module(self, name: str, filename: str) -> None:
        """Note a user's module that another loader executes. Its state is unknown, so it counts as modified."""
        self._untracked_modules[name] = filename
        self._depends_on_files = True

    def mark_if_shared(self, objects: Sequence[object]) -> None:
        """Count the module state as modified if it holds any of `objects`, which are about to be changed."""
        if any(state.has_any(objects) for state in self._states):
            self._is_stale = True

    def reset_if_modified(self) -> None:
        """Discard the imported modules and objects if their state has changed since they were loaded."""
        if self._is_stale or self._untracked_modules or any(state.is_modified() for state in self._states):
            self._reset()

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != self.package:
            return None
        if not name:
            return ModuleSpec(fullname, self, is_package=True)
        if not self._has_module(name):
            self._discover_module(name)
        if not self._has_module(name):
            return None
        source = self._get_source(name)
        # `__file__` is always the original path, from which the code derives the paths of the files that it reads.
        spec = ModuleSpec(fullname, self, origin=str(source.path))
        spec.has_location = True
        spec.submodule_search_locations = [str(source.path.parent)] if source.is_package else None
        return spec

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__.partition(".")[2]
        if not name:
            return
        source = self._get_source(name)
        vars(module)["__builtins__"] = self.builtins
        self._mark_if_torch_mode_active()
        is_outermost = not self._pending_modules
        self._pending_modules.append(module)
        try:
            # The seed depends on neither the import order nor the directory, so every process gets the same objects.
            with fork_seeded_rng(zlib.crc32(source.path.name.encode(errors="replace"))):
                filename = self._filenames.get(name, source.path)
                exec(compile(source.text, filename, "exec", dont_inherit=True), vars(module))
        finally:
            if is_outermost:
                modules = self._pending_modules
                self._pending_modules = []
                self._states.append(StateSnapshot(modules, self._is_user_definition))

    def get_source(self, fullname: str) -> str:
        """Return a module's source text. `inspect` calls this on a node that lacks the file."""
        return decode_source(self._get_source(fullname.partition(".")[2]).text)

    def _mark_if_torch_mode_active(self) -> None:
        """Prevent the reuse of an import under a `TorchFunctionMode`, which may change the tensors that it creates."""
        if (torch := sys.modules.get("torch")) and torch.overrides.has_torch_function((None,)):
            self._is_stale = True

    def _reset(self) -> None:
        for name in list(sys.modules):
            if name.partition(".")[0] == self.package:
                del sys.modules[name]
        for name, filename in self._untracked_modules.items():
            if getattr(sys.modules.get(name), "__file__", None) == filename:
                del sys.modules[name]
        self._untracked_modules.clear()
        self._objects.clear()
        self._states.clear()
        self._is_stale = False
        self._generation += 1

    def _discover_module(self, name: str) -> None:
        known = self.discovered_sources | self._sources
        collector = SourceCollector([])
        collector.sources.update(known)
        collector.add(name)
        for added in collector.sources.keys() - known.keys():
            self.discovered_sources[added] = collector.sources[added]
            self._depends_on_files = True

    def _can_merge(self, sources: Mapping[str, Source], external_names: frozenset[str]) -> bool:
        """Return whether every import of this namespace and of `sources` resolves to the same module after a merge."""
        return (
            all(self._sources.get(name, source) == source for name, source in sources.items())
            and self._external_names.isdisjoint(sources)
            and external_names.isdisjoint(self._sources)
            and not any(f"{self.package}.{name}" in sys.modules for name in sources.keys() - self._sources.keys())
        )

    def _has_module(self, name: str) -> bool:
        return name in self._sources or name in self.discovered_sources

    def _get_source(self, name: str) -> Source:
        return self._sources.get(name) or self.discovered_sources[name]

    def _is_user_definition(self, definition: Any) -> bool:
        if isinstance(definition, FunctionType):
            return definition.__globals__.get("__builtins__") is self.builtins
        name = str(getattr(definition, "__module__", "builtins"))
        return name == "__main__" or name.startswith(f"{self.package}.") or not is_imported_library(name)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if level and not (globals.get("__package__") or self.package).startswith(self.package):
            name = resolve_name("." * level + name, globals["__package__"])
            level = 0
        # C code such as pickle's passes an empty list, and then looks up the unprefixed name in sys.modules.
        if level or fromlist == [] or (private_name := self.resolve_name(name)) == name:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(private_name, globals, locals, fromlist)
        if fromlist:
            return module
        return builtins.__import__(f"{self.package}.{name.partition('.')[0]}", fromlist=("__name__",))


def _open_file(*arguments: Any, **keywords: Any) -> Any:
    """Call the current `builtins.open`, which an `Interceptor` replaces."""
    return builtins.open(*arguments, **keywords)
