"""The user's modules as they were at launch, stored in the cache."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tune_harness.cache import Cache
from tune_harness.errors import HarnessError
from tune_harness.usercode.namespace import Namespace
from tune_harness.usercode.sources import Source


@dataclass(frozen=True)
class ModuleSnapshot:
    roots: tuple[Path, ...]
    modules: tuple[tuple[str, Path, str], ...]
    """The name, original path and digest of each module."""
    external_names: frozenset[str]
    entries: tuple[str, ...]

    @classmethod
    def create(
        cls, roots: tuple[Path, ...], sources: Mapping[str, Source], external_names: Iterable[str], cache: Cache
    ) -> ModuleSnapshot:
        """Copy `sources` into one cache entry."""
        texts = {source.digest: source.text for source in sources.values()}
        if not texts:
            return cls(roots, (), frozenset(external_names), ())

        def write_texts(directory: Path) -> None:
            for digest, text in texts.items():
                (directory / f"{digest}.py").write_bytes(text)

        key = f"code-{hashlib.sha256(repr(sorted(texts)).encode()).hexdigest()[:32]}"
        cache.ensure_entry(key, write_texts)
        modules = tuple((name, source.path, source.digest) for name, source in sorted(sources.items()))
        return cls(roots, modules, frozenset(external_names), (key,))

    def extend(self, added_sources: Mapping[str, Source], cache: Cache) -> ModuleSnapshot:
        """Return a snapshot that also has `added_sources`."""
        if not added_sources:
            return self
        sources = {**added_sources, **self._read_sources(cache)[0]}
        return self.create(self.roots, sources, self.external_names - sources.keys(), cache)

    def get_identity(self, main_module: str = "") -> list[tuple[str, str]]:
        """Return each module's name and digest, without the names that a move of `main_module` may change."""
        prefix = main_module.partition(".")[0] + "."
        identity = []
        for name, _, digest in self.modules:
            if name == main_module:
                identity.append(("", digest))
            elif f"{name}.".startswith(prefix):
                identity.append(("." + name[len(prefix) :], digest))
            else:
                identity.append((name, digest))
        return sorted(identity)

    def open_namespace(self, cache: Cache) -> Namespace:
        """Return a namespace that imports the modules as they were, even if the original files have changed."""
        sources, filenames = self._read_sources(cache)
        return Namespace.open(sources, filenames, self.external_names, self.roots)

    def _read_sources(self, cache: Cache) -> tuple[dict[str, Source], dict[str, Path]]:
        sources = {}
        filenames = {}
        for name, path, digest in self.modules:
            cached_path = cache.get_path(self.entries[0]) / f"{digest}.py"
            copies = (Source.read(candidate) for candidate in (path, cached_path))
            intact = next((copy for copy in copies if copy.digest == digest), None)
            if intact is None:
                raise HarnessError(
                    f"{path} was changed or deleted, and its copy in {cached_path.parent} is missing or damaged."
                )
            sources[name] = Source(path, intact.text)
            filenames[name] = intact.path
        return sources, filenames
