"""The timing loop, on a clock that only the runners and a mock GPU move."""

import pytest
import torch

from runner.compression.runtime import autotune, timing


class Clock:
    def __init__(self):
        self.now = 0.0
        self.calls = []

    def runner(self, name, seconds):
        def run():
            self.calls.append(name)
            self.now += seconds

        return run


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now)
    return clock


def test_runners_take_turns_after_a_warm_up_that_is_not_timed(clock):
    runners = {"a": clock.runner("a", 1), "b": clock.runner("b", 4)}
    latencies = timing.race(runners, threads=1, seconds=10)
    assert {name: latency.p99 for name, latency in latencies.items()} == {"a": 1000, "b": 4000}
    assert "".join(clock.calls) == "ab" + 5 * "aab"


def test_a_race_gives_milliseconds(clock):
    latencies = timing.race({"a": clock.runner("a", 0.125)}, threads=1)
    assert latencies == {"a": timing.Latency(125, 125, 125)}


def test_a_call_is_charged_for_its_own_gpu_work_only(clock, monkeypatch):
    queue = [100]

    def synchronize():
        clock.now += sum(queue)
        queue.clear()

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    runners = {"gpu": lambda: queue.append(2)}
    assert timing.race(runners, threads=1)["gpu"].p99 == 2000
    assert autotune.best_times(runners) == {"gpu": 2}


def test_a_far_slower_candidate_is_timed_twice_only(clock):
    seconds = {"reference": 1, "close": 2, "slow": 8}
    candidates = {name: clock.runner(name, time) for name, time in seconds.items()}
    assert autotune.best_times(candidates) == seconds
    assert [clock.calls.count(name) - 1 for name in seconds] == [3, 3, 2]
