"""The keys of a `state_dict`: renaming them, and matching those of a file to those of a model."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from tune_harness.errors import InputError, format_suggestion

_WRAPPER_PREFIXES = ("module.", "_orig_mod.")
# The attributes under which DataParallel, torch.compile, activation checkpointing, FSDP and Lightning hold a model.
_WRAPPER_NAMES = frozenset({"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "model"})
# The spellings in torchvision's published DenseNet and ViT files, which its own loaders replace.
_LEGACY_SPELLINGS = (
    (re.compile(r"(denselayer\d+\.(?:norm|relu|conv))\.([12])\."), r"\1\2."),
    (re.compile(r"\bmlp\.linear_1\."), "mlp.0."),
    (re.compile(r"\bmlp\.linear_2\."), "mlp.3."),
)


def strip_wrapper_prefixes(keys: Iterable[str]) -> list[str]:
    """Return the keys without the prefixes that `DataParallel` and `torch.compile` put before all of them."""
    keys = list(keys)
    for prefix in _WRAPPER_PREFIXES:
        if keys and all(key.startswith(prefix) for key in keys):
            return strip_wrapper_prefixes(key.removeprefix(prefix) for key in keys)
    return keys


def match_equivalent_keys(file_keys: Collection[str], model_keys: Collection[str]) -> dict[str, str]:
    """Map file keys to the model keys that differ from them only by wrapper names and legacy spellings.

    A key that is equivalent to another key on its own side is ambiguous, and is left out.
    """
    unique_model_keys = _index_unique_keys(model_keys)
    return {
        file_key: unique_model_keys[normalized_key]
        for normalized_key, file_key in _index_unique_keys(file_keys).items()
        if normalized_key in unique_model_keys
    }


def rename_keys[Value](state: Mapping[str, Value], renames: Mapping[str, str], key: str = "rename") -> dict[str, Value]:
    """Replace the longest matching prefix of each name.

    Args:
        state: The values by name.
        renames: The new prefix for each old one. A prefix consists of whole dotted parts, so `layer1` doesn't match
            `layer10.weight`. The empty prefix matches every name.
        key: The parameter that error messages name.

    Returns:
        The values by their new names, in the same order.

    Raises:
        InputError: A prefix matches no name, or a new name is empty or not unique.
    """
    rules = sorted(
        ((_split_prefix(old), _split_prefix(new)) for old, new in renames.items()), key=lambda rule: -len(rule[0])
    )
    for prefix in renames:
        old = _split_prefix(prefix)
        prefixes = {".".join(name.split(".")[: len(old)]) for name in state}
        if ".".join(old) not in prefixes:
            raise InputError(f"{key}: no key starts with '{prefix}'. {format_suggestion(prefix, prefixes)}")
    original_names: dict[str, str] = {}
    for name in state:
        parts = name.split(".")
        renamed = ".".join(next((new + parts[len(old) :] for old, new in rules if parts[: len(old)] == old), parts))
        if not renamed:
            raise InputError(f"{key}: '{name}' would be left without a name.")
        if renamed in original_names:
            raise InputError(f"{key}: '{original_names[renamed]}' and '{name}' would both be called '{renamed}'.")
        original_names[renamed] = name
    return {renamed: state[name] for renamed, name in original_names.items()}


def _index_unique_keys(keys: Iterable[str]) -> dict[str, str]:
    groups = defaultdict(list)
    for key in keys:
        groups[_normalize_key(key)].append(key)
    return {normalized_key: group[0] for normalized_key, group in groups.items() if len(group) == 1}


def _normalize_key(key: str) -> str:
    *modules, name = key.split(".")
    key = ".".join([*(module for module in modules if module not in _WRAPPER_NAMES), name])
    for pattern, replacement in _LEGACY_SPELLINGS:
        key = pattern.sub(replacement, key)
    return key


def _split_prefix(prefix: str) -> list[str]:
    return [part for part in prefix.split(".") if part]
