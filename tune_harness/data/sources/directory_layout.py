"""Labels and splits from directory names: a subdirectory for each class, optionally below split directories."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from tune_harness.data.names import (
    ANNOTATION_DIRECTORY_NAMES,
    IMAGE_DIRECTORY_NAMES,
    SPLIT_WORDS,
    TRAIN,
    format_truncated_list,
    normalize_class_name,
    parse_split_name,
)
from tune_harness.data.sources.directory_tree import DirectoryTree, RelativePath
from tune_harness.data.sources.listing import ImageRecord
from tune_harness.errors import InputError
from tune_harness.messages import get_logger

logger = get_logger(__name__)

ImagesByDirectory = dict[RelativePath, list[str]]

_GENERIC_WORDS = IMAGE_DIRECTORY_NAMES | {"set", "data", "dir", "folder", "split", "files"}


@dataclass
class DirectoryLayout:
    """What the directory names say. Nothing is reported before `commit_records`, since a table may replace them."""

    records: list[ImageRecord] = field(default_factory=list)
    splits_by_path: dict[str, int] = field(default_factory=dict)
    """The split of each image below a split directory, whether or not it has a class."""
    skipped_paths: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """By the reason."""
    merged_classes: set[str] = field(default_factory=set)
    error: str | None = None

    @property
    def has_classes(self) -> bool:
        return not self.error and len({record.label for record in self.records} - {None}) > 1

    def create_records(self, labels: dict[str, str]) -> list[ImageRecord]:
        """Return records with the directories' splits and the given label for each path."""
        return [ImageRecord(path, label, self.splits_by_path.get(path, TRAIN)) for path, label in labels.items()]

    def commit_records(self, labeled_paths: Collection[str] = ()) -> list[ImageRecord]:
        """Return the records, and log the skipped images except `labeled_paths`.

        Raises:
            InputError: The layout is ambiguous.
        """
        if self.error:
            raise InputError(self.error)
        for reason, paths in self.skipped_paths.items():
            if paths := [path for path in paths if path not in labeled_paths]:
                logger.warning(f"Skipping {len(paths):,} images that are {reason}: {format_truncated_list(paths, 3)}")
        if self.merged_classes:
            logger.warning(
                "These directories contain images, so each is one class with all its subdirectories: "
                f"{format_truncated_list(sorted(self.merged_classes))}"
            )
        return self.records


def infer_layout(tree: DirectoryTree, needs_labels: bool, format_version: int) -> DirectoryLayout:
    """Derive each image's class and split from the directories above it."""
    layout = DirectoryLayout()
    images = _strip_wrappers(tree.images, needs_labels, layout)
    split_directories = _find_split_directories(images, format_version)
    images_by_split = [(TRAIN, "", images)]
    if split_directories:
        images_by_split = [(split, name, _get_subtree(images, name)) for name, split in split_directories.items()]
        for directory, paths in images.items():
            if directory and directory[0] in split_directories:
                layout.splits_by_path |= dict.fromkeys(paths, split_directories[directory[0]])
            else:
                layout.skipped_paths[f"in none of {format_truncated_list(list(split_directories))}"] += paths

    for split, split_name, split_images in images_by_split:
        if format_version > 1:
            split_images = _strip_image_directories(split_images, split_name, layout)
        skips_unlabeled = needs_labels and len(images) > 1 and (any(split_images) or split != TRAIN)
        for directory, paths in split_images.items():
            if not directory and skips_unlabeled:
                layout.skipped_paths["in no class directory"] += paths
                continue
            # A directory that contains images is a class, and its subdirectories belong to it.
            ancestors = (directory[:depth] for depth in range(1, len(directory)))
            class_directory = next((ancestor for ancestor in ancestors if ancestor in split_images), directory)
            label = "/".join(map(normalize_class_name, class_directory)) if directory else None
            if class_directory != directory:
                layout.merged_classes.add("/".join(class_directory))
            layout.records += [ImageRecord(path, label, split) for path in paths]

    labels = {record.label for record in layout.records}
    if len(misplaced := _find_splits_in_classes({label for label in labels if label}, format_version)) > 1:
        layout.error = (
            f"{tree.root} has {format_truncated_list(misplaced)}, which may be splits or classes. Splits must be the "
            "top directories, above the classes. Alternatively, pass each split as data.source, data.val or data.test."
        )
    return layout


def _get_subtree(images: ImagesByDirectory, name: str) -> ImagesByDirectory:
    return {directory[1:]: paths for directory, paths in images.items() if directory[:1] == (name,)}


def _get_top_names(images: ImagesByDirectory) -> set[str]:
    return {directory[0] for directory in images if directory}


