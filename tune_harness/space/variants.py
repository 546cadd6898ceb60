"""The combinations of model and image size in a space. Each needs its own model source and decoded data."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tune_harness.errors import InputError
from tune_harness.space.combinations import count_combinations, get_combination
from tune_harness.space.data import DataSpec
from tune_harness.space.domains import Choice, Params, Range, fill, is_continuous, serialize_domains, walk
from tune_harness.space.model import ModelSpec
from tune_harness.space.schema import Config, expand_short_form, make_placeholder
from tune_harness.space.validation import validate_section

MAX_VARIANTS = 64


@dataclass(frozen=True)
class ModelVariant:
    """The value of `data.size`, and those of the `model` section except `args`."""

    name: Any
    weights: str | None
    size: int | tuple[int, int] | None
    weights_key: str | None = None
    rename: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_sections(cls, model: ModelSpec, data: DataSpec) -> Self:
        return cls(model.name, model.weights, data.size, model.weights_key, model.rename)

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Return the variant that the trial with `config` uses."""
        return cls.from_sections(config.model, config.data)

    @property
    def label(self) -> str:
        """The variant's name in messages, such as `resnet18 from pretrained at 64x64`."""
        label = os.path.basename(self.name) if isinstance(self.name, str) else make_placeholder(self.name)
        if self.weights:
            label += f" from {os.path.basename(self.weights)}"
        if self.size:
            height, width = (self.size, self.size) if isinstance(self.size, int) else self.size
            label += f" at {height}x{width}"
        return label


def list_model_variants(tree: dict[str, Any]) -> list[ModelVariant]:
    """Return the distinct variants of a space's `tree`, in the order in which the space states them.

    Raises:
        InputError: The domains have more than `MAX_VARIANTS` combinations.
    """
    return [variant for variant, _ in _group_combinations(tree)]


def split_by_variant(tree: dict[str, Any]) -> list[dict[str, Any]]:
    """Return, for each result of `list_model_variants`, the values of the subspace whose trials use that variant."""
    return [serialize_domains(_restrict_domains(tree, combinations)) for _, combinations in _group_combinations(tree)]


def find_variant_index(variants: Sequence[ModelVariant], config: Config) -> int:
    """Return the index of the variant of `config` in a result of `list_model_variants`.

    Raises:
        InputError: `config` has a size outside the space's domain, which only an enqueued trial can have.
    """
    variant = ModelVariant.from_config(config)
    if variant not in variants:
        sizes = list(dict.fromkeys(other.size for other in variants))
        raise InputError(
            f"data.size is {variant.size}, but must be one of {sizes}, for which the search has decoded the data."
        )
    return variants.index(variant)


def _group_combinations(tree: dict[str, Any]) -> list[tuple[ModelVariant, list[Params]]]:
    """Return each variant, with the combinations of the model's and the size's domains that give it."""
    subtree = {"model": _remove_model_args(tree.get("model", {})), "size": tree["data"].get("size")}
    if any(is_continuous(domain) for domain, _ in walk(subtree)) or count_combinations(subtree) > MAX_VARIANTS:
        raise InputError(
            f"model and data.size may have at most {MAX_VARIANTS} combinations, since each is prepared separately. "
            "Use a choice, or a range with a step."
        )
    groups: list[tuple[ModelVariant, list[Params]]] = []
    for index in range(count_combinations(subtree)):
        params = get_combination(subtree, index)
        values = fill(subtree, lambda domain: params[domain.key])  # noqa: B023
        variant = ModelVariant.from_sections(
            validate_section(ModelSpec, values["model"], "model."),
            validate_section(DataSpec, {"source": "", "size": values["size"]}, "data."),
        )
        if group := next((combinations for other, combinations in groups if other == variant), None):
            group.append(params)
        else:
            groups.append((variant, [params]))
    return groups


def _remove_model_args(model: Any) -> Any:
    """Return the `model` section, or each of its options, without `args`."""
    if isinstance(model, Choice):
        return replace(model, options=tuple(map(_remove_model_args, model.options)))
    return {key: value for key, value in expand_short_form("model", model).items() if key != "args"}


def _restrict_domains(node: Any, combinations: Sequence[Mapping[str, float]]) -> Any:
    """Return `node` with each domain that occurs in `combinations` reduced to its values there."""
    if isinstance(node, dict):
        return {name: _restrict_domains(item, combinations) for name, item in node.items()}
    if isinstance(node, list):
        return [_restrict_domains(item, combinations) for item in node]
    if not isinstance(node, Range | Choice):
        return node
    values = sorted({params[node.key] for params in combinations if node.key in params})
    if not values:
        return node
    if isinstance(node, Range):
        return values[0]
    options: list[Any] = []
    for index in values:
        option = _restrict_domains(node.options[int(index)], combinations)
        if serialize_domains(option) not in serialize_domains(options):
            options.append(option)
    if len(options) == 1:
        return options[0]
    return replace(node, options=tuple(options), guess=None)
