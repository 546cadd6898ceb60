"""A reference to an object in the user's code that any process can load."""

import functools
import hashlib
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from tune_harness.cache import Cache
from tune_harness.errors import HarnessError, InputError, format_suggestion
from tune_harness.usercode.failures import describe_failure
from tune_harness.usercode.files import FileSnapshot
from tune_harness.usercode.interception import Interceptor
from tune_harness.usercode.namespace import Namespace
from tune_harness.usercode.pickling import deserialize_object, serialize_object
from tune_harness.usercode.process_local import ProcessLocal
from tune_harness.usercode.snapshot import ModuleSnapshot
from tune_harness.usercode.sources import SourceCollector

_DOTTED_NAME = r"[^\W\d]\w*(\.[^\W\d]\w*)*"
_REFERENCE = re.compile(rf"(?!timm:|\w+://)(.+\.py|{_DOTTED_NAME}):{_DOTTED_NAME}")


def is_code_reference(text: str) -> bool:
    """Return whether `text` has the form `package.module:name` or `file.py:name`."""
    return _REFERENCE.fullmatch(text) is not None


@dataclass(frozen=True)
class Code:
    """A function, class or other object of the user's. It pickles, and loads on any node whose cache has `entries`."""

    label: str
    fingerprint: str
    """Depends on the code and on the user's modules that its import statements name, but not on their location."""
    key: str
    """The space key that error messages name."""
    snapshot: ModuleSnapshot = field(repr=False)
    target: tuple[str, str] | bytes = field(repr=False)
    """A module name and an attribute path, or a pickle."""
    files: FileSnapshot = field(default_factory=FileSnapshot, repr=False, compare=False)
    _local: ProcessLocal = field(default_factory=ProcessLocal, init=False, repr=False, compare=False)

    @property
    def entries(self) -> tuple[str, ...]:
        return *self.snapshot.entries, *self.files.entries

    @classmethod
    def locate(cls, reference: str | object, cache: Cache, key: str = "model.name", format_version: int = 1) -> Code:
        """Copy the code into the cache, without running it.

        Args:
            reference: `file.py:name`, `package.module:name`, or a Python object.
            cache: The cache that receives the entries.
            key: The space key that error messages name.
            format_version: From 2 on, the fingerprint does not depend on which of the user's code has already run in
                this process and changed `sys.path`. `trace_dependencies` finds the modules on those paths.

        Raises:
            InputError: The reference is malformed, its file is unreadable, or the object does not pickle.
        """
        ignored_paths = Namespace.list_added_import_paths() if format_version > 1 else []
        if not isinstance(reference, str):
            return cls._from_object(reference, cache, key, ignored_paths)
        if not is_code_reference(reference):
            raise InputError(f"{key}: '{reference}' must have the form 'file.py:name' or 'package.module:name'.")
        module, _, name = reference.rpartition(":")
        try:
            if module.endswith(".py"):
                collector, module = SourceCollector.from_file(_resolve_file(module, key), ignored_paths)
            else:
                collector = SourceCollector([Path.cwd()], ignored_paths)
                collector.add(module)
        except OSError as error:
            raise InputError(f"{key}: '{reference}' can't be read: {error}") from error
        snapshot = ModuleSnapshot.create(collector.roots, collector.sources, collector.external_names, cache)
        identity = snapshot.get_identity(module) if module in collector.sources else module
        return cls(reference, compute_fingerprint(identity, name), key, snapshot, (module, name))

    @classmethod
    def _from_object(cls, target: object, cache: Cache, key: str, ignored_paths: list[Path]) -> Code:
        named = target.func if isinstance(target, functools.partial) else target
        label = getattr(named, "__name__", type(named).__name__)
        try:
            payload, digest = serialize_object(target)
        except Exception as error:
            raise InputError(
                f"{key}: '{label}' can't be sent to the workers ({type(error).__name__}: {error}). "
                "All that it uses must pickle: open files, locks and connections inside it, not outside."
            ) from error
        directories = [Path(file).absolute().parent for file in sorted(digest.files) if Path(file).is_file()]
        collector = SourceCollector([*directories, Path.cwd()], ignored_paths)
        for name in sorted(digest.imports):
            collector.add(name)
        snapshot = ModuleSnapshot.create(collector.roots, collector.sources, collector.external_names, cache)
        return cls(label, compute_fingerprint(snapshot.get_identity(), digest.get_hexdigest()), key, snapshot, payload)

    def load(self, cache: Cache) -> object:
        """Return the object that this instance loaded last, and load it on the first call.

        Raises:
            InputError: The import failed or called `sys.exit`, or the module lacks the name.
        """
        if not hasattr(self._local, "target"):
            self.get_namespace(cache).select_file_version(self.files)
            self._import_target(cache, track_state=False)
        return self._local.target

    def load_fresh(self, cache: Cache, *, reserve: bool = False) -> object:
        """Return the object with its module state as it was after the import. It is imported again if that changed.

        Args:
            cache: The cache that has `entries`.
            reserve: Whether the next call without `reserve` gets the same import whatever its state. A task reserves
                the import for its model, so that both have the same classes and globals.

        Raises:
            InputError: The import failed or called `sys.exit`, or the module lacks the name.
        """
        namespace = self.get_namespace(cache)
        namespace.select_file_version(self.files)
        if reserve or not namespace.is_reserved:
            namespace.reset_if_modified()
        namespace.is_reserved = reserve
        for path in self.files.versions.keys() - self.files.copied_paths:
            self.files.get_readable_path(path, cache)
        self._import_target(cache, track_state=True)
        return self._local.target

    def intercept_files(self, cache: Cache) -> AbstractContextManager[None]:
        """Return a context in which the code reads the launch's version of `files`."""
        return Interceptor(self.get_namespace(cache), self.files, cache).activate()

    def get_namespace(self, cache: Cache) -> Namespace:
        """Return the namespace that imports this code in this process."""
        if not hasattr(self._local, "namespace"):
            self._local.namespace = self.snapshot.open_namespace(cache)
        return self._local.namespace

    def _import_target(self, cache: Cache, track_state: bool) -> None:
        namespace = self.get_namespace(cache)
        try:
            with self.intercept_files(cache):
                if not isinstance(self.target, bytes):
                    target = self._get_attribute(namespace.import_module(self.target[0]), self.target[1])
                elif track_state:
                    target = namespace.load_object(self.target)
                else:
                    target = deserialize_object(self.target, namespace.builtins)
                if track_state and namespace.is_reserved:
                    target = namespace.copy_library_class_if_modified(target)
        except HarnessError:
            raise
        except (Exception, SystemExit) as error:
            cause = describe_failure(error).replace(f"{namespace.package}.", "")
            if hasattr(self._local, "target"):
                cause += ". The code is imported again when it has changed its module state, so that must be possible."
            raise InputError(f"{self.key}: importing '{self.label}' failed: {cause}") from error
        self._local.target = target

    def _get_attribute(self, owner: object, attribute_path: str) -> object:
        for name in attribute_path.split("."):
            if not hasattr(owner, name):
                valid_names = [item for item in dir(owner) if item[0] != "_" and callable(getattr(owner, item, None))]
                raise InputError(
                    f"{self.key}: '{self.label}' has nothing named '{name}'. {format_suggestion(name, valid_names)}"
                )
            owner = getattr(owner, name)
        return owner


def compute_fingerprint(*parts: object) -> str:
    """Hash the ASCII representation of `parts`. Experiments store the result, so it must not change."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _resolve_file(text: str, key: str) -> Path:
    file = Path(text).resolve()
    if not file.is_file():
        message = f"{key}: there is no file '{text}'."
        if sibling_names := [sibling.name for sibling in file.parent.glob("*.py")]:
            message += f" {format_suggestion(file.name, sibling_names)}"
        raise InputError(message)
    return file
