"""Tighten and relax the allocation until the whole recipe keeps the budget.

The validation set only sets how much divergence is allowed. It never picks among a module's
options, so there is little of its noise that could be fitted.
"""

import math
from collections.abc import Callable, Sequence

import attrs

from runner.search.allocation import Allocator, Choice, OptionTable

# Once a recipe keeps the budget, no more than this many are built in all; or twice as many, while
# the nearest that does not keep it has over `_WIDE_GAP` times its divergence.
MAX_TRIALS = 10
_WIDE_GAP = 4.0
# A recipe that promises to gain less than this share is not built.
_MIN_GAIN = 0.01
# The share of the allowed drop to aim at, and the share that is close enough.
_TARGET_SHARE = 0.95
_CLOSE_SHARE = 0.88
# Trials within this factor in divergence are pooled to tell the trend of the drop.
_NEIGHBOUR_FACTOR = 2.0


@attrs.frozen(kw_only=True)
class Trial:
    """A whole recipe that was built. `drop` is infinite if its score is not a number.

    Attributes:
        margin: how much of the allowed drop it has to leave unspent, as its own is uncertain.
        speedup: of its file over the float model, if the two were raced. `layer_ms` is then the
            time of that whole file.
    """

    choice: Choice
    bytes: int
    val_score: float
    drop: float
    divergence: float
    margin: float = 0.0
    layer_ms: float | None = None
    speedup: float | None = None
    finetuned: bool = False


@attrs.frozen
class SearchResult:
    """`chosen` keeps the budget if `met`, and otherwise is the nearest to it."""

    trials: list[Trial]
    chosen: Trial
    met: bool


Attempt = Callable[[Choice], Trial]


def cautious_drop(trial: Trial, trials: Sequence[Trial]) -> float:
    """Return the trial's drop or, if it was lucky, the drop that its neighbours imply for it."""
    lowest = trial.divergence / _NEIGHBOUR_FACTOR
    highest = trial.divergence * _NEIGHBOUR_FACTOR
    neighbours = [
        other
        for other in trials
        if lowest <= other.divergence <= highest
        and math.isfinite(other.drop)
        and other.finetuned == trial.finetuned
    ]
    pooled_divergence = sum(other.divergence for other in neighbours)
    if pooled_divergence == 0:
        return trial.drop
    pooled_drop = sum(other.drop for other in neighbours)
    return max(trial.drop, trial.divergence / pooled_divergence * pooled_drop)


def within_drop(
    table: Allocator,
    attempt: Attempt,
    allowed: float,
    *,
    start: float,
    goal: str = "bytes",
    max_bytes: float = math.inf,
    most_trials: float = math.inf,
) -> SearchResult:
    """Find the least `goal` with a drop of at most `allowed`. Try the divergence `start` first.

    It ends after `most_trials` recipes, even if none of them keeps the budget.
    """
    search = _DropSearch(table, attempt, allowed, goal, max_bytes)
    limit: float | None = start
    while limit is not None and search.trial_count < most_trials:
        search.try_limit(limit)
        limit = search.next_limit()
    return search.result()


