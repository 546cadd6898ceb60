"""The naming conventions of data sets, splits, columns and classes."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

TORCHVISION_SETS = {
    "mnist": "MNIST",
    "fashion_mnist": "FashionMNIST",
    "kmnist": "KMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "omniglot": "Omniglot",
}
NAMED_SOURCES = ("digits", *TORCHVISION_SETS)

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VAL),
    **dict.fromkeys(("test", "testing", "t10k"), TEST),
}
IMAGE_DIRECTORY_NAMES = frozenset({"images", "image", "imgs", "img", "jpegimages", "jpg", "jpeg", "png", "photos"})
ANNOTATION_DIRECTORY_NAMES = frozenset({"masks", "mask", "labels", "annotations", "segmentations", "thumbnails"})


def is_named_source(text: str) -> bool:
    """Return whether `text` names a data set, as opposed to a path."""
    return text in NAMED_SOURCES


def parse_split_name(name: str) -> tuple[int | None, tuple[str, ...]]:
    """Return the split that a name such as `seg_train`, `TestSet` or `val2017` contains, and its other words.

    The split is None unless the name contains exactly one. Numbers are not words.
    """
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower().replace("t10k", "test")
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(set|data|images)(?![a-z])", r" \1", text))
    splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    other_words = tuple(word for word in words if word not in SPLIT_WORDS)
    return splits.pop() if len(splits) == 1 else None, other_words


def normalize_class_name(label: object) -> str:
    """Return a label's canonical spelling, independent of format and file system: 3, 3.0 and "3" are one class."""
    text = label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
    return unicodedata.normalize("NFC", text if isinstance(label, str | bytes) else text.removesuffix(".0")).strip()


def normalize_title(title: str) -> str:
    """Return a column's or array's name without case and separators, so that `Patient ID` equals `patient_id`."""
    return re.sub(r"[\W_]", "", title.casefold())


def sort_class_names(names: Iterable[str]) -> list[str]:
    """Sort by value if all names are integers, and otherwise as torchvision's `ImageFolder` does."""
    ordered = sorted(set(names))
    return sorted(ordered, key=int) if all(re.fullmatch(r"-?\d{1,18}", name) for name in ordered) else ordered


def format_truncated_list(names: Sequence[object], max_count: int = 5) -> str:
    """Format the first `max_count` names for a message, and count the others."""
    remainder = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(f"'{name}'" for name in names[:max_count]) + remainder
