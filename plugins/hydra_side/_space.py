"""Turn Hydra's sweep overrides into Optuna's distributions, and draw a trial's values."""

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from optuna import Trial
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from runner.errors import UserError

from .base import sweep_values

# The distribution of each searched key.
Space = dict[str, BaseDistribution]
_MOST_CHOICES = 10_000


def distribution(override: Override) -> BaseDistribution:
    """Convert a sweep. Choices stay the text of their overrides, so lists and rules can be some."""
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
    choices = sweep_values(override, _MOST_CHOICES + 1)
    if len(choices) > _MOST_CHOICES:
        raise UserError(f"{override.input_line}: over {_MOST_CHOICES:,} values. Use interval().")
    return CategoricalDistribution(choices)


def trial_overrides(trial: Trial, space: Space) -> list[str]:
    """Write the trial's values as overrides.

    A kill can leave a trial with only some of its values. It keeps those, and gets the rest.
    """
    return [f"{key}={_suggest(trial, key, values)}" for key, values in space.items()]


def _suggest(trial: Trial, key: str, values: BaseDistribution) -> object:
    if isinstance(values, IntDistribution):
        return trial.suggest_int(key, values.low, values.high, step=values.step, log=values.log)
    if isinstance(values, FloatDistribution):
        return trial.suggest_float(key, values.low, values.high, log=values.log)
    assert isinstance(values, CategoricalDistribution)
    return trial.suggest_categorical(key, values.choices)
