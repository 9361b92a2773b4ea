"""Choosing among implementations by timing them on the inputs that they really get."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from runner.errors import UserError

Forward = Callable[..., Any]
REFERENCE = "reference"
# A challenger has to be this much faster, so that noise does not pick one that is not.
_MARGIN = 0.9
_SECONDS, _MIN_ROUNDS, _MAX_ROUNDS = 0.005, 3, 30


def winner(seconds: Mapping[str, float]) -> str:
    """The fastest candidate, if it clearly beats the reference."""
    best = min(seconds, key=seconds.__getitem__)
    return best if seconds[best] < _MARGIN * seconds[REFERENCE] else REFERENCE


def measure(candidates: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """Each candidate's best time in seconds, over interleaved rounds."""
    best: dict[str, float] = {}
    for name, run in candidates.items():
        try:
            run()
            best[name] = math.inf
        except UserError:  # a kernel that can't take this input; the reference may
            if name == REFERENCE:
                raise
    for done in range(_MAX_ROUNDS):
        # By best times, not by the clock: a busy machine must not cut the rounds short.
        hopeless = max(3 * min(best.values()), _SECONDS / done) if done else math.inf
        running = [name for name in best if best[name] <= hopeless]
        enough = done >= _MIN_ROUNDS and done * min(best.values()) > _SECONDS
        if enough or (done > 1 and len(running) == 1):
            break
        for name in running if done > 1 else best:
            best[name] = min(best[name], _time(candidates[name]))
    return best


def _time(run: Callable[[], Any]) -> float:
    cuda = torch.cuda.is_initialized()
    if cuda:
        torch.cuda.synchronize()
    start = perf_counter()
    run()
    if cuda:
        torch.cuda.synchronize()
    return perf_counter() - start


class Race:
    """Calls the fastest of equivalent, stateless candidates, of which one is the REFERENCE.

    One row and a thousand have different winners, so each power of two in size is timed anew.

    Attributes:
        first: the times on the first input, which reports go by.
    """

    def __init__(self, candidates: Mapping[str, Forward]) -> None:
        self.candidates = dict(candidates)
        self.first: dict[str, float] | None = None
        self._winners: dict[tuple[int, torch.dtype], Forward] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else next(v for v in kwargs.values() if isinstance(v, Tensor))
        size = x.numel().bit_length(), x.dtype
        run = self._winners.get(size)
        if run is None:
            seconds = measure(
                {name: partial(run, *args, **kwargs) for name, run in self.candidates.items()}
            )
            self.first = self.first or seconds
            run = self._winners[size] = self.candidates[winner(seconds)]
        return run(*args, **kwargs)
