"""Decide which recipes a search for speed builds, for each kind of budget."""

import math

import attrs

from runner.search.allocation import Choice
from runner.search.budget import RACE_MARGIN, Budget
from runner.search.budget_search import Attempt, SearchResult, Trial, within_drop
from runner.search.speed.table import TimedTable

# A file that exceeds the speed by less than this is not traded for a more exact one.
_CLOSE_FACTOR = 1.1
_MOST_TRIALS = 6
# After a miss by one sample, so many recipes are tried, each with this share of the last one's
# divergence at most.
_MOST_NEIGHBOURS = 4
_NEIGHBOUR_FACTOR = 0.9
# The first guess: fine-tuning leaves a quarter of the drop. What it really leaves is measured.
_DROP_BEFORE_FINETUNING = 4.0
_MOST_TRIALS_BEFORE_FINETUNING = 4


@attrs.frozen
class Finetuner:
    """`attempt` fine-tunes a recipe before it checks it, and may do so for `most_trials`."""

    attempt: Attempt
    most_trials: int


def search_speed(
    table: TimedTable,
    attempt: Attempt,
    finetuner: Finetuner | None,
    budget: Budget,
    *,
    start: float,
    float_ms: float,
    resolution: float = 0.0,
) -> SearchResult:
    """Find the fastest file within the budget's drop, or else the most exact one at its speed.

    Args:
        start: the first guess at the divergence that the drop allows.
        resolution: what one validation sample is worth, in the score's units.
    """
    if budget.max_drop is None:
        assert budget.min_speedup is not None
        found = _fast_enough(table, attempt, budget.min_speedup, float_ms)
        if found.met and finetuner:
            return _finetuned_if_better(found, finetuner.attempt, budget.min_speedup)
        return found

    search = _DropBudget(table, budget.max_drop, resolution)
    if finetuner:
        found = search.counting_on_finetuning(attempt, finetuner, start)
    else:
        found = search.fastest(attempt, start)
    is_fast_enough = _speedup(found.chosen) >= (budget.min_speedup or 0)
    return attrs.evolve(found, met=found.met and is_fast_enough)


def _speedup(trial: Trial) -> float:
    return trial.speedup or 0.0


@attrs.frozen
class _DropBudget:
    table: TimedTable
    max_drop: float
    resolution: float

    def fastest(
        self, attempt: Attempt, start: float, most_trials: float = math.inf
    ) -> SearchResult:
        """Bracket the limit, but don't let a miss by one sample rule out all faster recipes.

        The recipe that is returned keeps `max_drop` itself all the same.
        """
        found = self._within(self.max_drop + self.resolution, attempt, start, most_trials)
        trials = {trial.choice: trial for trial in found.trials}
        highest = found.chosen.divergence

        def fastest_passing() -> Trial | None:
            near = [trial for trial in trials.values() if trial.divergence <= highest]
            passing = [trial for trial in near if trial.drop <= self.max_drop]
            return min(passing, key=self._pooled_ms, default=None)

        # Step down through the next slower recipes, as long as they could beat the best so far.
        chosen = fastest_passing()
        limit = highest
        while limit > 0 and len(trials) < min(len(found.trials) + _MOST_NEIGHBOURS, most_trials):
            choice = self.table.best("layer_ms", divergence=_NEIGHBOUR_FACTOR * limit)
            if choice is None:
                break
            limit = self.table.total(choice, "divergence")
            if chosen and limit <= chosen.divergence:
                break
            trials[choice] = attempt(choice)
            chosen = fastest_passing()

        if chosen:
            return SearchResult(list(trials.values()), chosen, met=True)
        if math.isfinite(most_trials):
            return SearchResult(list(trials.values()), found.chosen, met=False)
        strict = self._within(self.max_drop, attempt, limit or start)
        trials |= {trial.choice: trial for trial in strict.trials}
        return attrs.evolve(strict, trials=list(trials.values()))

    def counting_on_finetuning(
        self, attempt: Attempt, finetuner: Finetuner, start: float
    ) -> SearchResult:
        """Go past the budget without training, and let a few fine-tuned recipes show how far."""
        factor = _DROP_BEFORE_FINETUNING
        bold = self._within(
            factor * self.max_drop, attempt, factor * start, _MOST_TRIALS_BEFORE_FINETUNING
        )
        # A little more, so that rounding does not rule out that very recipe.
        bold_limit = 1.001 * bold.chosen.divergence or start
        finetuned = self.fastest(finetuner.attempt, bold_limit, finetuner.most_trials)
        searches = [finetuned]

        # Where fine-tuning wins little or nothing back, the best recipe may be one without it.
        if not finetuned.met or finetuned.chosen.divergence < bold_limit / factor:
            searches.append(self.fastest(attempt, bold_limit / factor))
        met = [search for search in searches if search.met]
        best = min(met, key=lambda search: self._pooled_ms(search.chosen), default=searches[-1])
        trials = dict.fromkeys(trial for search in (bold, *searches) for trial in search.trials)
        return attrs.evolve(best, trials=list(trials))

    def _pooled_ms(self, trial: Trial) -> float:
        """Return the time that all races imply. By it, a narrower recipe is never the slower."""
        return self.table.total(trial.choice, "layer_ms")

    def _within(
        self, drop: float, attempt: Attempt, start: float, most_trials: float = math.inf
    ) -> SearchResult:
        return within_drop(
            self.table, attempt, drop, start=start, goal="layer_ms", most_trials=most_trials
        )


def _fast_enough(
    table: TimedTable, attempt: Attempt, min_speedup: float, float_ms: float
) -> SearchResult:
    """Build what is predicted to be just fast enough. Each race corrects the next prediction."""
    trials: dict[Choice, Trial] = {}
    needed = RACE_MARGIN * min_speedup
    aim = 1.01 * needed
    while True:
        choice = table.closest_within(float_ms / aim)
        is_new = choice not in trials
        is_fastest = table.total(choice, "layer_ms") > float_ms / aim
        if is_new:
            trials[choice] = attempt(choice)
        passing = [trial for trial in trials.values() if _speedup(trial) >= needed]
        if passing:
            is_close = min(map(_speedup, passing)) < _CLOSE_FACTOR * needed
            if is_close or not is_new or len(trials) >= _MOST_TRIALS:
                break
            aim = 1.01 * needed
        elif is_fastest and not is_new:
            break
        elif len(trials) >= _MOST_TRIALS:
            aim *= 1.15  # So a speed that nothing reaches is soon found out.
        elif not is_new or len(trials) > 1:
            aim *= 1.02

    tried = list(trials.values())
    fast_enough = passing or [trial for trial in tried if _speedup(trial) >= min_speedup]
    if not fast_enough:
        return SearchResult(tried, max(tried, key=_speedup), met=False)
    chosen = min(fast_enough, key=lambda trial: (trial.drop, trial.divergence))
    return SearchResult(tried, chosen, met=True)


def _finetuned_if_better(
    found: SearchResult, finetuned_attempt: Attempt, min_speedup: float
) -> SearchResult:
    finetuned = finetuned_attempt(found.chosen.choice)
    chosen = found.chosen
    if finetuned.drop <= chosen.drop and _speedup(finetuned) >= min_speedup:
        chosen = finetuned
    return SearchResult([*found.trials, finetuned], chosen, met=True)
