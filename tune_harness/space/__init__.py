"""The space file: its schema, its domains and overrides. Imports neither torch nor Ray."""

from tune_harness.space.domains import Choice, Domain, Params, Range
from tune_harness.space.kinds import CommandConfig, ObjectiveConfig, format_command, validate_config
from tune_harness.space.schema import BaseConfig, Config, Constraint
from tune_harness.space.space import Space
from tune_harness.space.trial_params import build_trial_params
from tune_harness.space.variants import ModelVariant

__all__ = [
    "BaseConfig",
    "Choice",
    "CommandConfig",
    "Config",
    "Constraint",
    "Domain",
    "ModelVariant",
    "ObjectiveConfig",
    "Params",
    "Range",
    "Space",
    "build_trial_params",
    "format_command",
    "validate_config",
]