class _DropSearch:
    """Brackets the largest limit on the divergence whose recipe keeps the allowed drop."""

    def __init__(
        self, table: Allocator, attempt: Attempt, allowed: float, goal: str, max_bytes: float
    ) -> None:
        self._table = table
        self._attempt = attempt
        self._allowed = allowed
        self._goal = goal
        self._max_bytes = max_bytes
        self._most_exact = table.least("divergence", goal)
        # Above this divergence, a looser limit changes no choice.
        extremes = [table.least(quantity, "divergence") for quantity in (goal, "bytes")]
        self._loosest_limit = max(table.total(choice, "divergence") for choice in extremes)
        self._trials: dict[Choice, Trial] = {}
        self._trial_at: dict[float, Trial] = {}
        # What the last file held besides the units' weights.
        self._overhead_bytes = 0.0
        self._failures_in_a_row = 0

    @property
    def trial_count(self) -> int:
        return len(self._trials)

    def try_limit(self, limit: float) -> None:
        """Build and score the best recipe within a divergence of `limit`, unless it is known."""
        choice = self._allocate(limit)
        best = self._best_trial()
        if best and best.bytes <= self._max_bytes and not self._is_worth_building(choice, best):
            choice = best.choice
        if choice not in self._trials:
            trial = self._attempt(choice)
            self._trials[choice] = trial
            self._overhead_bytes = trial.bytes - self._table.total(choice, "bytes")
        self._trial_at[limit] = self._trials[choice]

    def next_limit(self) -> float | None:
        """Return the limit to try next, or None if the search is over."""
        passing = [limit for limit, trial in self._trial_at.items() if self._passes(trial)]
        low = max(passing, default=0.0)
        high = min((limit for limit in self._trial_at if limit > low), default=math.inf)
        if low == 0:
            if self._most_exact in self._trials:
                return None
            return self._tighten(high)
        self._failures_in_a_row = 0
        if self._is_finished(low, high):
            return None
        if math.isfinite(high):
            return self._interpolate(low, high)
        return self._relax(low)

    def result(self) -> SearchResult:
        most_exact = min(self._trials.values(), key=lambda trial: trial.divergence)
        chosen = self._best_trial() or self._trials.get(self._most_exact, most_exact)
        met = self._passes(chosen) and chosen.bytes <= self._max_bytes
        return SearchResult(list(self._trials.values()), chosen, met)

    def _drop(self, trial: Trial) -> float:
        return cautious_drop(trial, list(self._trials.values())) + trial.margin

    def _passes(self, trial: Trial) -> bool:
        return self._drop(trial) <= self._allowed

    def _best_trial(self) -> Trial | None:
        """Return the passing trial with the least goal. One whose file fits comes first."""

        def rank(trial: Trial) -> tuple[bool, float]:
            value: float = trial.bytes
            if self._goal != "bytes":
                # The table's times pool all races, so one lucky race does not decide.
                value = self._table.total(trial.choice, self._goal)
            return trial.bytes > self._max_bytes, value

        passing = [trial for trial in self._trials.values() if self._passes(trial)]
        return min(passing, key=rank, default=None)

    def _allocate(self, limit: float) -> Choice:
        table = self._table
        if self._goal != "bytes" and math.isfinite(self._max_bytes):
            weight_bytes = self._max_bytes - self._overhead_bytes
            fastest = table.best(self._goal, divergence=limit, bytes=weight_bytes)
            # The smallest recipe is the nearest, if no fast one fits.
            choice = fastest or table.best("bytes", divergence=limit)
            if choice:
                return choice
        return table.best(self._goal, divergence=limit) or self._most_exact

    def _is_worth_building(self, choice: Choice, best: Trial) -> bool:
        gain = self._table.total(best.choice, self._goal) - self._table.total(choice, self._goal)
        best_value: float = getattr(best, self._goal)
        return gain > _MIN_GAIN * best_value

    def _is_finished(self, low: float, high: float) -> bool:
        """Tell whether to stop, given the highest limit that passed and the lowest above it."""
        max_trials = MAX_TRIALS
        if high > _WIDE_GAP * low:
            max_trials *= 2
        if len(self._trials) >= max_trials:
            return True
        trial = self._trial_at[low]
        is_close = 0 < _CLOSE_SHARE * self._allowed <= self._drop(trial)
        # One trial alone may look close by bad luck.
        if is_close and len(self._trials) > 1 and trial.bytes <= self._max_bytes:
            return True
        return high < 1.1 * low or low >= self._loosest_limit

    def _tighten(self, high: float) -> float:
        """Step down from the lowest limit so far, while none has passed."""
        # The steps grow, so that a budget which nothing meets is soon found out.
        max_factor: float = 0.8 ** (2**self._failures_in_a_row)
        self._failures_in_a_row += 1
        trial = self._trial_at[high]
        factor = min(max(self._factor_to_target(trial), 1 / 16), max_factor)
        return max(min(high, trial.divergence) * factor, 1e-300)

    def _relax(self, low: float) -> float:
        """Step up from the highest limit so far, which has passed."""
        trial = self._trial_at[low]
        estimate = trial.divergence * self._factor_to_target(trial)
        return min(max(estimate, 1.3 * low), 8 * low)

    def _interpolate(self, low: float, high: float) -> float:
        """Find where the line between two limits reaches the target, but stay well inside them."""
        low_drop = self._drop(self._trial_at[low])
        high_drop = self._drop(self._trial_at[high])
        target = _TARGET_SHARE * self._allowed
        estimate = low + (high - low) * (target - low_drop) / (high_drop - low_drop)
        margin: float = (high / low) ** 0.2
        return min(max(estimate, low * margin), high / margin)

    def _factor_to_target(self, trial: Trial) -> float:
        """Estimate by what factor the divergence may change, if the drop changes with it."""
        drop = self._drop(trial)
        if drop > 0:
            return _TARGET_SHARE * self._allowed / drop
        return 1e9


def within_bytes(
    table: OptionTable, attempt: Attempt, max_bytes: int, *, overhead_bytes: float
) -> SearchResult:
    """Find the least divergence in a file of `max_bytes`.

    `overhead_bytes` is a first guess at the bytes that the file holds besides the units' weights.
    """
    trials: dict[Choice, Trial] = {}
    smallest = table.least("bytes", "divergence")
    best: Trial | None = None
    margin = 0.0
    while best is None or len(trials) < MAX_TRIALS:
        choice = table.best("divergence", bytes=max_bytes - overhead_bytes - margin) or smallest
        if best and table.total(choice, "divergence") >= (1 - 3 * _MIN_GAIN) * best.divergence:
            break
        if choice not in trials:
            trials[choice] = attempt(choice)
        trial = trials[choice]
        overhead_bytes = trial.bytes - table.total(choice, "bytes")
        if trial.bytes <= max_bytes:
            best = trial
        elif choice == smallest:
            break
        else:
            # The file came out too large, so the next one leaves more room.
            margin = 3 * margin + 0.001 * max_bytes
    chosen = best or trials[smallest]
    return SearchResult(list(trials.values()), chosen, met=best is not None)
