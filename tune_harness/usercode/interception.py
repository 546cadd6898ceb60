"""Recording and redirection of the files and modules that the user's code uses while it runs.

An audit hook can observe an `open`, but cannot redirect it. The functions that open files and import by name are
therefore replaced for the duration of a `with` block, and a hook only records the reads that bypass them.
"""

import builtins
import functools
import importlib
import importlib.util
import io
import os
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from platformdirs import user_cache_dir

from tune_harness.cache import Cache
from tune_harness.usercode.files import FileSnapshot, FileVersion
from tune_harness.usercode.namespace import Namespace
from tune_harness.usercode.read_filter import ReadFilter
from tune_harness.usercode.sources import is_library_file

MAX_RECORDED_FILES = 10_000

_HARNESS_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"
_DATA_PREFIX = f"{_HARNESS_PREFIX}data{os.sep}"
_CALLER_FILES = tuple(
    _HARNESS_PREFIX + name
    for name in (f"usercode{os.sep}namespace.py", f"models{os.sep}factory.py", f"trial{os.sep}components.py")
)
"""The harness's modules that call the user's code, which may be an installed library."""
_SYSTEM_DIRECTORIES = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share/zoneinfo", "/usr/share/fonts")
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_NATIVE_READERS = ("safetensors", "h5py", "cv2", "torch.jit", "onnxruntime")
_MONITORING_TOOL_ID = 4
_PATH_TYPES = (str, bytes, os.PathLike)
_WRITE_MODES = frozenset("wax+")

_active_interceptor: ContextVar[Interceptor | None] = ContextVar("active_interceptor", default=None)


