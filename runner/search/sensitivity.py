"""Measure each unit's size and divergence under each candidate.

Estimates rank all candidates. A few of those that the allocation is likely to want are then
probed: the model runs with only that unit changed, and the results correct the other estimates.
"""

import logging
import math
import statistics
from collections.abc import Sequence

import attrs
from torch import nn

from runner.compression.methods import Need
from runner.compression.recipe.config import ModuleOptimizationConfig
from runner.console.progress import track
from runner.runs.pareto import pareto_front
from runner.search.allocation import Option
from runner.search.cache import MeasurementCache
from runner.search.estimates import CalibratedWeight
from runner.search.probes import ProbeData, Rules, SensitivityProber, changes_inputs
from runner.search.units import Unit

log = logging.getLogger(__name__)
# About where budgets put a whole model. At the optimum, a unit takes its share of the weights.
_USUAL_DIVERGENCE = 0.03
# Estimates stay above zero, because they are divided by and their logarithm is taken.
_MIN_ESTIMATE = 1e-30


def measure(
    model: nn.Module,
    units: Sequence[Unit],
    rules: Rules,
    data: ProbeData,
    cache: MeasurementCache,
) -> list[list[Option]]:
    """Return each unit's options, by ascending bytes. `model` is left as it was."""
    candidates = [rule.as_dict() for rule in rules]
    keys = {unit: ["sensitivity", unit.names, candidates] for unit in units}
    with cache.locked("sensitivity"):
        missing = [unit for unit in units if cache.get(keys[unit]) is None]
        if len(missing) < len(units):
            log.info("Reusing the sensitivities of %d module(s)", len(units) - len(missing))
        if missing:
            log.info("Measuring %d module(s) under %d candidates", len(missing), len(rules))
            prober = SensitivityProber(model, data, rules)
            for unit, weights in track(prober.calibrate(missing), "Measuring", len(missing)):
                usable_rules = _usable_rules(unit, weights, rules)
                options = _measure_options(prober, unit, weights, usable_rules)
                weights.clear()  # Frees their Hessians.
                cache.put(keys[unit], [attrs.asdict(option) for option in options])
        return [[Option(**option) for option in cache.get(keys[unit])] for unit in units]


def _usable_rules(unit: Unit, weights: Sequence[CalibratedWeight], candidates: Rules) -> Rules:
    """Adapt the candidates to this unit, and drop those that can't serve it or come out equal."""
    lacking: Need | None = None
    if any(weight.stats.hessian is None for weight in weights):
        lacking = "hessian"
    rules: list[ModuleOptimizationConfig] = []
    for candidate in candidates:
        rule = unit.adapt_rule(candidate, lacking)
        if rule and rule not in rules:
            rules.append(rule)
    return rules


def _measure_options(
    prober: SensitivityProber, unit: Unit, weights: Sequence[CalibratedWeight], rules: Rules
) -> list[Option]:
    # 1. Estimate every rule, without running the model.
    sizes = []
    estimates = []
    for rule in rules:
        per_weight = [weight.estimate(rule) for weight in weights]
        sizes.append(sum(size for size, _ in per_weight))
        estimate = sum(divergence for _, divergence in per_weight)
        estimates.append(max(estimate, _MIN_ESTIMATE))

    # 2. Probe the rules that the allocation is most likely to want, and correct the others.
    changing_inputs = [index for index, rule in enumerate(rules) if changes_inputs(rule)]
    usual_divergence = prober.weight_share(unit) * _USUAL_DIVERGENCE
    probes: dict[int, float] = {}
    for _ in range(prober.probe_count(unit)):
        divergences = _corrected(estimates, probes)
        index = _next_probe(sizes, divergences, usual_divergence, {*probes, *changing_inputs})
        if index is None:
            break
        sizes[index], probes[index] = prober.probe(unit, weights, rules[index])
    divergences = _corrected(estimates, probes)

    # 3. Estimates see weights only, so a rule that changes the inputs needs a probe of its own.
    for index in changing_inputs:
        sizes[index], probes[index] = prober.probe(unit, weights, rules[index])
        if probes[index]:
            divergences[index] = probes[index]

    options = [
        Option(
            rule=rule.as_dict(),
            bytes=sizes[index],
            divergence=divergences[index],
            probed=bool(probes.get(index)),
        )
        for index, rule in enumerate(rules)
    ]
    float_bytes = sum(weight.parameter.nbytes for weight in weights)
    options.append(Option(rule=None, bytes=float_bytes, divergence=0.0))
    return sorted(options, key=lambda option: option.bytes)


def _next_probe(
    sizes: Sequence[int], divergences: Sequence[float], target: float, excluded: set[int]
) -> int | None:
    """Pick the rule on the Pareto front whose divergence is nearest to `target`, as a ratio."""

    def distance(index: int) -> float:
        return abs(math.log(divergences[index] / target))

    front = pareto_front(list(zip(sizes, divergences, strict=True)))
    remaining = [index for index in front if index not in excluded]
    return min(remaining, key=distance, default=None)


def _corrected(estimates: Sequence[float], probes: dict[int, float]) -> list[float]:
    """Return the probes, and the other estimates times the median ratio of probe to estimate.

    A probe of zero means that the main output does not depend on the unit. The score still may,
    so the estimates stand.
    """
    ratios = [value / estimates[index] for index, value in probes.items() if value]
    ratio = statistics.median(ratios) if ratios else 1.0
    return [probes.get(index) or estimate * ratio for index, estimate in enumerate(estimates)]
