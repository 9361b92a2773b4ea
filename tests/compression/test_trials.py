"""The choice among options, against trying every combination."""

import itertools
import random

import pytest

from runner.compression.trials import Allowance, Option, choose


def random_options(seed):
    draw = random.Random(seed)
    return [
        [Option(divergence=0.0, time=1.0, bytes=0)]
        + [Option(divergence=draw.random(), time=draw.random(), bytes=0) for _ in range(3)]
        for _ in range(4)
    ]


def totals(options):
    return sum(one.divergence for one in options), sum(one.time for one in options) / 4


def chosen(options, **allowance):
    indices = choose(options, Allowance(**allowance), float_bytes=1)
    return [own[index] for own, index in zip(options, indices, strict=True)]


@pytest.mark.parametrize("seed", range(20))
def test_nothing_is_both_closer_and_faster_than_the_choice(seed):
    options = random_options(seed)
    divergence, time = totals(chosen(options, divergence=0.8, cost=9.0, max_divergence=9.0))
    assert divergence <= 0.8
    for others in itertools.product(*options):
        other_divergence, other_time = totals(others)
        assert other_divergence >= divergence or other_time >= time


@pytest.mark.parametrize("seed", range(20))
def test_the_cost_is_a_limit_unless_the_model_is_too_far_off(seed):
    options = random_options(seed)
    least_time = sum(min(one.time for one in own) for own in options) / 4
    _, time = totals(chosen(options, divergence=0.0, cost=0.1, max_divergence=9.0))
    assert time <= least_time + 0.1
    divergence, _ = totals(chosen(options, divergence=0.0, cost=0.0, max_divergence=0.5))
    assert divergence <= 0.5