class Interceptor:
    """Redirects reads of the files in `files` to their copies, and records reads of any other file.

    Args:
        namespace: Imports the user's modules that installed code requests by name.
        files: The launch's version of the files.
        cache: The cache that has the entries of `files`.
        read_filter: Selects the reads to record. By default, all are recorded, up to `MAX_RECORDED_FILES`.
    """

    def __init__(
        self, namespace: Namespace, files: FileSnapshot, cache: Cache, read_filter: ReadFilter | None = None
    ) -> None:
        self.files = files
        self.read_files: dict[str, FileVersion] = {}
        """The files outside `files` that were read and not written, by absolute path."""
        self.written_paths: set[str] = set()
        self.native_paths: set[str] = set()
        """The paths in `read_files` whose reads cannot be redirected."""
        self._namespace = namespace
        self._cache = cache
        self._read_filter = read_filter
        self._is_watching = False

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Intercept the calls of the current thread. An enclosing interceptor for the same `files` stays active."""
        enclosing = _active_interceptor.get()
        with ExitStack() as stack:
            stack.callback(self._namespace.record_import_paths, list(sys.path))
            if enclosing and enclosing.files is self.files:
                yield
                return
            if enclosing is None:
                stack.enter_context(_patch(builtins, "open", Interceptor._open_file))
                stack.enter_context(_patch(io, "open", Interceptor._open_file))
                stack.enter_context(_patch(io, "open_code", Interceptor._open_file))
                stack.enter_context(_patch(SourceFileLoader, "get_code", Interceptor._get_code))
                # `importlib.import_module` looks this function up on each call, however it was imported itself.
                stack.enter_context(_patch(sys.modules["_frozen_importlib"], "_gcd_import", Interceptor._import_module))
                if numpy_reader := sys.modules.get("numpy.lib._datasource"):  # It keeps a reference to `open`.
                    stack.enter_context(_patch(numpy_reader, "open", Interceptor._open_file))
            if self.files.versions:
                stack.enter_context(_patch(os, "stat", Interceptor._get_status))
            stack.enter_context(_set_active_interceptor(self))
            yield

    @contextmanager
    def watch_native_readers(self) -> Iterator[None]:
        """Also record the files that the user's code reads through `os.open` or through a native library."""
        _install_audit_hook()
        self._is_watching = True
        monitoring = sys.monitoring
        monitoring.use_tool_id(_MONITORING_TOOL_ID, "tune_harness")
        try:
            monitoring.register_callback(_MONITORING_TOOL_ID, monitoring.events.CALL, self._on_call)
            monitoring.set_events(_MONITORING_TOOL_ID, monitoring.events.CALL)
            yield
        finally:
            self._is_watching = False
            monitoring.set_events(_MONITORING_TOOL_ID, 0)
            monitoring.free_tool_id(_MONITORING_TOOL_ID)
        for path in self.native_paths & self.read_files.keys():
            if not os.path.isfile(path) or os.stat(path).st_mtime_ns != self.read_files[path].modified_ns:
                self._record_write(path)

    def _on_call(self, code: CodeType, offset: int, function: Any, argument: Any) -> object:
        frame = sys._getframe(1)
        if _get_frame_namespace(frame) is None:
            return sys.monitoring.DISABLE
        if _active_interceptor.get() is self and isinstance(argument, str | os.PathLike):
            module = str(getattr(function, "__module__", None))
            is_native = module.startswith(_NATIVE_READERS) or getattr(function, "__name__", "") in (
                "safe_open",
                "imread",
            )
            if is_native and (namespace := self._find_caller(frame)):
                self._record_native_read(os.fsdecode(argument), namespace)
        return None

    def _on_open(self, path: object, flags: int) -> None:
        # The import system probes source files, whose real reads go through `_get_code`.
        if not self._is_watching or not isinstance(path, str) or path.endswith((".py", ".pyc")):
            return
        if namespace := self._find_caller(sys._getframe(2)):
            if flags & (os.O_WRONLY | os.O_RDWR):
                self._record_write(os.path.abspath(path))
            else:
                self._record_native_read(path, namespace)

    def _record_native_read(self, path: str, namespace: Namespace) -> None:
        self._resolve_read(path, namespace)
        self.native_paths.add(os.path.abspath(path))

    def _open_file(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        file, *options = arguments or [keywords.pop("file", None)]
        if isinstance(file, _PATH_TYPES):
            path = os.fsdecode(file)
            is_read = _WRITE_MODES.isdisjoint(options[0] if options else keywords.get("mode", "r"))
            if (
                is_read
                and self._read_filter
                and self._read_filter.is_excluded(path)
                and not self.files.has_name_of(path)
            ):
                return original(file, *options, **keywords)
            if namespace := self._find_caller(sys._getframe(2)):
                if is_read:
                    file = self._resolve_read(path, namespace) or file
                else:
                    self._record_write(os.path.abspath(path))
        with _set_active_interceptor(None):
            return original(file, *options, **keywords)

    def _get_status(self, original: Callable[..., Any], path: Any, **keywords: Any) -> Any:
        """Make a file from the launch exist on a node that has only its copy."""
        if isinstance(path, _PATH_TYPES) and self.files.has_name_of(os.fsdecode(path)) and not keywords.get("dir_fd"):
            with _set_active_interceptor(None):
                original_path = self.files.find_original_path(os.fsdecode(path))
                if original_path and self._find_caller(sys._getframe(2)):
                    path = self.files.get_readable_path(original_path, self._cache)
        return original(path, **keywords)

    def _get_code(self, original: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
        """Handle a user's file that is loaded by path, or by a library's import statement."""
        if is_library_file(loader.path) or self._is_ignored(loader.path):
            return original(loader, name)
        frame: FrameType | None = sys._getframe(2)
        while frame and frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        namespace = self._find_caller(frame)
        if namespace is None:
            return original(loader, name)
        namespace.record_untracked_module(name, loader.path)
        path = self._resolve_read(loader.path, namespace) or loader.path
        with _set_active_interceptor(None):
            return loader.source_to_code(loader.get_data(path), loader.path)

    def _import_module(self, original: Callable[..., Any], name: str, package: Any = None, level: int = 0) -> Any:
        if (not level or package) and (namespace := self._find_caller(sys._getframe(2))):
            name = namespace.resolve_name(importlib.util.resolve_name("." * level + name, package))
            return original(name)
        return original(name, package, level)

    def _find_caller(self, frame: FrameType | None) -> Namespace | None:
        """Return the namespace of the user's code that caused the call in `frame`.

        Returns:
            None for a call by the harness itself, by a data source, by a traceback, or by a library's import.
        """
        namespace = None
        has_library_frame = False
        while frame:
            filename = frame.f_code.co_filename
            if filename.startswith(_DATA_PREFIX):
                return None
            if filename in _CALLER_FILES and frame.f_code.co_name != "_open_file":
                is_loader_call = frame.f_code.co_name in ("_discover_module", "import_module", "_import")
                if namespace or (has_library_frame and not is_loader_call):
                    return namespace or self._namespace
                return None
            if namespace is None and not filename.startswith(_HARNESS_PREFIX):
                namespace = _get_frame_namespace(frame)
                is_import = namespace is None and frame.f_code.co_name == "<module>" and is_library_file(filename)
                if is_import or frame.f_globals.get("__name__") == "linecache":
                    return None
                has_library_frame = True
            elif namespace is None and frame.f_code.co_name != "_open_file":
                has_library_frame = False
            frame = frame.f_back
        return namespace

    def _resolve_read(self, path: str, namespace: Namespace) -> str | None:
        """Return the path of the launch's version of the file, or record the file and return None."""
        absolute_path = os.path.abspath(path)
        if absolute_path in self.written_paths:
            return None
        with _set_active_interceptor(None):
            if original_path := self.files.find_original_path(path):
                namespace.record_file_read()
                return self.files.get_readable_path(original_path, self._cache)
            is_ignored = self._is_ignored(absolute_path)
            is_selected = self._read_filter is None or self._read_filter.add_file(path, is_ignored)
            if is_ignored:
                return None
            namespace.record_file_read()
            is_new = absolute_path not in self.read_files and len(self.read_files) < MAX_RECORDED_FILES
            if is_new and is_selected and os.path.isfile(absolute_path):
                self.read_files[absolute_path] = FileVersion.read(absolute_path)
        return None

    def _record_write(self, path: str) -> None:
        self.written_paths.add(path)
        self.read_files.pop(path, None)

    def _is_ignored(self, path: str) -> bool:
        """Return whether `path` belongs to the system, a library or a cache."""
        if is_library_file(path) or Path(path).is_relative_to(self._cache.root):
            return True
        prefixes = [f"{tempfile.gettempdir()}{os.sep}torchinductor_", f"{Path.home()}{os.sep}."]
        directories = [*_SYSTEM_DIRECTORIES, user_cache_dir(), sysconfig.get_path("scripts"), f"{sys.prefix}/lib"]
        directories += filter(None, map(os.environ.get, _CACHE_VARIABLES))
        prefixes += [os.path.join(directory, "") for directory in directories]
        # A project may itself be inside such a directory.
        project = os.path.join(self.files.working_directory, "")
        return any(path.startswith(prefix) and not project.startswith(prefix) for prefix in prefixes)


@functools.cache
def _install_audit_hook() -> None:
    """Add the hook once for each process, because the interpreter cannot remove it."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (interceptor := _active_interceptor.get()):
            interceptor._on_open(arguments[0], arguments[2])

    sys.addaudithook(on_event)


def _get_frame_namespace(frame: FrameType) -> Namespace | None:
    owner = getattr(frame.f_builtins.get("__import__"), "__self__", None)
    return owner if isinstance(owner, Namespace) else None


@contextmanager
def _set_active_interceptor(interceptor: Interceptor | None) -> Iterator[None]:
    token = _active_interceptor.set(interceptor)
    try:
        yield
    finally:
        _active_interceptor.reset(token)


@contextmanager
def _patch(owner: Any, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """Replace `owner.name` by a function that calls `handler(interceptor, original, ...)` while one is active."""
    original = getattr(owner, name)

    def dispatch(*arguments: Any, **keywords: Any) -> Any:
        interceptor = _active_interceptor.get()
        if interceptor is None:
            return original(*arguments, **keywords)
        return handler(interceptor, original, *arguments, **keywords)

    # Like a built-in function, a staticmethod does not bind when a library stores it in a class.
    setattr(owner, name, dispatch if isinstance(owner, type) else staticmethod(dispatch))
    try:
        yield
    finally:
        setattr(owner, name, original)
