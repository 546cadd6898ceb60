"""The user's own `Dataset`. A change of its data cannot be detected otherwise, so it is read at every launch."""

import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from joblib import cpu_count

from tune_harness.cache import Cache
from tune_harness.data.dataset_reader import Augmentation, DatasetPixels
from tune_harness.data.digests import compute_content_id, compute_digest
from tune_harness.data.metadata import DecodedSource, PixelRange, Shape, SourceMetadata, SourceOptions, encode_labels
from tune_harness.data.names import normalize_class_name
from tune_harness.data.parallel import open_process_pool
from tune_harness.data.resizing import compute_stored_sizes, resize_and_crop
from tune_harness.data.sources.array_inference import (
    get_label_names,
    get_number_type,
    infer_pixel_range,
    resolve_class_names,
)
from tune_harness.data.sources.dataset_probe import (
    SampleFunction,
    detect_augmentation,
    is_equal_to_original_images,
    map_samples,
    select_probed_rows,
)
from tune_harness.data.store import compute_moments
from tune_harness.data.user_samples import DatasetFactory, convert_to_uint8_if_exact, get_max_process_count
from tune_harness.errors import InputError
from tune_harness.messages import get_logger, show_progress
from tune_harness.usercode import Code

logger = get_logger(__name__)

_SAMPLES_PER_JOB = 256
# Each process imports torch and creates the Dataset, which pays off only for a pass that takes this long.
_MIN_PARALLEL_SECONDS = 10

# Only a pool worker, which serves one source and then exits, fills this list.
_worker_factories: list[DatasetFactory] = []


class DatasetSource:
    """The `Source` of a user's `Dataset`."""

    def __init__(
        self,
        reference: object,
        key: str,
        layout: str | None,
        cache: Cache,
        options: SourceOptions | None = None,
        args: Mapping[str, Any] | None = None,
    ) -> None:
        """Create the `Dataset` that `reference`, the value of the space key `key`, refers to, and read it once."""
        self._code = Code.locate(reference, cache, key)
        self._layout = layout
        self._args = args
        self._options = options or SourceOptions()
        self.name = self._code.label.rpartition(":")[2]
        self._factory = DatasetFactory(self._code, layout, cache, args or {})
        self._samples = self._factory.samples
        # Format 1 keeps the random transforms in every split.
        self._augmentation: Augmentation = "none"
        if self._options.format_version > 1:
            self._augmentation = detect_augmentation(self._samples)
        self._is_augmented = self._augmentation != "removable"

        rows = select_probed_rows(np.arange(len(self._samples)))
        images = map_samples(self._samples, rows, lambda row, image, label: image.copy(), self._is_augmented)
        self._values = infer_pixel_range(images, f"'{self.name}'")
        start_time = time.monotonic()
        digests = map_samples(self._samples, rows, lambda row, image, label: compute_digest(image), self._is_augmented)
        self._is_slow = (time.monotonic() - start_time) * len(self._samples) / len(rows) > _MIN_PARALLEL_SECONDS
        is_repeatable = digests == list(map(compute_digest, images))
        if not is_repeatable:
            logger.warning(
                f"'{self.name}' draws from a random generator of its own, so its trials can't be repeated exactly."
            )

        describe = partial(_describe_sample, self.name, get_number_type(images[0].dtype), self._values, is_repeatable)
        label_names, self._shapes, self._ids, self._moments = zip(*self._map_all("Reading", describe), strict=True)
        if len(channels := {shape[0] for shape in self._shapes}) > 1 and channels != {1, 3}:
            raise InputError(f"the images of '{self.name}' have different numbers of channels: {sorted(channels)}.")
        shape = max(channels), *self._options.compute_typical_size(self._shapes)
        classes, labels = self._encode_labels(list(label_names))
        self.metadata = SourceMetadata(classes, labels, self._samples.splits, shape, self._values)

    def prepare(self, shape: Shape) -> DecodedSource:
        max_side_ratio = self._options.max_side_ratio
        measure = partial(_compute_crop_moments, self._values, shape, max_side_ratio)
        moments = self._moments if set(self._shapes) == {shape} else self._map_all("Measuring", measure)
        ids = np.array(self._ids, dtype=np.uint64)
        margins = compute_stored_sizes(np.array(self._shapes)[:, 1:], shape, max_side_ratio) - shape[1:]
        storage = DatasetPixels(
            code=self._code,
            content_digest=compute_digest(ids),
            layout=self._layout,
            shape=shape,
            values=self._values,
            max_side_ratio=max_side_ratio,
            margins=margins.astype(np.int32) if margins.any() else None,
            augmentation=self._augmentation,
            preprocessing=self._get_preprocessing(),
            args=self._args,
        )
        return DecodedSource(
            storage,
            ids,
            np.concatenate(moments),
            is_normalized=not self._values.unit_range,
            code_fingerprint=self._code.fingerprint,
        )

    def _get_preprocessing(self) -> dict[str, Any]:
        """Return the scale of image files if they verifiably reproduce the samples, and otherwise say so."""
        if self._options.format_version == 1:
            return {}
        if is_equal_to_original_images(self._samples, self._values):
            return {"scale": 1 / 255}
        return {
            "requires_user_transform": True,
            "user_transform": f"The model was trained on the output of the Dataset '{self.name}', which image files "
            "are not known to reproduce. Apply its loading and its non-random transforms before this preprocessing.",
        }

    def _map_all(self, verb: str, function: SampleFunction) -> list[Any]:
        rows = range(len(self._samples))
        jobs = [rows[start : start + _SAMPLES_PER_JOB] for start in rows[::_SAMPLES_PER_JOB]]
        results = []
        with ExitStack() as stack, show_progress(f"{verb} {self.name}", len(rows)) as advance:
            if self._is_slow and (process_count := min(cpu_count(), get_max_process_count(1))) > 1:
                run = stack.enter_context(open_process_pool(process_count, partial(_initialize_worker, self._factory)))
                chunks = run([partial(_map_in_worker, job, function, self._is_augmented) for job in jobs])
            else:
                chunks = (map_samples(self._samples, job, function, self._is_augmented) for job in jobs)
            for chunk in chunks:
                results += chunk
                advance(len(chunk))
        return results

    def _encode_labels(self, labels: list[str | None]) -> tuple[list[str], np.ndarray]:
        datasets = self._samples.datasets
        class_names = [_get_class_names(dataset) for dataset in datasets]
        if None in class_names or all(names == class_names[0] for names in class_names):
            distinct_labels, indices = encode_labels(labels)
            is_zero_based = hasattr(_unwrap_subset(datasets[0]), "class_to_idx")
            classes = resolve_class_names(distinct_labels, class_names[0], self._options, self.name, is_zero_based)
            return classes, indices
        # An `ImageFolder` that lacks a class numbers the following classes differently, so only names are comparable.
        renamed: list[str | None] = []
        for dataset, names in zip(datasets, class_names, strict=True):
            mapping: dict[str | None, str] = {str(number): name for number, name in enumerate(names or [])}
            renamed += [mapping.get(label, label) for label in labels[len(renamed) : len(renamed) + len(dataset)]]
        return encode_labels(renamed)


