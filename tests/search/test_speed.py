"""Costs, allocation and strategy for speed, on a made-up machine whose true times are known."""

import itertools
import math
import random

import attrs
import numpy as np
import pytest

from runner.search.allocation import Option
from runner.search.budget import RACE_MARGIN, Budget
from runner.search.budget_search import Trial
from runner.search.speed.cost_model import FLOAT, CostModel, Form, TimedFile, Work
from runner.search.speed.strategy import Finetuner, search_speed
from runner.search.speed.table import TimedTable, UnitOptions
from runner.search.speed.widths import Width

INT8 = Form("int8", 8, integer=True)
WHOLE = {"a": 64, "b": 128, "c": 256}
POSITIONS = np.array([400, 100, 25, 1])


def amounts(widths):
    """Four layers in a chain, with the three groups between them."""
    sizes = np.array([16, *(WHOLE | widths).values(), 10])
    weights = 9 * sizes[:-1] * sizes[1:]
    activations = POSITIONS * (sizes[:-1] + sizes[1:])
    tiled = POSITIONS * 9 * sizes[:-1] * 32 * np.ceil(sizes[1:] / 32)
    return np.stack([np.ones(4), POSITIONS * weights, tiled, weights, activations], axis=1)


def true_ms(widths, forms, int8_factor):
    """Unlike the typical prices, and the second layer's kernel is slow."""
    prices = np.array([0.004, 6e-8, 3e-8, 1e-7, 2e-6])
    factors = [[2, *[int8_factor] * 3, 1.5] if form == INT8 else [1] * 5 for form in forms]
    return 0.15 + float((amounts(widths) * factors) @ prices @ [1, 1.5, 1, 1])


