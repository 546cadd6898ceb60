"""The interface through which a task opens its data."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from tune_harness.cache import Cache
from tune_harness.data import DataRequirements, ImageData, open_for_evaluation, open_images
from tune_harness.data.array_data import ArrayData
from tune_harness.data.array_loading import Reader, open_arrays
from tune_harness.formats import FORMAT_VERSION
from tune_harness.models import ModelInputSpec
from tune_harness.space.data import DataSpec


class Data(Protocol):
    """Opened data. It is small and picklable; the samples are in the cache."""

    @property
    def fingerprint(self) -> str:
        """The digest of the samples and their splits."""

    @property
    def entries(self) -> tuple[str, ...]:
        """The keys of the cache entries that a worker needs."""

    def get_summary(self) -> dict[str, Any]:
        """Return the sample count of each split, and whatever else describes the data, as JSON values."""

    def get_preprocessing(self) -> dict[str, Any]:
        """Return how a sample becomes the model's input, as JSON values."""


@dataclass(frozen=True)
class DataRequest:
    spec: DataSpec
    settings: Mapping[str, Any]
    """The task's keys, with one value from each domain."""
    cache: Cache
    model_needs: ModelInputSpec
    trained: Mapping[str, Any] | None = None
    """A trained model's card, when all of a new source is to be the test split."""
    format_version: int = FORMAT_VERSION
    """The format of the experiment, whose rules decide how the data is read and split."""

    def images(
        self,
        *,
        size: tuple[int, int] | None = None,
        labels: bool = True,
        split_by: Literal["sample", "class", "folder"] = "sample",
        largest_side: int = DataRequirements.largest_side,
    ) -> ImageData:
        """Open `data.source` as images.

        Args:
            size: The input's height and width, unless `data.size` or a pretrained model sets them.
            labels: Whether each sample must have a label.
            split_by: The unit that stays in one split. "folder" is the top directory of a nested class.
            largest_side: The upper bound of the default size's longer side.

        Returns:
            The decoded and split images.

        Raises:
            InputError: A source or a setting is invalid.
        """
        if self.trained:
            classes = self.trained["classes"] if labels and split_by == "sample" else None
            return open_for_evaluation(
                self.spec, self.cache, self.trained["preprocessing"], classes, self.format_version
            )
        model = self.model_needs
        needs = DataRequirements(
            model.size or size, model.channels, model.normalisation, labels, split_by, largest_side, self.format_version
        )
        images = open_images(self.spec, self.cache, needs)
        return images.merge_val_into_train() if self.spec.train_on_val else images

    def arrays(self, read: Reader, *, standardise: Collection[str] = (), stratify: str | None = None) -> ArrayData:
        """Open `data.source` with the task's own reader, then split and cache it.

        Args:
            read: Converts one source to a dict of arrays with a row for each sample. An array that `data.groups`
                selects may hold text; batches then omit it.
            standardise: The arrays whose columns are standardized with the training split's mean and deviation.
            stratify: The array whose values each get the same fraction in every split.

        Returns:
            The split arrays.

        Raises:
            InputError: The reader's result or a setting is invalid.
        """
        arrays = open_arrays(self.spec, self.cache, read, standardise, stratify, self.trained, self.format_version)
        return arrays.merge_val_into_train() if self.spec.train_on_val else arrays
