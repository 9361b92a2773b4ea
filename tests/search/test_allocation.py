"""The solver against enumeration, and the walks against a made-up model whose truth is known."""

import itertools
import math
import random

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.search.allocation import Option, OptionTable
from runner.search.budget import Budget
from runner.search.budget_search import MAX_TRIALS, Trial, cautious_drop, within_bytes, within_drop

OPTION = st.builds(
    Option,
    rule=st.none(),
    bytes=st.integers(1, 10**7),
    divergence=st.integers(-9, 2).map(lambda power: 1.7**power * 10.0**power) | st.just(0.0),
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(OPTION, min_size=1, max_size=4), min_size=1, max_size=4), st.data())
def test_the_solver_finds_what_enumeration_finds(units, data):
    table = OptionTable(units)
    choices = list(itertools.product(*(range(len(unit)) for unit in units)))
    goal, limited = data.draw(st.permutations(["bytes", "divergence"]))
    limit = table.total(data.draw(st.sampled_from(choices)), limited) * 1.001
    allowed = [choice for choice in choices if table.total(choice, limited) <= limit]
    found = table.best(goal, **{limited: limit})
    assert table.total(found, limited) <= limit * (1 + 1e-6)
    assert table.total(found, goal) <= 1.002 * min(table.total(c, goal) for c in allowed)


def test_a_limit_that_nothing_keeps_has_no_answer():
    table = OptionTable([[Option(rule=None, bytes=60, divergence=0.0)]] * 2)
    assert table.best("divergence", bytes=100) is None
    assert table.best("divergence", bytes=-1) is None


def network(layers=6):
    """Each bit quarters a layer's divergence. Only 4 bits run faster than float."""
    return OptionTable(
        [
            [
                Option(
                    rule={},
                    bytes=125 * 2**layer * bits,
                    divergence=(bits < 32) * 3.0 ** (layer % 3) / 4**bits,
                    layer_ms=0.5 if bits == 4 else 1.0 + (bits < 32),
                )
                for bits in (*range(1, 9), 32)
            ]
            for layer in range(layers)
        ]
    )


def builder(table, drop, extra=lambda choice: 3000):
    def attempt(choice):
        attempt.built.append(choice)
        divergence = table.total(choice, "divergence")
        return Trial(
            choice=choice,
            bytes=int(table.total(choice, "bytes")) + extra(choice),
            val_score=0.0,
            drop=drop(divergence),
            divergence=divergence,
            layer_ms=table.total(choice, "layer_ms"),
        )

    attempt.built = []
    return attempt


@pytest.mark.parametrize("start", [1e-4, 0.02, 1.0])
@pytest.mark.parametrize(
    "drop",
    [lambda d: d / 2, lambda d: 12.5 * d**2, lambda d: 0.0 if d < 0.04 else math.inf],
    ids=["linear", "convex", "cliff"],
)
def test_the_walk_ends_near_the_best_recipe_in_few_trials(drop, start):
    table = network()
    attempt = builder(table, drop)
    walk = within_drop(table, attempt, 0.02, start=start)
    assert walk.met and walk.chosen.drop <= 0.02
    assert walk.chosen.bytes <= 1.05 * (
        table.total(table.best("bytes", divergence=0.04), "bytes") + 3000
    )
    assert len(set(attempt.built)) == len(attempt.built) <= MAX_TRIALS


def test_noise_near_the_budget_does_not_lead_far_past_it():
    table, true_drops = network(), []
    for seed in range(8):
        noise = random.Random(seed)
        attempt = builder(table, lambda d, noise=noise: d + noise.gauss(0, 0.008))
        true_drops.append(within_drop(table, attempt, 0.02, start=0.007).chosen.divergence)
    assert max(true_drops) < 1.5 * 0.02 and sum(true_drops) / 8 > 0.5 * 0.02


@pytest.mark.parametrize("seed", range(70, 75))
def test_a_late_rejection_does_not_lead_back_to_float(seed):
    """One sample exceeds the budget, and above 0.001 a recipe keeps it only by luck."""
    points = [(1000 + 100 * n, 0.02 * 0.92**n) for n in range(80)] + [(30_000, 0.0)]
    table = OptionTable([[Option(rule={}, bytes=b, divergence=d, layer_ms=1.0) for b, d in points]])
    noise = random.Random(seed)
    attempt = builder(table, lambda d: 0.007 * noise.choice([0, 1, 1, 2]) * (d > 0.001))
    walk = within_drop(table, attempt, 0.005, start=0.005)
    assert walk.met and walk.chosen.divergence > 0.001 / 4
    assert len(attempt.built) <= 2 * MAX_TRIALS


