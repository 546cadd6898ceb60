"""Select the reader for what the user gave as a source."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from tune_harness.cache import Cache
from tune_harness.data import image_io
from tune_harness.data.digests import compute_file_digest
from tune_harness.data.groups import AUTO_GROUPS, NO_GROUPS, SampleGroups, match_file_groups
from tune_harness.data.metadata import Source, SourceOptions
from tune_harness.data.names import NAMED_SOURCES, TRAIN, is_named_source, parse_split_name
from tune_harness.data.sources import archive, array_files, table_file, webdataset
from tune_harness.data.sources.arrays import ArraySource
from tune_harness.data.sources.directory_layout import DirectoryLayout, infer_layout
from tune_harness.data.sources.directory_tables import DIRECTORY_LABELS, list_with_tables
from tune_harness.data.sources.directory_tree import DirectoryTree, iter_wrapper_directories, scan_directory
from tune_harness.data.sources.files import FileSource
from tune_harness.data.sources.idx import find_idx_files, load_idx
from tune_harness.data.sources.listing import ImageRecords, create_listing
from tune_harness.data.sources.named import open_named
from tune_harness.data.sources.table import list_table
from tune_harness.data.sources.table_columns import open_table
from tune_harness.errors import InputError, format_suggestion
from tune_harness.space.data import DataSpec

_FILE_SUFFIXES = (*archive.SUFFIXES, *array_files.SUFFIXES, *table_file.SUFFIXES)
_TABLE_SETTINGS = ("images", "labels", "encoding")


@dataclass(frozen=True)
class SourceResolver:
    spec: DataSpec
    cache: Cache
    needs_labels: bool
    resources: ExitStack
    """Closes the sources' files and ends their worker processes."""
    options: SourceOptions
    used_settings: set[str] = field(default_factory=set)
    """The format settings that applied to a source."""

    def check_settings_used(self) -> None:
        """Raise `InputError` if a format setting is set but applied to none of the opened sources."""
        for setting in sorted({"layout", *_TABLE_SETTINGS} - self.used_settings):
            if (value := getattr(self.spec, setting)) != DataSpec.model_fields[setting].default:
                raise InputError(f"data.{setting}: '{value}' has no effect on this kind of source. Remove it.")

    def open_source(self, reference: object, key: str) -> tuple[str, Source]:
        """Return a short name for the source `reference`, and the source. `key` is the setting that gave it."""
        if isinstance(reference, str) and is_named_source(reference):
            return reference, open_named(reference, self.cache, self.resources, self.options)
        if isinstance(reference, str | os.PathLike):
            path = Path(os.path.abspath(reference))
            suffix = next((suffix for suffix in _FILE_SUFFIXES if path.name.lower().endswith(suffix)), "")
            name = path.name[: len(path.name) - len(suffix)]
            if os.path.isdir(reference):
                return name, self._open_directory(path, path.name)
            if os.path.exists(reference):
                return name, self._open_file(path, suffix)
            if suffix in archive.SUFFIXES and (shards := webdataset.expand_shard_range(str(path))):
                return name, self._open_shards(name, dict.fromkeys(shards, TRAIN))

        from tune_harness.usercode import is_code_reference

        if isinstance(reference, os.PathLike) or (isinstance(reference, str) and not is_code_reference(reference)):
            raise _make_missing_error(Path(reference))

        from tune_harness.data.sources.dataset import DatasetSource

        self.used_settings.add("layout")
        args = self.spec.args if key == "data.source" else None
        source = DatasetSource(reference, key, self.spec.layout, self.cache, self.options, args)
        return source.name, source

    def _open_file(self, file: Path, suffix: str) -> Source:
        if suffix in archive.SUFFIXES:
            return self._open_directory(self._unpack_archive(file), file.name)
        if suffix in table_file.SUFFIXES:
            self.used_settings.update(_TABLE_SETTINGS)
            table = open_table(file, self.spec, self.options.format_version)
            if table is None:
                raise InputError(f"{file} has no column of image paths (cats/1.jpg), or of ids of images near it.")
            return self._create_file_source(file.name, list_table(table, self.needs_labels))
        if suffix in array_files.SUFFIXES:
            self.used_settings.update(("images", "labels", "layout"))
            spec = self.spec
            identity = compute_file_digest(file, self.cache), spec.images, spec.labels, spec.layout, spec.groups
            load = partial(array_files.load_array_file, file, spec, self.resources)
            return ArraySource(file.name, identity, load, self.cache, self.options)
        raise InputError(f"{file} must be a directory, or a file that ends in {', '.join(_FILE_SUFFIXES)}.")

    def _unpack_archive(self, file: Path) -> Path:
        if self.options.format_version == 1 or file.suffix.lower() != ".zip":
            return archive.unpack_archive(file, self.cache)
        self.used_settings.add("encoding")
        # A table in the zip may be UTF-16, but its names never are.
        is_unicode = self.spec.encoding.lower().startswith("utf")
        return archive.unpack_archive(file, self.cache, "utf-8" if is_unicode else self.spec.encoding)

    def _open_directory(self, directory: Path, name: str) -> Source:
        wrappers = list(iter_wrapper_directories(directory))
        if idx_files := next(filter(None, map(find_idx_files, wrappers)), None):
            identity = [(key, compute_file_digest(file, self.cache)) for key, file in sorted(idx_files.items())]
            return ArraySource(name, identity, partial(load_idx, idx_files), self.cache, self.options)

        tree = scan_directory(directory, self.cache.root, skip_outputs=self.options.format_version > 1)
        layout = infer_layout(tree, self.needs_labels, self.options.format_version)
        if self.options.format_version > 1 and tree.images and (listing := self._list_with_label_files(tree, layout)):
            return self._create_file_source(name, listing)
        records = layout.commit_records()
        if not records or (self.needs_labels and len({record.label for record in records}) < 2):
            # The directories provide no classes, so a single table or array file beside them is the source.
            suffixes = (".csv", ".tsv") if records else (".csv", ".tsv", *array_files.SUFFIXES)
            files = [file for file in map(Path, tree.find_files(suffixes)) if file.parent in wrappers]
            if not records and (shards := tree.find_files(archive.TAR_SUFFIXES)) and not files:
                return self._open_shards(name, _get_shard_splits(shards, directory))
            if len(files) == 1:
                return self._open_file(files[0], files[0].suffix.lower())
        if not records:
            raise InputError(f"{name} contains no IDX files and no images ({', '.join(image_io.SUFFIXES)}).")
        return self._create_file_source(name, ImageRecords(records))

    def _list_with_label_files(self, tree: DirectoryTree, layout: DirectoryLayout) -> ImageRecords | None:
        """Return the records that tables or per-image label files in `tree` provide, if there are any."""
        if self.spec.labels == DIRECTORY_LABELS:
            self.used_settings.add("labels")
        elif not self.needs_labels and self.spec.labels is None:
            return None
        elif labels := webdataset.read_sample_labels(tree, layout.has_classes):
            return ImageRecords(layout.create_records(labels))
        if listing := list_with_tables(tree, layout, self.spec):
            self.used_settings.update(_TABLE_SETTINGS)
        return listing

    def _open_shards(self, name: str, splits_by_shard: dict[Path, int]) -> Source:
        records = []
        for shard, split in splits_by_shard.items():
            tree = scan_directory(archive.unpack_archive(shard, self.cache), self.cache.root)
            records += webdataset.list_shard(tree, split)
        if not records:
            raise InputError(f"the archives of {name} contain no images ({', '.join(image_io.SUFFIXES)}).")
        return self._create_file_source(name, ImageRecords(records))

    def _create_file_source(self, name: str, images: ImageRecords) -> Source:
        listing = create_listing(images.records)
        groups = None
        if images.group_name is not None:
            groups = SampleGroups(images.group_name, [record.group for record in images.records])
        elif self.spec.groups not in (AUTO_GROUPS, NO_GROUPS):
            groups = match_file_groups(listing.paths, self.spec.groups)
        source = FileSource(name, listing, self.cache, self.resources, self.options)
        source.metadata = replace(source.metadata, groups=groups)
        return source


def _get_shard_splits(shards: list[str], root: Path) -> dict[Path, int]:
    """Return the split in each shard's name or directory."""
    return {Path(shard): parse_split_name(os.path.relpath(shard, root))[0] or TRAIN for shard in shards}


def _make_missing_error(path: Path) -> InputError:
    siblings = os.listdir(path.parent) if path.parent.is_dir() else []
    suggestion = format_suggestion(path.name, [*NAMED_SOURCES, *siblings])
    hint = suggestion if suggestion.endswith("?") else f"Data sets by name: {', '.join(NAMED_SOURCES)}."
    return InputError(f"{path} doesn't exist. {hint}")
