"""The `data` section of a space file."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tune_harness.space.section import NonNegativeInt, Number, PositiveInt, Section


class Augment(Section):
    crop: NonNegativeInt = 0
    """Pixels of padding around a random crop."""
    flip: bool = False
    """Mirror half of the images left to right."""
    resized_crop: Annotated[Number, Field(gt=0, le=1)] = 1.0
    """The smallest fraction of the area that a random resized crop keeps; 1 turns it off."""
    cutout: NonNegativeInt = 0
    """The side in pixels of a square that is blanked out."""


class DataSpec(Section):
    source: Any
    """A name, a path, `module:callable` or `file.py:callable`, or a list of them. From Python also a `Dataset`."""
    args: dict[str, Any] = Field(default_factory=dict, exclude_if=lambda args: not args)
    """Keyword arguments for a source that is a callable."""
    val: Any = None
    """A fraction, a count or a source. By default the source's own split, else 0.15."""
    test: Any = None
    """Like `val`, and it may be 0."""
    split_seed: NonNegativeInt = 0
    """Independent of `seed`, so that all searches on one data set share a split."""
    groups: Annotated[str, Field(min_length=1)] = "auto"
    """The column, array or file-name pattern whose values each stay in one split, or `none`.

    `auto` uses an evident id column or array, such as `patient_id`.
    """
    train_on_val: bool = False
    """Train on the validation samples too. No validation score is kept, and the last epoch is the result."""
    limit: PositiveInt | None = None
    """At most this many training samples, stratified."""
    size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """The side, or the height and the width, that images are scaled and cropped to."""
    images: str | None = None
    """The array of an `.npz` or HDF5 file, or the column of a table, that holds the images."""
    labels: str | None = None
    """The array or the column that holds the labels, or `directory` for the class directories beside a table."""
    layout: Literal["channels_first", "channels_last"] | None = None
    """Where an array has its channels, if its shape doesn't tell."""
    encoding: str = "utf-8-sig"
    """The text encoding of a table, and of a zip's names that are not marked as UTF-8."""
    augment: Augment = Augment()
    """Random changes to the training images."""
