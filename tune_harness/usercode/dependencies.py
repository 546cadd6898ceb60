"""The modules and files that the user's code really uses, beyond those that its import statements name."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from tune_harness.cache import Cache
from tune_harness.errors import InputError
from tune_harness.usercode.code import Code, compute_fingerprint
from tune_harness.usercode.files import FileSnapshot, FileVersion
from tune_harness.usercode.interception import Interceptor
from tune_harness.usercode.read_filter import ReadFilter


@dataclass(frozen=True)
class Dependencies:
    """The result of `trace_dependencies`."""

    codes: tuple[Code, ...]
    """The traced codes, with the modules and files in their `entries`. Their fingerprints are unchanged."""
    fingerprint: str | None
    """None if the codes used no further module or file."""


class DependencyRecorder:
    """Records the modules and files that `codes` use and that are not in their entries.

    Args:
        codes: Codes with the same `files`.
        cache: The cache that has their entries.
        read_filter: Selects the files to record, for code that also reads a dataset.
    """

    def __init__(self, codes: Sequence[Code], cache: Cache, read_filter: ReadFilter | None = None) -> None:
        self._codes = codes
        self._namespaces = [code.get_namespace(cache) for code in codes]
        self.interceptor = Interceptor(self._namespaces[0], codes[0].files, cache, read_filter)
        self._reported_paths: set[str] = set()

    def activate(self) -> AbstractContextManager[None]:
        """Return a context in which to run the codes."""
        return self.interceptor.activate()

    def pop_digests(self) -> dict[str, str]:
        """Return the digest of each file recorded since the last call, by a name that `check_digests` resolves."""
        digests = {path: version.digest for path, version in self.interceptor.read_files.items()}
        for namespace in self._namespaces:
            digests |= {str(source.path): source.digest for source in namespace.discovered_sources.values()}
        new_paths = sorted(digests.keys() - self._reported_paths)
        self._reported_paths.update(new_paths)
        return {_get_portable_name(path, self._codes): digests[path] for path in new_paths}


def trace_dependencies(codes: Sequence[Code], cache: Cache, run: Callable[[Sequence[Code]], None]) -> Dependencies:
    """Record the modules and files that `codes` use during `run`, and copy them into the cache.

    Args:
        codes: At least one code.
        cache: The cache that receives the entries.
        run: Gets copies of `codes`. It must load them with `load_fresh`, and may then call them.
    """
    traced_codes, interceptor = _run_traced(codes, cache, run)
    if interceptor.written_paths:
        # Code that computes a file only if it is missing reads it at the next launch, and so from the second run on.
        traced_codes, interceptor = _run_traced(codes, cache, run)
    files = FileSnapshot.create(interceptor.read_files, interceptor.native_paths, cache)
    # Directories are left out, so that neither a move nor another working directory changes the fingerprint.
    identity = {(os.path.basename(path), version.digest) for path, version in files.versions.items()}
    extended_codes = []
    for code in traced_codes:
        sources = code.get_namespace(cache).discovered_sources
        identity.update((source.path.name, source.digest) for source in sources.values())
        extended_codes.append(replace(code, snapshot=code.snapshot.extend(sources, cache), files=files))
    return Dependencies(tuple(extended_codes), compute_fingerprint(sorted(identity)) if identity else None)


def check_digests(digests: Mapping[str, str], codes: Sequence[Code]) -> None:
    """Check that the files from `DependencyRecorder.pop_digests` are unchanged, where they exist on this node.

    Raises:
        InputError: A file has another content.
    """
    for name, digest in digests.items():
        path = _get_root(codes) / name
        if path.is_file() and FileVersion.read(path).digest != digest:
            raise InputError(
                f"{path} has changed since this experiment's trials read it, so their results are not those of the "
                "current code. Restore the file, or start a new experiment in another output directory."
            )


def _run_traced(
    codes: Sequence[Code], cache: Cache, run: Callable[[Sequence[Code]], None]
) -> tuple[list[Code], Interceptor]:
    files = FileSnapshot()
    traced_codes = [replace(code, files=files) for code in codes]
    interceptor = DependencyRecorder(traced_codes, cache).interceptor
    with interceptor.watch_native_readers(), interceptor.activate():
        run(traced_codes)
    return traced_codes, interceptor


def _get_root(codes: Sequence[Code]) -> Path:
    return codes[0].snapshot.roots[0]


def _get_portable_name(path: str, codes: Sequence[Code]) -> str:
    """Return `path` relative to the code's directory if both are in one project, so that a move keeps the name."""
    if any(Path(path).is_relative_to(root) for root in codes[0].snapshot.roots):
        return os.path.relpath(path, _get_root(codes))
    return path
