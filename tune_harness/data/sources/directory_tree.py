"""Find the image files and the label files below a directory."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tune_harness.data import image_io
from tune_harness.data.names import format_truncated_list
from tune_harness.messages import get_logger

logger = get_logger(__name__)

RelativePath = tuple[str, ...]
"""The components of a directory's path below the root."""

UNSUPPORTED_IMAGE_SUFFIXES = (".heic", ".heif", ".dcm", ".svg", ".cr2", ".nef", ".dng", ".jxl", ".jp2")

_IGNORED_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


@dataclass(frozen=True)
class DirectoryTree:
    root: Path
    images: dict[RelativePath, list[str]] = field(default_factory=dict)
    """The sorted image paths of each directory that has any."""
    other_files: dict[RelativePath, list[str]] = field(default_factory=dict)

    def find_files(self, suffixes: tuple[str, ...]) -> list[str]:
        """Return the files other than images that end in one of `suffixes`."""
        return [path for paths in self.other_files.values() for path in paths if path.lower().endswith(suffixes)]


def is_ignored_file(name: str) -> bool:
    """Return whether a file or directory is hidden, or belongs to the operating system or a tool."""
    return name.startswith(".") or name.lower() in _IGNORED_NAMES


def iter_wrapper_directories(directory: Path) -> Iterator[Path]:
    """Yield `directory`, then each only subdirectory in turn, as unpacking an archive creates them."""
    yield directory
    with os.scandir(directory) as entries:
        children = [e for e in entries if e.is_dir(follow_symlinks=False) and not is_ignored_file(e.name)]
    if len(children) == 1:
        yield from iter_wrapper_directories(Path(children[0].path))


def scan_directory(root: Path, cache_root: Path, *, skip_outputs: bool = True) -> DirectoryTree:
    """List the files below `root`. Links are followed unless they form a cycle.

    Args:
        root: The directory of the source.
        cache_root: The cache's directory, which is not data if it is below `root`.
        skip_outputs: Whether to skip the cache, experiments, a report's histograms and virtual environments.
    """
    tree = DirectoryTree(root)
    real_cache_root = os.path.realpath(cache_root)
    unreadable_paths: list[str] = []

    def visit(directory: str, relative_path: RelativePath, ancestors: frozenset[str]) -> None:
        real_path = os.path.realpath(directory)
        if real_path in ancestors:
            return
        if skip_outputs and relative_path and (real_path == real_cache_root or _is_output_directory(directory)):
            return
        with os.scandir(directory) as iterator:
            entries = sorted((entry for entry in iterator if not is_ignored_file(entry.name)), key=lambda e: e.name)
        subdirectories = []
        for entry in entries:
            name = entry.name.lower()
            if name.endswith(image_io.SUFFIXES) and entry.is_file():
                tree.images.setdefault(relative_path, []).append(entry.path)
            elif entry.is_dir():
                subdirectories.append(entry)
            elif name.endswith(image_io.SUFFIXES + UNSUPPORTED_IMAGE_SUFFIXES):
                unreadable_paths.append(entry.path)
            elif entry.is_file():
                tree.other_files.setdefault(relative_path, []).append(entry.path)
        for entry in subdirectories:
            visit(entry.path, (*relative_path, entry.name), ancestors | {real_path})

    visit(str(root), (), frozenset())
    if unreadable_paths:
        logger.warning(
            f"Skipping broken links and images in unsupported formats: {format_truncated_list(unreadable_paths, 20)}"
        )
    return tree


def _is_output_directory(directory: str) -> bool:
    if directory.endswith("-histograms"):
        report_stem = directory.removesuffix("-histograms")
        return any(os.path.isfile(report_stem + suffix) for suffix in (".html", ".htm"))
    manifest = Path(directory, "experiment.json")
    if os.path.isfile(manifest):
        # Laboratory software writes files of this name too.
        return b'"fingerprints"' in manifest.read_bytes()
    return os.path.isfile(os.path.join(directory, "pyvenv.cfg"))