def surveyed(int8_factor):
    half = {name: width // 2 for name, width in WHOLE.items()}
    shapes = [({}, (FLOAT,) * 4), (half, (FLOAT,) * 4), (half, (INT8,) * 4)]
    return CostModel(
        [TimedFile(Work(amounts(w), forms), true_ms(w, forms, int8_factor)) for w, forms in shapes]
    )


class Machine:
    """Builds trials: the drop is the divergence, and fine-tuning leaves `left` of it."""

    def __init__(self, int8_factor=0.6, left=0.2, noise=0.0, seed=0):
        self.int8_factor, self.left, self.noise = int8_factor, left, noise
        self.random = random.Random(seed)
        options = [
            Option(rule={"quantize": {}}, bytes=1, divergence=0.002),
            Option(rule=None, bytes=4, divergence=0.0),
        ]
        units = [UnitOptions(index=i, options=options, forms=[INT8, FLOAT]) for i in range(4)]
        groups = {
            name: [
                Width(width=whole * eighths // 8, divergence=weight * (8 / eighths - 1) ** 2)
                for eighths in range(1, 9)
            ]
            for (name, whole), weight in zip(WHOLE.items(), (0.02, 0.004, 0.001), strict=True)
        }
        self.table = TimedTable(units, groups, amounts, [FLOAT] * 4, surveyed(int8_factor))
        self.float_ms = true_ms({}, [FLOAT] * 4, 1)
        self.built = []

    def speedup(self, choice):
        forms = [(INT8, FLOAT)[index] for index in choice[:4]]
        return self.float_ms / true_ms(self.table.widths(choice), forms, self.int8_factor)

    def attempt(self, choice, finetuned=False):
        speedup = self.speedup(choice) * math.exp(self.random.gauss(0, self.noise))
        self.table.learn(choice, self.float_ms / speedup, self.noise)
        divergence = self.table.total(choice, "divergence")
        trial = Trial(
            choice=choice,
            bytes=1,
            val_score=0.0,
            drop=divergence * (self.left if finetuned else 1),
            divergence=divergence,
            layer_ms=self.float_ms / speedup,
            speedup=speedup,
            finetuned=finetuned,
        )
        self.built.append(trial)
        return trial

    def search(self, finetune=False, max_drop=None, min_speedup=None):
        budget = Budget(
            max_drop=max_drop, min_speedup=min_speedup, max_bytes=None, minimize="latency"
        )
        finetuned = Finetuner(lambda choice: self.attempt(choice, True), 3) if finetune else None
        return search_speed(
            self.table, self.attempt, finetuned, budget, start=0.01, float_ms=self.float_ms
        )

    def everything(self):
        """The true (divergence, speed-up) of every choice."""
        choices = itertools.product(*[range(2)] * 4, *[range(8)] * 3)
        return [(self.table.total(c, "divergence"), self.speedup(c)) for c in choices]


@pytest.fixture(scope="module")
def truth():
    return Machine().everything()


def fastest_within(truth, divergence):
    return max(speedup for own, speedup in truth if own <= divergence)


def test_three_files_predict_other_widths_and_each_race_corrects_them():
    costs = surveyed(0.6)
    for widths in ({"a": 16}, {"b": 24, "c": 200}, {"a": 8, "b": 16, "c": 32}):
        work = Work(amounts(widths), (FLOAT, INT8, INT8, FLOAT))
        real = true_ms(widths, work.forms, 0.6)
        assert costs.ms(work) == pytest.approx(real, rel=0.3)
        assert costs.with_file(TimedFile(work, real)).ms(work) == pytest.approx(real, rel=0.02)


def test_an_unsteady_race_counts_for_little():
    costs = surveyed(0.6)
    steady = costs.files[1]
    doubted = costs.with_file(TimedFile(steady.work, 2 * steady.ms, error=0.3))
    assert doubted.ms(steady.work) == pytest.approx(steady.ms, rel=0.02)


@pytest.mark.parametrize("max_drop", [0.003, 0.03, 0.2])
def test_the_file_within_a_drop_is_near_the_fastest_of_all(truth, max_drop):
    machine = Machine()
    found = machine.search(max_drop=max_drop)
    assert found.met and found.chosen.drop <= max_drop
    assert found.chosen.speedup >= 0.9 * fastest_within(truth, max_drop)
    assert len(machine.built) <= 6


@pytest.mark.parametrize(("min_speedup", "seed"), [(1.3, 0), (3, 1), (6, 2)])
def test_a_speed_is_reached_with_little_to_spare_although_races_are_noisy(truth, min_speedup, seed):
    machine = Machine(noise=0.015, seed=seed)
    found = machine.search(min_speedup=min_speedup)
    assert found.met and machine.speedup(found.chosen.choice) >= min_speedup
    least = min(own for own, speedup in truth if speedup >= 1.2 * min_speedup)
    assert found.chosen.divergence <= least and len(machine.built) <= 6


def test_a_speed_out_of_reach_ends_with_the_fastest_file(truth):
    machine = Machine()
    found = machine.search(min_speedup=100)
    assert not found.met and len(machine.built) <= 3
    assert found.chosen.speedup >= 0.97 * fastest_within(truth, math.inf)
    assert Machine().search(min_speedup=found.chosen.speedup / RACE_MARGIN).met


def test_a_drop_and_a_speed_must_both_hold():
    assert Machine().search(max_drop=0.03, min_speedup=2).met
    found = Machine().search(max_drop=0.003, min_speedup=4)
    assert not found.met and found.chosen.drop <= 0.003


def test_a_form_that_is_slower_on_this_machine_is_not_chosen():
    found = Machine(int8_factor=1.4).search(max_drop=0.03)
    assert found.chosen.choice[:4] == (1,) * 4 and found.chosen.speedup > 2


def test_a_lucky_race_does_not_make_a_wider_recipe_win():
    machine = Machine()

    def attempt(choice):
        trial = machine.attempt(choice)
        if len(machine.built) > 1:
            return trial
        return attrs.evolve(trial, layer_ms=trial.layer_ms / 10, speedup=10 * trial.speedup)

    budget = Budget(max_drop=0.2, max_bytes=None, minimize="latency")
    found = search_speed(machine.table, attempt, None, budget, start=0.01, float_ms=1)
    assert found.chosen.divergence > 5 * machine.built[0].divergence


def test_a_layer_that_got_no_kernel_goes_back_to_float():
    machine = Machine()
    fastest = machine.table.best("layer_ms", divergence=0.01)
    assert fastest[1] == 0
    in_float = (fastest[0], 1, *fastest[2:])
    machine.table.learn(fastest, machine.float_ms / machine.speedup(in_float), 0.0, unserved=[1])
    assert machine.table.best("layer_ms", divergence=0.01)[1] == 1


@pytest.mark.parametrize("misses", [0, 2, 99])
def test_a_miss_by_one_sample_does_not_rule_out_faster_recipes_but_is_never_chosen(truth, misses):
    """A sample is worth 0.007. The first few recipes lose two, and all others one."""
    machine = Machine()
    drops = {}

    def attempt(choice):
        trial = machine.attempt(choice)
        samples = (trial.divergence > 0.002) + (len(drops) < misses and trial.divergence > 0.002)
        drop = drops.setdefault(choice, 0.007 * samples + (trial.divergence > 0.1))
        return attrs.evolve(trial, drop=drop)

    budget = Budget(max_drop=0.01, max_bytes=None, minimize="latency")
    found = search_speed(
        machine.table, attempt, None, budget, start=0.01, float_ms=1, resolution=0.007
    )
    assert found.met and found.chosen.drop <= 0.01
    assert (found.chosen.divergence > 0.005) == (misses < 99)


def test_no_drop_at_all_gives_the_float_model():
    found = Machine().search(max_drop=0.0)
    assert found.met and found.chosen.choice == (1,) * 4 + (7,) * 3


@pytest.mark.parametrize("left", [0.05, 0.25, 0.6])
def test_what_fine_tuning_wins_back_is_spent_on_speed(truth, left):
    machine = Machine(left=left)
    found = machine.search(finetune=True, max_drop=0.01)
    assert found.met and found.chosen.finetuned and found.chosen.drop <= 0.01
    assert found.chosen.speedup >= 0.85 * fastest_within(truth, 0.01 / left)
    assert sum(trial.finetuned for trial in machine.built) <= 3


@pytest.mark.parametrize("budget", [{"max_drop": 0.01}, {"min_speedup": 3}], ids=str)
def test_fine_tuning_that_harms_is_left_out(budget):
    plain = Machine().search(**budget)
    found = Machine(left=30).search(finetune=True, **budget)
    assert found.met and not found.chosen.finetuned
    assert found.chosen.speedup == pytest.approx(plain.chosen.speedup, rel=0.1)
