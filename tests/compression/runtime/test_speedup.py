"""Paired speed-ups, on a clock that only the contestants move."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from runner.compression.runtime import speedup, timing


@pytest.fixture
def machine(monkeypatch):
    """`work(seconds, waiting)` makes a contestant whose calls take these times in turn."""
    clock = SimpleNamespace(wall=0.0, cpu=0.0, slowness=lambda: 1.0)

    def work(seconds, waiting=(0.0,)):
        times = zip(itertools.cycle(seconds), itertools.cycle(waiting))

        def run():
            busy, idle = next(times)
            busy *= clock.slowness()
            clock.cpu += busy
            clock.wall += busy + idle

        return run

    fake = SimpleNamespace(perf_counter=lambda: clock.wall)
    monkeypatch.setattr(timing, "perf_counter", fake.perf_counter)
    monkeypatch.setattr(speedup, "time", fake)
    monkeypatch.setattr(speedup, "process_time", lambda: clock.cpu)
    clock.work = work
    return clock


def test_the_speedup_is_over_the_fastest_reference_and_outlasts_a_slow_spell(machine):
    machine.slowness = lambda: 3.0 if machine.wall > 0.3 else 1.0
    contestants = {
        "a": machine.work([0.004]),
        "b": machine.work([0.002]),
        "c": machine.work([0.001]),
    }
    standings = speedup.compare(contestants, ["a", "b"], threads=1)
    speed = standings.speeds["c"]
    assert standings.reference == "b"
    assert (speed.speedup, speed.unsteady) == (pytest.approx(2), False)
    assert machine.wall < 1


def test_calls_that_waited_for_a_core_are_left_out(machine):
    contestants = {"float": machine.work([0.06], [0.06, 0.06, 0]), "ours": machine.work([0.03])}
    speed = speedup.compare(contestants, ["float"], threads=1).speeds["ours"]
    assert (speed.speedup, speed.unsteady) == (pytest.approx(2), False)


@pytest.mark.parametrize(("seconds", "waiting"), [([0.06], [0.06]), ([0.04, 0.08], [0])])
def test_a_race_that_stays_unsteady_is_timed_again_and_flagged(machine, seconds, waiting):
    contestants = {"float": machine.work(seconds, waiting), "ours": machine.work([0.03])}
    assert speedup.compare(contestants, ["float"], threads=1).speeds["ours"].unsteady
    assert machine.wall > 1.5


def test_a_long_race_is_not_timed_again(machine):
    contestants = {"float": machine.work([1.0, 2.0]), "ours": machine.work([1.0])}
    assert speedup.compare(contestants, ["float"], threads=1).speeds["ours"].unsteady
    assert machine.wall < 20, "a call to warm up and six rounds take 17 s"


@pytest.mark.parametrize("count", [6, 7, 9, 20, 101, 1500])
def test_the_interval_is_the_sign_tests(count):
    values = np.random.default_rng(count).normal(size=count)
    expected = stats.quantile_test(values).confidence_interval(0.95)
    assert speedup.median_interval(values.tolist()) == (expected.low, expected.high)
