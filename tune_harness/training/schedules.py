"""Learning-rate schedules over a list of rates, one for each parameter group.

Time is counted from 0, in epochs or in steps as the caller chooses. While `t < warmup` the multiplier is
`(t + 1) / warmup`, and at most 1.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from tune_harness.space.schema import Config, convert_to_epochs

Schedule = Callable[[int], list[float]]
"""Maps the time to each group's learning rate."""


def constant_schedule(rates: Sequence[float], warmup: float = 0) -> Schedule:
    """Return a schedule whose multiplier after warm-up is 1.

    Args:
        rates: The base learning rate of each group.
        warmup: The duration of the linear warm-up.
    """
    return _create_schedule(rates, warmup, lambda t: 1.0)


def cosine_schedule(rates: Sequence[float], total: int, warmup: float = 0) -> Schedule:
    """Return a schedule whose multiplier after warm-up is `0.5 * (1 + cos(pi * t / total))`.

    Args:
        rates: The base learning rate of each group.
        total: The duration of the training.
        warmup: The duration of the linear warm-up.
    """
    return _create_schedule(rates, warmup, lambda t: 0.5 * (1 + math.cos(math.pi * t / total)))


def multistep_schedule(
    rates: Sequence[float], milestones: Sequence[float], gammas: float | Sequence[float] = 0.1, warmup: float = 0
) -> Schedule:
    """Return a schedule whose multiplier after warm-up is the product of `gammas[j]` over all `milestones[j] <= t`.

    Args:
        rates: The base learning rate of each group.
        milestones: The times at which the rates drop.
        gammas: The factor at each milestone, or one for all.
        warmup: The duration of the linear warm-up.

    Raises:
        ValueError: `gammas` and `milestones` have different lengths.
    """
    factors = list(gammas) if isinstance(gammas, Sequence) else [gammas]
    if len(factors) == 1:
        factors *= len(milestones)
    drops = list(zip(milestones, factors, strict=True))
    return _create_schedule(rates, warmup, lambda t: math.prod(gamma for milestone, gamma in drops if milestone <= t))


def _create_multistep_schedule(config: Config, units_per_epoch: int, warmup: float) -> Schedule:
    spec = config.schedule
    milestones = [float(convert_to_epochs(value, config.epochs) * units_per_epoch) for value in spec.milestones]
    return multistep_schedule(config.rates, milestones, spec.gammas, warmup)


SCHEDULES: Mapping[str, Callable[[Config, int, float], Schedule]] = {
    "constant": lambda config, _, warmup: constant_schedule(config.rates, warmup),
    "cosine": lambda config, unit_count, warmup: cosine_schedule(config.rates, config.epochs * unit_count, warmup),
    "multistep": _create_multistep_schedule,
}
"""The factory of each built-in `schedule.name`. It gets the time units of an epoch, and those of the warm-up."""


def schedule_by_step(config: Config, steps_per_epoch: int, decay: Callable[[int], float] | None = None) -> Schedule:
    """Return the schedule of `config` as a function of the step, counted over all epochs.

    For a user's schedule, `decay` returns the multiplier after warm-up. Without it the multiplier is 1.
    """
    spec = config.schedule
    units_per_epoch = steps_per_epoch if spec.per == "step" else 1
    warmup = float(convert_to_epochs(spec.warmup_epochs, config.epochs) * units_per_epoch)
    if decay:
        schedule = _create_schedule(config.rates, warmup, decay)
    else:
        schedule = SCHEDULES.get(spec.name, SCHEDULES["constant"])(config, units_per_epoch, warmup)
    if spec.per == "step":
        return schedule
    return lambda step: schedule(step // steps_per_epoch)


def _create_schedule(rates: Sequence[float], warmup: float, decay: Callable[[int], float]) -> Schedule:
    def get_rates(t: int) -> list[float]:
        multiplier = min(1.0, (t + 1) / warmup) if t < warmup else decay(t)
        return [rate * multiplier for rate in rates]

    return get_rates
