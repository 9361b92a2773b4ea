"""Choose among implementations by timing them on the inputs that they really get."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from runner.compression.attached.shadow import input_of
from runner.compression.runtime import timing
from runner.errors import UserError

Forward = Callable[..., Any]
REFERENCE = "reference"
# A challenger has to be this much faster, so that noise does not pick one that is not.
_MARGIN = 0.9
# About how long the fastest candidate is timed for.
_SECONDS = 0.005
_MIN_ROUNDS = 3
_MAX_ROUNDS = 30
# Every candidate runs this many rounds before a slow one may be left out.
_FULL_ROUNDS = 2


def winner(seconds: Mapping[str, float]) -> str:
    """Name the fastest candidate if it clearly beats the reference, and else the reference."""
    fastest = min(seconds, key=seconds.__getitem__)
    if seconds[fastest] < _MARGIN * seconds[REFERENCE]:
        return fastest
    return REFERENCE


def best_times(candidates: timing.Runners) -> dict[str, float]:
    """Return the best time, in seconds, of each candidate that accepts the input."""
    best = dict.fromkeys(_warm_up(candidates), math.inf)
    for rounds_done in range(_MAX_ROUNDS):
        contenders = {name: candidates[name] for name in _contenders(best, rounds_done)}
        if not contenders:
            break
        for name, seconds in timing.time_round(contenders).items():
            best[name] = min(best[name], *seconds)
    return best


def _warm_up(candidates: timing.Runners) -> list[str]:
    """Call each candidate once, and name those that accept the input."""
    accepted = []
    for name, run in candidates.items():
        try:
            run()
        except UserError:
            # A kernel may refuse an input that the reference takes.
            if name == REFERENCE:
                raise
        else:
            accepted.append(name)
    return accepted


def _contenders(best: Mapping[str, float], rounds_done: int) -> list[str]:
    """Name the candidates that are worth another round: none once the winner is clear.

    This goes by best times and not by the clock, so a busy machine can't cut the rounds short.
    """
    if rounds_done < _FULL_ROUNDS:
        return list(best)
    fastest = min(best.values())
    if rounds_done >= _MIN_ROUNDS and rounds_done * fastest > _SECONDS:
        return []
    cutoff = max(3 * fastest, _SECONDS / rounds_done)
    contenders = [name for name in best if best[name] <= cutoff]
    if len(contenders) == 1:
        return []
    return contenders


class Race:
    """Calls the fastest of equivalent, stateless candidates, of which one is the REFERENCE.

    One row and a thousand have different winners, so each power of two in size is timed anew.

    Attributes:
        first: each candidate's seconds on the first input. Reports use these.
    """

    def __init__(self, candidates: Mapping[str, Forward]) -> None:
        self.candidates = dict(candidates)
        self.first: dict[str, float] | None = None
        self._winners: dict[tuple[int, torch.dtype], Forward] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the winner for this size and type of input. The first such call times them all."""
        x = input_of(args, kwargs)
        key = (x.numel().bit_length(), x.dtype)
        if key not in self._winners:
            calls = {name: partial(run, *args, **kwargs) for name, run in self.candidates.items()}
            seconds = best_times(calls)
            if self.first is None:
                self.first = seconds
            self._winners[key] = self.candidates[winner(seconds)]
        return self._winners[key](*args, **kwargs)
