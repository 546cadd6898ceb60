"""Find the files that a table's paths or ids refer to."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from tune_harness.data.names import ANNOTATION_DIRECTORY_NAMES, TRAIN, format_truncated_list, parse_split_name
from tune_harness.data.sources.directory_tree import is_ignored_file
from tune_harness.data.sources.table_file import has_image_suffix
from tune_harness.errors import InputError

_MAX_SEARCH_DEPTH = 4
_TABLE_DIRECTORY_NAMES = {"meta", "metadata", "annotations", "labels", "lists", "splits", "csv", "csvs", "tables"}


class ImageLocator:
    def __init__(self, table_file: Path) -> None:
        self._table_file = table_file
        directory = table_file.parent
        self._search_root = directory.parent if directory.name.lower() in _TABLE_DIRECTORY_NAMES else directory

    def has_image(self, reference: str) -> bool:
        """Return whether `reference` is the end of a nearby image's path, with or without its suffix."""
        return bool(self._find_matches(reference))

    def find_images(self, references: Sequence[str], splits: Sequence[int | None]) -> list[str | None]:
        """Return the file of each reference, or None where there is none.

        Paths start at the table's directory, at `images/` beside it, or at a directory named like the table.
        Otherwise a reference must match exactly one nearby image of its split.

        Raises:
            InputError: A reference is ambiguous.
        """
        references = [reference.replace("\\", "/") for reference in references]
        file = self._table_file
        directories = [str(file.parent), str(file.parent / "images"), str(file.with_suffix(""))]
        directory = next((d for d in directories if os.path.isfile(os.path.join(d, references[0]))), directories[0])
        paths: list[str | None] = []
        for reference, split in zip(references, splits, strict=True):
            path = os.path.join(directory, reference)
            if os.path.isfile(path):
                # Normalizing `..` would change the meaning of a path through a link.
                paths.append(path if ".." in reference else os.path.normpath(path))
            else:
                paths.append(self._select_match(reference, split))
        return paths

    def _select_match(self, reference: str, split: int | None) -> str | None:
        matches = self._find_matches(reference)
        if split is not None:
            # `test/0.jpg` never replaces a missing `train/0.jpg`, but validation rows may refer to `train/`.
            for directory_split in (split, None, TRAIN):
                if selected := [p for p in matches if self._directory_splits[os.path.dirname(p)] == directory_split]:
                    break
            matches = selected
        if len(matches) > 1:
            raise InputError(
                f"{self._table_file}: '{reference}' matches {format_truncated_list(matches)}. "
                "Write the directory and the suffix in the table."
            )
        return matches[0] if matches else None

    def _find_matches(self, reference: str) -> list[str]:
        ending = "/" + os.path.normpath(reference.replace("\\", "/"))
        candidates = self._paths_by_name.get(os.path.basename(ending), [])
        return [path for path in candidates if path.endswith(ending) or os.path.splitext(path)[0].endswith(ending)]

    @cached_property
    def _directory_splits(self) -> dict[str, int | None]:
        """The split that each image directory's path names."""
        return {
            directory: parse_split_name(os.path.relpath(directory, self._search_root))[0]
            for directory in self._image_names
        }

    @cached_property
    def _paths_by_name(self) -> dict[str, list[str]]:
        """The nearby images, by their names with and without the suffix."""
        paths = defaultdict(list)
        for directory, names in self._image_names.items():
            for name in names:
                path = os.path.join(directory, name)
                paths[name].append(path)
                paths[os.path.splitext(name)[0]].append(path)
        return paths

    @cached_property
    def _image_names(self) -> dict[str, list[str]]:
        names = {}
        max_depth = len(self._search_root.parts) + _MAX_SEARCH_DEPTH
        for directory, subdirectories, files in os.walk(self._search_root, followlinks=True):
            names[directory] = [name for name in files if has_image_suffix(name) and not is_ignored_file(name)]
            subdirectories[:] = sorted(filter(_is_searched_directory, subdirectories))
            if len(Path(directory).parts) >= max_depth:
                subdirectories.clear()
        return names


def _is_searched_directory(name: str) -> bool:
    # `train_masks` has the file names of `train_images`, but `with_mask` is a class.
    words = parse_split_name(name)[1]
    is_annotation = len(words) == 1 and words[0] in ANNOTATION_DIRECTORY_NAMES - {"mask"}
    return not is_annotation and not is_ignored_file(name)
