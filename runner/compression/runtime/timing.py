"""Time callables against each other. Every timing in the product goes through `time_round`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter

import numpy as np
import torch
from attrs import frozen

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


def time_round(runners: Runners, seconds: float = 0.0) -> Round:
    """Give each runner one turn: call it once, and again until `seconds` have passed."""
    samples: Round = {}
    for name, run in runners.items():
        deadline = perf_counter() + seconds
        samples[name] = [time_call(run)]
        while perf_counter() < deadline:
            samples[name].append(time_call(run))
    return samples


def time_rounds(runners: Runners, threads: int, seconds: float) -> list[Round]:
    """Warm each runner up, then time it for about `seconds` in all, spread over several rounds.

    The runners take turns, so a slow moment of the machine hits all of them, and the samples of
    one round can be compared in pairs.
    """
    with inference(threads):
        for run in runners.values():
            run()
        return [time_round(runners, seconds / _ROUNDS) for _ in range(_ROUNDS)]


def race(
    runners: Mapping[str, Callable[[], object]], threads: int, seconds: float = 0.25
) -> dict[str, Latency]:
    """Time the runners in turns, each for about `seconds`, and return their latencies."""
    rounds = time_rounds(runners, threads, seconds)
    latencies = {}
    for name in runners:
        milliseconds = 1000 * np.concatenate([samples[name] for samples in rounds])
        p50, p90, p99 = np.percentile(milliseconds, [50, 90, 99]).tolist()
        latencies[name] = Latency(p50, p90, p99)
    return latencies
