"""Tightening and relaxing the allocation until the whole recipe keeps the budget.

The validation set only sets how much divergence is allowed. It never picks among a module's
options, so there is little of its noise that could be fitted.
"""

import math
from collections.abc import Callable, Sequence

import attrs

from runner.search.allocation import Choice, OptionTable

# Once a recipe keeps the budget, no more than this many are built in all; or twice as many, while
# the nearest that does not keep it has over `_FAR` times its divergence.
MAX_TRIALS, _FAR = 10, 4.0
# A recipe that promises to gain less than this share is not built.
_WORTH = 0.01
# The share of the allowed drop to aim at, and the share that is close enough.
_AIM, _CLOSE = 0.95, 0.88
# Trials within this factor in divergence are pooled to tell the trend of the drop.
_NEAR = 2.0


@attrs.frozen(kw_only=True)
class Trial:
    """A whole recipe that was built. `drop` is infinite if its score is not a number."""

    choice: Choice
    bytes: int
    val_score: float
    drop: float
    divergence: float
    layer_ms: float | None = None


@attrs.frozen
class SearchResult:
    """`chosen` keeps the budget if `met`, and otherwise is the nearest to it."""

    trials: list[Trial]
    chosen: Trial
    met: bool


Attempt = Callable[[Choice], Trial]


def cautious_drop(trial: Trial, trials: Sequence[Trial]) -> float:
    """The trial's drop; or, if it was lucky, what its neighbours' drops imply for it."""
    near = [
        other
        for other in trials
        if trial.divergence / _NEAR <= other.divergence <= trial.divergence * _NEAR
        and math.isfinite(other.drop)
    ]
    if not (pooled := sum(other.divergence for other in near)):
        return trial.drop
    return max(trial.drop, trial.divergence / pooled * sum(other.drop for other in near))


def within_drop(
    table: OptionTable,
    attempt: Attempt,
    allowed: float,
    *,
    start: float,
    goal: str = "bytes",
    max_bytes: float = math.inf,
) -> SearchResult:
    """The least `goal` with a drop of at most `allowed`. `start` is the first divergence to try."""
    trials: dict[Choice, Trial] = {}
    levels: dict[float, Trial] = {}
    exact = table.least("divergence", goal)
    loosest = max(table.total(table.least(n, "divergence"), "divergence") for n in (goal, "bytes"))
    level, rest, descents = start, 0.0, 0

    def drop(trial: Trial) -> float:
        return cautious_drop(trial, list(trials.values()))

    def best() -> Trial | None:
        holding = (trial for trial in trials.values() if drop(trial) <= allowed)
        return min(holding, key=lambda t: (t.bytes > max_bytes, getattr(t, goal)), default=None)

    while True:
        choice = None
        if goal != "bytes" and math.isfinite(max_bytes):
            # The smallest recipe is the nearest, if no fast one fits.
            choice = table.best(goal, divergence=level, bytes=max_bytes - rest)
            choice = choice or table.best("bytes", divergence=level)
        choice = choice or table.best(goal, divergence=level) or exact
        if (leader := best()) and leader.bytes <= max_bytes:
            saving = table.total(leader.choice, goal) - table.total(choice, goal)
            choice = choice if saving > _WORTH * getattr(leader, goal) else leader.choice
        if choice not in trials:
            trials[choice] = attempt(choice)
            rest = trials[choice].bytes - table.total(choice, "bytes")
        levels[level] = trials[choice]

        low = max((at for at, trial in levels.items() if drop(trial) <= allowed), default=0.0)
        high = min((at for at in levels if at > low), default=math.inf)
        if not low:
            if exact in trials:
                break
            # The strides grow, so that a budget which nothing meets is soon found out.
            most, descents = 0.8 ** (2**descents), descents + 1
            factor = _factor(drop(levels[high]), allowed)
            level = max(min(high, levels[high].divergence) * min(max(factor, 1 / 16), most), 1e-300)
            continue
        good, descents = levels[low], 0
        if len(trials) >= MAX_TRIALS * (2 if high > _FAR * low else 1):
            break
        # One trial alone may look close by bad luck.
        close = len(trials) > 1 and 0 < _CLOSE * allowed <= drop(good)
        if (close and good.bytes <= max_bytes) or high < 1.1 * low or low >= loosest:
            break
        if math.isfinite(high):
            level = _between(low, high, drop(good), drop(levels[high]), allowed)
        else:
            level = min(max(good.divergence * _factor(drop(good), allowed), 1.3 * low), 8 * low)
    chosen = best() or trials[exact]
    return SearchResult(
        list(trials.values()), chosen, drop(chosen) <= allowed and chosen.bytes <= max_bytes
    )


def _factor(drop: float, allowed: float) -> float:
    """By how much the divergence may grow, if the drop grows with it."""
    return _AIM * allowed / drop if drop > 0 else 1e9


def _between(low: float, high: float, low_drop: float, high_drop: float, allowed: float) -> float:
    """Where the line between two levels reaches the aim, but well inside them."""
    line = low + (high - low) * (_AIM * allowed - low_drop) / (high_drop - low_drop)
    margin: float = (high / low) ** 0.2
    return min(max(line, low * margin), high / margin)


def within_bytes(
    table: OptionTable, attempt: Attempt, max_bytes: int, *, rest: float
) -> SearchResult:
    """The least divergence in a file of `max_bytes`. `rest` is a guess at its other content."""
    trials: dict[Choice, Trial] = {}
    smallest, best = table.least("bytes", "divergence"), None
    margin = 0.0
    while not (best and len(trials) >= MAX_TRIALS):
        choice = table.best("divergence", bytes=max_bytes - rest - margin) or smallest
        if best and table.total(choice, "divergence") >= (1 - 3 * _WORTH) * best.divergence:
            break
        if choice not in trials:
            trials[choice] = attempt(choice)
        rest = trials[choice].bytes - table.total(choice, "bytes")
        if trials[choice].bytes <= max_bytes:
            best = trials[choice]
        elif choice == smallest:
            break
        else:
            margin = 3 * margin + 0.001 * max_bytes
    return SearchResult(list(trials.values()), best or trials[smallest], best is not None)
