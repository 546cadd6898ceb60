"""The types of the keys that name either a built-in component or a user's callable."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

from tune_harness.errors import format_suggestion

TORCH_OPTIMIZERS = (
    *("SGD", "Adam", "AdamW", "Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "LBFGS", "Muon", "NAdam"),
    *("RAdam", "RMSprop", "Rprop", "SparseAdam"),
)
"""The classes of `torch.optim`, which this package cannot import."""

_REFERENCE = r"^.+:[\w.]+$"


def is_reference(value: object) -> bool:
    """Return whether `value` has the form `file.py:callable` or `package.module:callable`."""
    return isinstance(value, str) and re.fullmatch(_REFERENCE, value) is not None


def _make_name_validator(names: Sequence[str]) -> BeforeValidator:
    """Return a validator that keeps a reference, and converts one of `names` to lower case."""
    keywords = [name.lower() for name in names]

    def validate_name(value: Any) -> str:
        if is_reference(value):
            return value
        if str(value).lower() in keywords:
            return str(value).lower()
        if not keywords:
            raise ValueError("must be file.py:callable or package.module:callable")
        suggestion = format_suggestion(value, keywords)
        raise ValueError(f"must be a built-in name, file.py:callable or package.module:callable. {suggestion}")

    return BeforeValidator(validate_name)


def _make_name_schema(names: Sequence[str]) -> WithJsonSchema:
    spellings = list(dict.fromkeys([*map(str.lower, names), *names]))
    return WithJsonSchema({"anyOf": [{"enum": spellings}, {"type": "string", "pattern": _REFERENCE}]})


_SCHEDULES = ("cosine", "multistep", "constant")

OptimizerName = Annotated[str, _make_name_validator(TORCH_OPTIMIZERS), _make_name_schema(TORCH_OPTIMIZERS)]
ScheduleName = Annotated[str, _make_name_validator(_SCHEDULES), _make_name_schema(_SCHEDULES)]
LossName = Annotated[str, _make_name_validator(()), _make_name_schema(())]