def _strip_wrappers(images: ImagesByDirectory, needs_labels: bool, layout: DirectoryLayout) -> ImagesByDirectory:
    """Descend while there is only one subdirectory, unless it is a split or a class."""
    while len(names := _get_top_names(images)) == 1 and (needs_labels or () not in images):
        name = names.pop()
        subtree = _get_subtree(images, name)
        is_class = () in subtree and len(_get_top_names(subtree)) < 2
        if is_class or name.lower() in SPLIT_WORDS:
            break
        layout.skipped_paths["in no class directory"] += images.get((), [])
        images = subtree
    return images


def _find_split_directories(images: ImagesByDirectory, format_version: int) -> dict[str, int]:
    """Return the split of each top directory that is one."""
    names = sorted(_get_top_names(images))
    splits = {name: SPLIT_WORDS[name.lower()] for name in names if name.lower() in SPLIT_WORDS}
    if format_version > 1:
        splits |= _find_compound_split_names(names, set(splits.values()))
    # Beside `bus` and `car`, a `train` that contains images is a class.
    train_has_classes = any(split == TRAIN and (name,) not in images for name, split in splits.items())
    if train_has_classes or len(splits) == len(names) or len(splits) > 1:
        return splits
    return {}


def _find_compound_split_names(names: list[str], found_splits: set[int]) -> dict[str, int]:
    """Return the splits, other than `found_splits`, that have names such as `training_set` or `seg_test`.

    `bullet_train` and `test_tube` are classes, so a name's other words must be generic, or be the same for the
    training split and another one.
    """
    families: dict[tuple[str, ...], dict[str, int]] = defaultdict(dict)
    for name in names:
        split, words = parse_split_name(name)
        if split is not None and split not in found_splits:
            families[tuple(word for word in words if word not in _GENERIC_WORDS)][name] = split
    candidates = [family for family in families.values() if TRAIN in family.values() and len(set(family.values())) > 1]
    if () in families:
        candidates = [families[()]]
    if len(candidates) != 1:
        return {}
    splits = list(candidates[0].values())
    # Which of `train_224` and `train_512` is meant is unknown.
    unique_splits = {name: split for name, split in candidates[0].items() if splits.count(split) == 1}
    return unique_splits if TRAIN in {*found_splits, *unique_splits.values()} else {}


def _strip_image_directories(images: ImagesByDirectory, split_name: str, layout: DirectoryLayout) -> ImagesByDirectory:
    """Remove the levels that name no class, as in `seg_train/seg_train/cat` and `cat/images`."""
    if () not in images and len(top_names := _get_top_names(images)) == 1:
        name = top_names.pop()
        if name == split_name or name.lower() in IMAGE_DIRECTORY_NAMES:
            images = _get_subtree(images, name)

    children: dict[RelativePath, list[str]] = defaultdict(list)
    for directory in images:
        if directory:
            children[directory[:-1]].append(directory[-1])
    leaf_names = {name for names in children.values() for name in names}
    has_common_leaf = len(leaf_names) == 1 and len(children) > 1
    collapsed = dict(images)
    for parent, names in children.items():
        annotation_names = [name for name in names if name.lower() in ANNOTATION_DIRECTORY_NAMES]
        image_names = [name for name in names if name not in annotation_names]
        if parent in images or len(image_names) != 1 or (not parent and len(children) > 1):
            continue
        name = image_names[0]
        # At the top, `mask` and `photos` may be two classes.
        if not parent and annotation_names and name.lower() != "images":
            continue
        if has_common_leaf or name.lower() in IMAGE_DIRECTORY_NAMES or parent[-1:] == (name,):
            collapsed[parent] = collapsed.pop((*parent, name))
            for annotation_name in annotation_names:
                layout.skipped_paths["annotations"] += collapsed.pop((*parent, annotation_name))
    return collapsed


def _find_splits_in_classes(classes: set[str], format_version: int) -> list[str]:
    """Return one nested class for each split that the class names contain, such as `cats/train` and `cats/test`."""
    examples: dict[int | None, str] = {}
    for name in sorted(classes):
        *parents, leaf = name.split("/")
        for parent in parents:
            examples[SPLIT_WORDS.get(parent.lower()) if format_version == 1 else parse_split_name(parent)[0]] = name
        if parents:
            examples[SPLIT_WORDS.get(leaf.lower())] = name
        elif format_version > 1:
            split, words = parse_split_name(leaf)
            if _GENERIC_WORDS.issuperset(words):
                examples[split] = name
    examples.pop(None, None)
    return list(examples.values())
