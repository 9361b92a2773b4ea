"""Time callables against each other. Every timing in the product goes through `time_turn`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Self

import numpy as np
import torch
from attrs import frozen

from runner.system.clock import perf_counter

Runners = Mapping[str, Callable[[], object]]
# By runner, the seconds that each of its calls took in one round.
Round = dict[str, list[float]]

_ROUNDS = 5


@frozen
class Latency:
    """Percentiles of the time of one call, in milliseconds."""

    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self:
        return cls(*np.percentile(1000 * np.array(seconds), [50, 90, 99]).tolist())


@contextmanager
def inference(threads: int) -> Iterator[None]:
    """Turn gradients off and give torch `threads` threads, until the block ends."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_num_threads(before)


def time_call(run: Callable[[], object]) -> float:
    """Return the seconds that one call takes, including the work that it queues on a GPU."""
    uses_cuda = torch.cuda.is_initialized()
    if uses_cuda:
        torch.cuda.synchronize()
    start = perf_counter()
    run()
    if uses_cuda:
        torch.cuda.synchronize()
    return perf_counter() - start


def time_turn(run: Callable[[], object], seconds: float) -> list[float]:
    """Call `run` once, and again until `seconds` have passed. Return each call's seconds."""
    deadline = perf_counter() + seconds
    calls = [time_call(run)]
    while perf_counter() < deadline:
        calls.append(time_call(run))
    return calls


def time_round(runners: Runners, seconds: float = 0.0) -> Round:
    """Give each runner one turn."""
    return {name: time_turn(run, seconds) for name, run in runners.items()}


def race(runners: Runners, threads: int, seconds: float = 0.25) -> dict[str, Latency]:
    """Warm each runner up, then time it for about `seconds` in all.

    The runners take turns, so a slow moment of the machine hits all of them. For a speed-up that
    is shown to the user, see `speedup.compare`.
    """
    with inference(threads):
        for run in runners.values():
            run()
        rounds = [time_round(runners, seconds / _ROUNDS) for _ in range(_ROUNDS)]
    return {
        name: Latency.of([call for turns in rounds for call in turns[name]]) for name in runners
    }
