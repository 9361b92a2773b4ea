"""Racing callables against each other."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from attrs import frozen

_ROUNDS = 5


@frozen
class Latency:
    """Percentiles of the time of one call, in milliseconds."""

    p50: float
    p90: float
    p99: float


@contextmanager
def inference(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_num_threads(before)


def race(
    runners: Mapping[str, Callable[[], object]], threads: int, seconds: float = 0.25
) -> dict[str, Latency]:
    """Time each for about `seconds`, in turns, so that a slow moment of the machine hits all."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    with inference(threads):
        for run in runners.values():
            run()
        for _ in range(_ROUNDS):
            for name, run in runners.items():
                until, ended = time.perf_counter() + seconds / _ROUNDS, 0.0
                while ended < until:
                    started = time.perf_counter()
                    run()
                    ended = time.perf_counter()
                    times[name].append(1000 * (ended - started))
    return {
        name: Latency(*map(float, np.percentile(values, [50, 90, 99])))
        for name, values in times.items()
    }
