"""Inspection of the torchvision transforms of a user's `Dataset`. The user's objects are copied, never modified."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Subset

_TRANSFORM_ATTRIBUTES = ("transform", "transforms")
# Augmentations that have no probability `p`, and whose distribution is centered on the identity.
_AUGMENTATIONS = frozenset(
    {"AugMix", "AutoAugment", "ColorJitter", "ElasticTransform", "GaussianNoise", "RandAugment", "TrivialAugmentWide"}
)
_ROTATIONS = ("RandomAffine", "RandomRotation")
# Transforms that change the container, the dtype or the channel count, but not the size or the intensities.
_CONVERSIONS = frozenset(
    {"ConvertImageDtype", "Grayscale", "PILToTensor", "RGB", "ToDtype", "ToImage", "ToPureTensor", "ToTensor"}
)


def remove_random_transforms(dataset: Any) -> Any:
    """Return `dataset` with the evaluation form of each torchvision augmentation, or itself if it has none.

    A random crop becomes a center crop, and any other augmentation is removed. Unknown transforms are kept, so the
    caller must verify that the result is deterministic.
    """
    if isinstance(dataset, ConcatDataset):
        parts = [remove_random_transforms(part) for part in dataset.datasets]
        if all(new is old for new, old in zip(parts, dataset.datasets, strict=True)):
            return dataset
        return _replace_attribute(dataset, "datasets", parts)
    for name in ("dataset", "subset"):
        if _has_own_attribute(dataset, name) and hasattr(inner := getattr(dataset, name), "__getitem__"):
            dataset = _replace_attribute(dataset, name, remove_random_transforms(inner))
    for name in _TRANSFORM_ATTRIBUTES:
        if _has_own_attribute(dataset, name):
            dataset = _replace_attribute(dataset, name, _get_evaluation_transform(getattr(dataset, name)))
    return dataset


def find_original_image(dataset: Any, index: int) -> Any:
    """Return the file path or the Pillow image from which the sample `index` is made by conversions alone.

    Returns None if there is no such original, or if a transform may change the size or the intensities.
    """
    while isinstance(dataset, Subset | ConcatDataset):
        if isinstance(dataset, Subset):
            dataset, index = dataset.dataset, int(dataset.indices[index])
            continue
        for part in dataset.datasets:
            if index < len(part):  # type: ignore[arg-type]
                dataset = part
                break
            index -= len(part)  # type: ignore[arg-type]
    transform = getattr(dataset, "transform", None)
    if transform is not None and not all(_get_name(step) in _CONVERSIONS for step in _iter_steps(transform)):
        return None
    match getattr(dataset, "samples", None):
        case [(str(), _), *_] as samples if index < len(samples):
            return samples[index][0]
    if type(dataset).__module__.startswith("torchvision.datasets."):
        return _replace_attribute(dataset, "transform", None)[index][0]
    return None


def _get_evaluation_transform(transform: Any) -> Any:
    """Return the deterministic form of `transform`, or `transform` itself if it has no known augmentation."""
    name = _get_name(transform)
    if name == "Compose":
        steps = [_get_evaluation_transform(step) for step in transform.transforms]
        if all(new is old for new, old in zip(steps, transform.transforms, strict=True)):
            return transform
        return _create_pipeline(steps)
    if name in ("RandomCrop", "RandomResizedCrop"):
        return _create_center_crop(transform)
    # With p=1, a transform such as RandomInvert is preprocessing and not augmentation.
    is_optional = name is not None and isinstance(getattr(transform, "p", None), float | int) and transform.p < 1
    is_centered_rotation = name in _ROTATIONS and transform.degrees[0] <= 0 <= transform.degrees[1]
    if is_optional or is_centered_rotation or name in _AUGMENTATIONS:
        return _create_pipeline([])
    return transform


def _create_center_crop(random_crop: Any) -> Callable[..., Any]:
    from torchvision import transforms
    from torchvision.transforms import v2

    namespace = v2 if isinstance(random_crop, v2.Transform) else transforms
    steps = [namespace.CenterCrop(random_crop.size)]
    if _get_name(random_crop) == "RandomResizedCrop":
        steps.insert(0, namespace.Resize(max(random_crop.size), random_crop.interpolation))
    return _create_pipeline(steps)


def _create_pipeline(steps: list[Any]) -> Callable[..., Any]:
    """Return the composition of `steps`. Unlike `v2.Compose`, it may be empty."""

    def apply_steps(*inputs: Any) -> Any:
        for step in steps:
            inputs = tuple(step(*inputs)) if len(inputs) > 1 else (step(*inputs),)
        return inputs if len(inputs) > 1 else inputs[0]

    return apply_steps


def _iter_steps(transform: Any) -> Iterator[Any]:
    """Yield the steps of `transform`, without those that `remove_random_transforms` removes entirely."""
    if _get_name(transform) == "Compose":
        for step in transform.transforms:
            yield from _iter_steps(step)
    elif (
        _get_name(transform) in ("RandomCrop", "RandomResizedCrop") or _get_evaluation_transform(transform) is transform
    ):
        yield transform


def _get_name(transform: Any) -> str | None:
    """Return the class name of a torchvision transform, and None for any other object."""
    transform_type = type(transform)
    return transform_type.__name__ if transform_type.__module__.startswith("torchvision.transforms.") else None


def _has_own_attribute(owner: Any, name: str) -> bool:
    return name in getattr(owner, "__dict__", ())


def _replace_attribute(owner: Any, name: str, value: Any) -> Any:
    if getattr(owner, name) is value:
        return owner
    # copy.copy would call a __getstate__ that may close or drop the owner's open files.
    duplicate = object.__new__(type(owner))
    vars(duplicate).update(vars(owner) | {name: value})
    return duplicate
