"""Choose the way to search that suits the kind of budget."""

import math
from functools import partial

from runner.pipeline.stages.attempts import Attempts
from runner.pipeline.stages.search_finetuning import PlannedFinetuning
from runner.search.budget_search import SearchResult, within_bytes, within_drop
from runner.search.speed.strategy import Finetuner, search_speed
from runner.search.speed.table import TimedTable

# Fine-tuning moves the codes' entropy, and with it the file's size.
_ROOM_FOR_FINETUNING = 0.02
_LEAST_FIRST_DIVERGENCE = 1e-4


def spend_budget(
    attempts: Attempts,
    planned: PlannedFinetuning | None,
    *,
    is_fast: bool,
    other_bytes: float,
    is_finetuned_later: bool,
) -> SearchResult:
    """Try recipes until the best one within the budget is found.

    Args:
        other_bytes: a guess at what the file holds besides the weights that are chosen for.
    """
    budget = attempts.budget
    table = attempts.space.table
    # For a perplexity, the divergence is about the share by which it grows.
    share = (budget.max_drop or 0.0) / (abs(attempts.float_score) or 1.0)
    start = min(max(share, _LEAST_FIRST_DIVERGENCE), 1.0)

    if is_fast:
        assert isinstance(table, TimedTable) and attempts.races
        finetuner = None
        if planned:
            finetuned_attempt = partial(attempts, finetune=planned.config)
            finetuner = Finetuner(finetuned_attempt, planned.most_recipes)
        return search_speed(
            table,
            attempts,
            finetuner,
            budget,
            start=start,
            float_ms=attempts.races.float_time.ms,
            resolution=attempts.trials.resolution([attempts.float_score]),
        )

    if budget.max_drop is not None:
        goal = {"size": "bytes", "latency": "layer_ms"}[budget.minimize]
        max_bytes = budget.max_bytes or math.inf
        return within_drop(
            table, attempts, budget.max_drop, start=start, goal=goal, max_bytes=max_bytes
        )

    assert budget.max_bytes is not None
    options = attempts.space.options
    if is_finetuned_later:
        tighter = int(budget.max_bytes * (1 - _ROOM_FOR_FINETUNING))
        found = within_bytes(options, attempts, tighter, overhead_bytes=other_bytes)
        if found.met:
            return found
    return within_bytes(options, attempts, budget.max_bytes, overhead_bytes=other_bytes)
