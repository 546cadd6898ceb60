"""Static discovery of the user's modules and of the modules that they import."""

import ast
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))
# These are libraries even in an editable install, and when a user's file has the same name.
_ALWAYS_LIBRARIES = sys.stdlib_module_names | {"__main__", "numpy", "ray", "torch", "torchvision", "tune_harness"}


@dataclass(frozen=True)
class Source:
    """The path and source text of one module. `text` is empty for a namespace package."""

    path: Path
    text: bytes

    @classmethod
    def read(cls, path: Path) -> Source:
        return cls(path, path.read_bytes() if path.is_file() else b"")

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text).hexdigest()

    @property
    def imports(self) -> list[str]:
        """Every module name that an import statement may refer to. Relative names keep their leading dots."""
        try:
            tree = ast.parse(self.text)
        except SyntaxError, ValueError:  # Reported if the module is ever imported.
            return []
        names: list[str] = []
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                names += list_imported_names(node.module or "", [alias.name for alias in node.names], node.level)
        return names


def list_imported_names(module: str, members: Iterable[str], level: int) -> list[str]:
    """Return the module names that `from module import members` may refer to."""
    base = "." * level + module
    return [base, *(f"{base}.{member}" if module else base + member for member in members)]


def iter_absolute_names(names: Iterable[str], package: str | None) -> Iterator[str]:
    for name in names:
        try:
            yield importlib.util.resolve_name(name, package)
        except ImportError:  # Reported if the statement ever runs.
            continue


def is_library_file(filename: str) -> bool:
    """Return whether `filename` belongs to the standard library, an installed package or the harness."""
    path = Path(filename)
    return (
        filename.startswith("<frozen")
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or any(path.is_relative_to(directory) for directory in _LIBRARY_DIRECTORIES)
    )


def is_user_module(name: str, filename: str) -> bool:
    return name.partition(".")[0] not in _ALWAYS_LIBRARIES and not is_library_file(filename)


def is_imported_library(name: str) -> bool:
    """Return whether the module `name` is known to be a library, without searching the import path."""
    package = name.partition(".")[0]
    if package in _ALWAYS_LIBRARIES:
        return True
    filename = getattr(sys.modules.get(package), "__dict__", {}).get("__file__")
    return isinstance(filename, str) and is_library_file(filename)


class SourceCollector:
    """Collects the user's modules by name. It searches `roots` first, then Python's import path.

    Args:
        roots: The directories to search first.
        ignored_paths: Entries of `sys.path` whose modules count as not found.
    """

    def __init__(self, roots: Sequence[Path], ignored_paths: Collection[Path] = ()) -> None:
        self._ignored_paths = ignored_paths
        self.roots = tuple(dict.fromkeys(roots))
        self.sources: dict[str, Source] = {}
        self.external_names: set[str] = set()
        """The imported names that are libraries or were not found."""

    @classmethod
    def from_file(cls, file: Path, ignored_paths: Collection[Path]) -> tuple[SourceCollector, str]:
        """Collect `file`, its parent packages and their imports. Return the collector and the file's module name."""
        depth = max((len(name) - len(name.lstrip(".")) for name in Source.read(file).imports), default=0)
        depth = min(max(depth, file.name == "__init__.py"), len(file.parents) - 1)
        while depth < len(file.parents) - 1 and (file.parents[depth] / "__init__.py").is_file():
            depth += 1
        paths = [directory / "__init__.py" for directory in reversed(file.parents[:depth])]
        if file not in paths:
            paths.append(file)
        parts = [(path.parent.name if path.stem == "__init__" else path.stem).replace(".", "_") for path in paths]
        if parts[0] in _ALWAYS_LIBRARIES:
            parts[0] += "_"
        collector = cls([file.parent, file.parents[depth], Path.cwd()], ignored_paths)
        chain = {".".join(parts[: index + 1]): Source.read(path) for index, path in enumerate(paths)}
        collector.sources.update(chain)
        for name in chain:
            collector._add_imports(name)
        return collector, ".".join(parts)

    def add(self, name: str) -> None:
        """Add the module `name` if it is the user's, with its parent packages and their transitive imports."""
        parent, _, leaf = name.rpartition(".")
        if parent:
            self.add(parent)
        if name in self.sources or name in self.external_names:
            return
        if not parent:
            path = self._find_top_level(name)
        elif parent in self.sources and self.sources[parent].is_package:
            directory = self.sources[parent].path.parent
            if leaf == "*":  # `__all__` may name submodules.
                for file in sorted(directory.glob("*.py")):
                    if file.stem.isidentifier() and file.stem.encode() in self.sources[parent].text:
                        self.add(f"{parent}.{file.stem}")
            path = _find_regular_module(leaf, [directory]) or _find_namespace_package(leaf, [directory])
        else:
            return
        if path:
            self.sources[name] = Source.read(path)
            self._add_imports(name)
        else:
            self.external_names.add(name)

    def _add_imports(self, name: str) -> None:
        source = self.sources[name]
        for imported in iter_absolute_names(source.imports, name if source.is_package else name.rpartition(".")[0]):
            self.add(imported)

    def _find_top_level(self, name: str) -> Path | None:
        if name in _ALWAYS_LIBRARIES:
            return None
        if path := _find_regular_module(name, self.roots):
            return path
        try:
            spec = importlib.util.find_spec(name)
        except ValueError:  # The module is in sys.modules without a __spec__.
            return None
        if spec and spec.origin:
            path = Path(spec.origin)
            directory = path.parents[1] if path.name == "__init__.py" else path.parent
            is_user_source = path.suffix == ".py" and is_user_module(name, spec.origin)
            return path if is_user_source and directory not in self._ignored_paths else None
        portions = list(getattr(spec, "submodule_search_locations", None) or ())
        if any(map(is_library_file, portions)):
            return None
        directories = [Path(portion).parent for portion in portions if Path(portion).parent not in self._ignored_paths]
        return _find_namespace_package(name, [*self.roots, *directories])


def _find_regular_module(name: str, directories: Iterable[Path]) -> Path | None:
    for directory in directories:
        for path in (directory / name / "__init__.py", directory / f"{name}.py"):
            if path.is_file():
                return path
    return None


def _find_namespace_package(name: str, directories: Iterable[Path]) -> Path | None:
    # A directory without code, such as the logs of an optional library that is not installed, is no package.
    for directory in directories:
        if any((directory / name).rglob("*.py")):
            return directory / name / "__init__.py"
    return None
