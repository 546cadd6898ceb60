"""MAML's inner loop: a few steps of gradient descent that don't modify the model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tune_harness.models import assign_parameter_groups, find_head, get_logits
from tune_harness.training.losses import smoothed_cross_entropy

Weights = dict[str, Tensor]

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked", "track_running_stats")


@dataclass(frozen=True)
class InnerLoop:
    model: nn.Module
    rates: Mapping[str, float]
    """The learning rates by parameter name. A parameter that is not listed is not adapted."""
    steps: int
    ways: int
    second_order: bool = False
    vectorized: bool = False
    """Whether all episodes run at once, which not every model allows."""

    def __call__(self, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        """Return the queries' logits after adaptation. Each tensor has one row for each episode."""
        with enable_batch_statistics(self.model):
            if self.vectorized:
                return vmap(self._run_episode, randomness="different")(support, labels, queries)
            return torch.stack(list(map(self._run_episode, support, labels, queries, strict=True)))

    def adapt_weights(self, images: Tensor, labels: Tensor) -> Weights:
        """Return the adapted parameters after `steps` steps on one support set."""
        weights: Weights = {name: self.model.get_parameter(name) for name in self.rates}
        for _ in range(self.steps if weights else 0):
            gradients = self._compute_gradients(weights, images, labels)
            weights = {name: weights[name].add(gradients[name], alpha=-rate) for name, rate in self.rates.items()}
        return weights

    def compute_logits(self, weights: Weights, images: Tensor) -> Tensor:
        """Return the first `ways` logits of the model with `weights` substituted."""
        return get_logits(functional_call(self.model, weights, (images,)))[:, : self.ways]

    def _run_episode(self, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        return self.compute_logits(self.adapt_weights(support, labels), queries)

    def _compute_loss(self, weights: Weights, images: Tensor, labels: Tensor) -> Tensor:
        return smoothed_cross_entropy(self.compute_logits(weights, images), labels)

    def _compute_gradients(self, weights: Weights, images: Tensor, labels: Tensor) -> Weights:
        if self.vectorized:
            # `grad` ignores an outer `no_grad`, which then only cuts the link to the meta-gradient.
            with torch.set_grad_enabled(self.second_order), _SeparateAffine() if self.second_order else nullcontext():
                return grad(self._compute_loss)(weights, images, labels)
        # Unlike `grad`, autograd also supports models that write to their buffers or have an autograd.Function.
        inputs = {
            name: weight if self.second_order and weight.requires_grad else weight.detach().requires_grad_()
            for name, weight in weights.items()
        }
        with torch.enable_grad():
            loss = self._compute_loss(inputs, images, labels)
        gradients = torch.autograd.grad(
            loss, list(inputs.values()), create_graph=self.second_order, materialize_grads=True
        )
        return dict(zip(inputs, gradients, strict=True))


def get_inner_learning_rates(
    model: nn.Module, rates: float | Sequence[float], groups: Sequence[str] | Mapping[str, str], images: Tensor
) -> dict[str, float]:
    """Return each adapted parameter's rate, given one rate or one for each group. `images` locate the head."""
    if not isinstance(rates, Sequence):
        return {name: rates for name, parameter in model.named_parameters() if rates and parameter.is_floating_point()}
    with enable_batch_statistics(model):
        members = assign_parameter_groups(model, groups, find_head(model, lambda: get_logits(model(images))))
    return {name: rate for names, rate in zip(members.values(), rates, strict=True) if rate for name in names}


def can_vectorize(loop: InnerLoop, images: Tensor) -> bool:
    """Return whether a float64 copy of the model gives the same meta-gradient with and without `vmap`.

    `vmap` rejects a model that branches on values or writes to its buffers, and is silently wrong for some layers.
    """

    def compute_meta_gradient(vectorized: bool) -> Sequence[Tensor]:
        logits = replace(loop, model=model, steps=1, vectorized=vectorized)(episodes, labels, episodes)
        return torch.autograd.grad(logits.square().mean(), list(model.parameters()), materialize_grads=True)

    # Noise, because in flat regions max pooling has ties, which rounding breaks either way.
    noise = torch.rand(2, *images[:4].shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    episodes = noise.to(images.device)
    labels = torch.zeros(episodes.shape[:2], dtype=torch.int64, device=images.device)
    try:
        with torch.random.fork_rng([images.device] if images.is_cuda else []), torch.enable_grad():
            model = deepcopy(loop.model).double().requires_grad_().train()
            compute_meta_gradient(True)
            model.eval()  # without dropout
            return all(map(torch.allclose, compute_meta_gradient(True), compute_meta_gradient(False), strict=True))
    except RuntimeError, TypeError, ValueError:
        return False


class _SeparateAffine(TorchFunctionMode):
    """Applies a norm's weight and bias outside it.

    `vmap` computes the weight's gradient from saved statistics that it treats as constants, so the derivative of
    that gradient lacks their terms (seen in PyTorch 2.14).
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (functional.batch_norm, functional.instance_norm, functional.layer_norm):
            return func(*args, **(kwargs or {}))
        result = func(*args, **(kwargs | {"weight": None, "bias": None}))
        by_channel = (...,) + (None,) * (0 if func is functional.layer_norm else result.ndim - 2)
        if kwargs["weight"] is not None:
            result = result * kwargs["weight"][by_channel]
        if kwargs["bias"] is not None:
            result = result + kwargs["bias"][by_channel]
        return result


@contextmanager
def enable_batch_statistics(model: nn.Module) -> Iterator[None]:
    """Make norm layers use the statistics of the current batch in any mode, and update no running statistics."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._NormBase)]
    saved = [(layer, name, getattr(layer, name)) for layer in layers for name in _STATISTICS]
    for layer, name, _ in saved:
        setattr(layer, name, False if name == "track_running_stats" else None)
    try:
        yield
    finally:
        for layer, name, value in saved:
            setattr(layer, name, value)