def _initialize_worker(factory: DatasetFactory) -> None:
    """Store `factory`, which may hold the entire `Dataset`, so that it is not sent with each job."""
    _worker_factories.append(factory)


def _map_in_worker(rows: Iterable[int], function: SampleFunction, is_augmented: bool) -> list[Any]:
    return map_samples(_worker_factories[0].samples, rows, function, is_augmented)


def _describe_sample(
    source_name: str, number_type: str, values: PixelRange, is_repeatable: bool, row: int, image: np.ndarray, label: Any
) -> tuple[str | None, Shape, int, np.ndarray]:
    """Return the label's name, the shape, the content id and the moments of a sample."""
    location = f"sample {row} of '{source_name}'"
    if get_number_type(image.dtype) != number_type:
        raise InputError(f"{location} is {image.dtype} and the first is {number_type}. Give one type.")
    pixels = convert_to_uint8_if_exact(image, values)
    moments = compute_moments(pixels[None])
    if not np.isfinite(moments).all():
        raise InputError(f"{location} holds NaN or infinite values.")
    name = None if label is None else get_label_names(np.asarray(label).reshape(1, -1), 1, location)[0]
    height, width, channels = pixels.shape
    content_id = compute_content_id(pixels.tobytes() if is_repeatable else b"%d" % row)
    return name, (channels, height, width), content_id, moments


def _compute_crop_moments(
    values: PixelRange, shape: Shape, max_side_ratio: int, row: int, image: np.ndarray, label: Any
) -> np.ndarray:
    return compute_moments(resize_and_crop(convert_to_uint8_if_exact(image, values), shape, max_side_ratio)[None])


def _unwrap_subset(dataset: Any) -> Any:
    while not hasattr(dataset, "classes") and hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    return dataset


def _get_class_names(dataset: Any) -> list[str] | None:
    """Return the `classes` attribute that torchvision's data sets have, unless the labels are transformed."""
    dataset = _unwrap_subset(dataset)
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple) or getattr(dataset, "target_transform", None) is not None:
        return None
    return [normalize_class_name(name) for name in names]
