"""Hydra's sweep overrides as Optuna's distributions."""

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from runner.errors import UserError

from .base import values

_MOST_CHOICES = 10_000


def distribution(override: Override) -> BaseDistribution:
    """Choices are kept as the text of their overrides, so that lists and rules can be chosen."""
    sweep = override.value()
    try:
        if isinstance(sweep, IntervalSweep):
            log = "log" in sweep.tags
            if isinstance(sweep.start, int) and isinstance(sweep.end, int):
                return IntDistribution(sweep.start, sweep.end, log=log)
            return FloatDistribution(sweep.start or 0, sweep.end or 0, log=log)
        if isinstance(sweep, RangeSweep) and not sweep.shuffle:
            steps = sweep.range()
            if isinstance(steps, range) and steps:
                low, high = sorted((steps[0], steps[-1]))
                return IntDistribution(low, high, step=abs(steps.step))
    except ValueError as error:
        raise UserError(f"{override.input_line}: {error}") from error
    choices = values(override, _MOST_CHOICES + 1)
    if len(choices) > _MOST_CHOICES:
        raise UserError(f"{override.input_line}: over {_MOST_CHOICES:,} values. Use interval().")
    return CategoricalDistribution(choices)
