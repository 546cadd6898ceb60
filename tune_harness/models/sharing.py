"""Protection against a factory that returns the same tensors in several models."""

import copy
import weakref
from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tune_harness.errors import InputError
from tune_harness.usercode import fork_seeded_rng


class SharingGuard:
    """Copies a model whose tensors are held by an installed library or by the caller's live objects.

    Those cannot be imported again, unlike the user's modules. They are found by comparing each model with a reference
    model that is never trained. A factory without sharing pays for one reference model in each process.
    """

    def __init__(self, label: str) -> None:
        self.has_reference = False
        self._label = label
        self._is_sharing = False
        self._reference_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._returned_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def build_reference(self, build: Callable[[], nn.Module]) -> None:
        """Build and discard a model. The seed is fixed, so that what a library caches is equal in every process."""
        with fork_seeded_rng(0):
            self._reference_storages.update(list_storages(build()))
        self.has_reference = True

    def build_model(self, build: Callable[[], nn.Module]) -> nn.Module:
        """Return a model from `build` that shares no tensor with any other.

        Raises:
            InputError: The model has a parameter of a model that was returned before, which may have been trained.
        """
        if self._is_sharing or not self.has_reference:
            self.build_reference(build)
        model = build()
        if any(storage in self._returned_storages for storage in list_storages(model, include_buffers=False)):
            raise InputError(
                f"model.name: '{self._label}' returned parameters of a previous model, which an installed library "
                "holds. Trials must be independent: build these layers in the factory, or copy.deepcopy them."
            )
        if any(storage in self._reference_storages for storage in list_storages(model)):
            self._is_sharing = True
            model = copy.deepcopy(model)
        self._returned_storages.update(list_storages(model))
        return model


def list_storages(model: nn.Module, include_buffers: bool = True) -> list[torch.UntypedStorage]:
    """Return the storages of the dense, materialized tensors of `model`. Views of one tensor have the same storage."""
    tensors: chain[Tensor] = chain(model.parameters(), model.buffers() if include_buffers else ())
    return [tensor.untyped_storage() for tensor in tensors if not is_lazy(tensor) and tensor.layout == torch.strided]
