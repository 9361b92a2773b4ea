"""Measure how much faster one callable is than another, and how sure that figure is.

The contestants take short turns. Each round gives one ratio, so a slow spell of the machine
reaches both sides of it. The speed-up is the median of those ratios.
"""

import math
import os
import statistics
import time
from collections.abc import Callable, Collection, Mapping

import attrs

from runner.compression.runtime import timing
from runner.system.clock import process_time

_TURN_SECONDS = 0.005
# With fewer rounds than this, not even the extremes bound a median with 95% confidence.
_LEAST_ROUNDS = 6
_MOST_ATTEMPTS = 3
# A race that has taken this many seconds is not run again.
_PATIENCE = 8.0
# A steady speed-up has an interval whose ends are within this factor of each other.
_STEADY_WIDTH = 1.1
# A call that takes this many times its CPU time was waiting for a core.
_WAITING = 1.15


@attrs.frozen(kw_only=True)
class Speed:
    """One contestant's latency, and its speed-up over the reference with a 95% interval."""

    latency: timing.Latency
    speedup: float
    interval: tuple[float, float]
    unsteady: bool


@attrs.frozen
class Standings:
    """`reference` names the fastest of the references, which all speed-ups are against."""

    reference: str
    speeds: dict[str, Speed]


@attrs.frozen
class Turn:
    """The time of each call in one turn, in seconds, and whether other programs delayed them."""

    calls: list[float]
    disturbed: bool = False

    @property
    def median(self) -> float:
        return statistics.median(self.calls)


def compare(
    contestants: Mapping[str, Callable[[], object]],
    references: Collection[str],
    threads: int,
    seconds: float = 0.25,
) -> Standings:
    """Time each contestant for about `seconds`, and again while any speed-up is unsteady."""
    turns: dict[str, list[Turn]] = {name: [] for name in contestants}
    deadline = time.perf_counter() + _PATIENCE
    with timing.inference(threads):
        for run in contestants.values():
            run()
        for _ in range(_MOST_ATTEMPTS):
            _add_rounds(contestants, turns, seconds)
            result = standings(turns, references)
            speeds = [speed for name, speed in result.speeds.items() if name not in references]
            if not any(speed.unsteady for speed in speeds) or time.perf_counter() > deadline:
                break
    return result


def standings(turns: Mapping[str, list[Turn]], references: Collection[str]) -> Standings:
    """Turn the raw times into speed-ups. Every contestant has one turn for each round."""
    latencies = {name: _latency(own) for name, own in turns.items()}
    reference = min(references, key=lambda name: latencies[name].p50)
    speeds = {name: _speed(turns[name], turns[reference], latencies[name]) for name in turns}
    return Standings(reference, speeds)


def median_interval(values: list[float]) -> tuple[float, float]:
    """Bound the median with 95% confidence, whatever the distribution (the sign test)."""
    ordered = sorted(values)
    count = len(ordered)
    left_out = 0
    tail = 1 + count
    while tail / 2**count <= 0.025:
        left_out += 1
        tail += math.comb(count, left_out + 1)
    return ordered[left_out], ordered[-1 - left_out]


def _add_rounds(
    contestants: Mapping[str, Callable[[], object]], turns: dict[str, list[Turn]], seconds: float
) -> None:
    names = list(contestants)
    deadline = time.perf_counter() + seconds * len(names)
    rounds = 0
    while rounds < _LEAST_ROUNDS or time.perf_counter() < deadline:
        for name in names:
            turns[name].append(_take_turn(contestants[name]))
        # No contestant always finds the caches as one and the same other has left them.
        names.reverse()
        rounds += 1


def _take_turn(run: Callable[[], object]) -> Turn:
    cpu_start = process_time()
    calls = timing.time_turn(run, _TURN_SECONDS)
    cpu_per_call = (process_time() - cpu_start) / len(calls)
    # Sharing a core lengthens long calls but not short ones, so it bends a ratio without widening
    # its interval. Windows counts CPU time too coarsely to tell.
    waited = os.name != "nt" and statistics.median(calls) > _WAITING * cpu_per_call
    return Turn(calls, waited)


def _latency(turns: list[Turn]) -> timing.Latency:
    undisturbed = [turn for turn in turns if not turn.disturbed]
    calls = [call for turn in undisturbed or turns for call in turn.calls]
    return timing.Latency.of(calls)


def _speed(own: list[Turn], reference: list[Turn], latency: timing.Latency) -> Speed:
    pairs = list(zip(own, reference, strict=True))
    undisturbed = [pair for pair in pairs if not any(turn.disturbed for turn in pair)]
    has_enough = len(undisturbed) >= _LEAST_ROUNDS
    if has_enough:
        pairs = undisturbed
    ratios = [theirs.median / ours.median for ours, theirs in pairs]
    low, high = median_interval(ratios)
    return Speed(
        latency=latency,
        speedup=statistics.median(ratios),
        interval=(low, high),
        unsteady=not has_enough or high > _STEADY_WIDTH * low,
    )