@pytest.mark.parametrize("confidence", [0.5, 0.9])
def test_the_true_drop_keeps_the_budget_as_often_as_promised(confidence):
    """Each validation set errs on its own, and half of that error is shared by all recipes."""
    points = [(1000 + 100 * n, 0.05 * 0.92**n) for n in range(60)] + [(30_000, 0.0)]
    table = OptionTable([[Option(rule={}, bytes=b, divergence=d, layer_ms=1.0) for b, d in points]])
    budget = Budget(max_drop=0.01, max_bytes=None, minimize="size")
    draw, noise, true_drops = random.Random(0).gauss, 0.003, []
    for _ in range(30):
        shared = draw(0, noise / 2**0.5)
        scored = builder(table, lambda d, shared=shared: d + shared + draw(0, noise / 2**0.5))

        def attempt(choice, scored=scored):
            return attrs.evolve(scored(choice), margin=budget.margin(noise, confidence))

        true_drops.append(within_drop(table, attempt, 0.01, start=0.01).chosen.divergence)
    kept = sum(drop <= 0.01 for drop in true_drops) / 30
    assert confidence - 0.05 <= kept <= confidence + 0.3
    assert sum(true_drops) / 30 > 0.5 * 0.01


def test_a_lucky_trial_is_judged_by_its_neighbours():
    trials = [
        Trial(choice=(), bytes=0, val_score=0.0, drop=drop, divergence=divergence)
        for divergence, drop in ((0.9, 0.02), (1.0, -0.01), (1.1, 0.02), (9.0, 0.9))
    ]
    assert cautious_drop(trials[1], trials) == pytest.approx(0.01)
    assert cautious_drop(trials[0], trials) == 0.02


def test_a_drop_that_float_exceeds_is_not_met():
    table = network()
    attempt = builder(table, lambda d: 0.021 + d)
    walk = within_drop(table, attempt, 0.02, start=0.02)
    assert not walk.met and walk.chosen.divergence == 0 and len(attempt.built) <= MAX_TRIALS
    assert within_drop(table, attempt, walk.chosen.drop, start=0.02).met


def test_no_drop_at_all_ends_in_float_and_any_drop_in_the_smallest():
    table = network()
    assert within_drop(table, builder(table, float), 0, start=1e-4).chosen.choice == (8,) * 6
    assert within_drop(table, builder(table, float), 99, start=1.0).chosen.choice == (0,) * 6


def test_latency_takes_the_fast_form_and_gives_way_to_bytes():
    table = network()
    fast = within_drop(table, builder(table, float), 1.0, start=1.0, goal="layer_ms")
    assert fast.chosen.choice == (3,) * 6
    limit = fast.chosen.bytes - 3000
    small = within_drop(table, builder(table, float), 1, start=1, goal="layer_ms", max_bytes=limit)
    assert small.met and small.chosen.bytes <= limit and small.chosen.layer_ms == 4.5


@pytest.mark.parametrize("limit", [11_000, 20_000, 47_000, 300_000])
@pytest.mark.parametrize("guess", [0, 9000])
def test_the_real_size_fits_although_predictions_are_off(limit, guess):
    table = network()
    attempt = builder(table, float, lambda choice: 3000 + sum(choice) * 37 % 200)
    walk = within_bytes(table, attempt, limit, overhead_bytes=guess)
    assert walk.met and walk.chosen.bytes <= limit
    safe = table.best("divergence", bytes=max(0.98 * limit - 3200, 7875))
    assert walk.chosen.divergence <= 1.05 * table.total(safe, "divergence")


def test_too_few_bytes_give_the_smallest_file():
    table = network()
    walk = within_bytes(table, builder(table, float), 10_000, overhead_bytes=0)
    assert not walk.met and walk.chosen.bytes == 125 * 63 + 3000
    assert within_bytes(table, builder(table, float), walk.chosen.bytes, overhead_bytes=0).met
