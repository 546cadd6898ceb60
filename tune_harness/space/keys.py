"""Dotted keys, such as `optimizer.betas.0`."""


def join_key(parent: str, name: object) -> str:
    """Return the key of `name` under `parent`, which is "" at the top level."""
    return f"{parent}.{name}" if parent else str(name)


def is_under(key: str, *parents: str) -> bool:
    """Return whether `key` is one of `parents` or a descendant of one."""
    return any(f"{key}.".startswith(f"{parent}.") for parent in parents)


def has_overlap(first: str, second: str) -> bool:
    """Return whether two keys are equal or one contains the other."""
    return is_under(first, second) or is_under(second, first)
