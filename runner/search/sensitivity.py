"""Measure each unit's size and divergence under each candidate.

Estimates rank all candidates. A few of those that the allocation is likely to want are then
probed: the model runs with only that unit changed, and the results correct the other estimates.
A run takes longer the deeper the model is, so in a deep one neighbours share a probe. That bounds
the number of runs, and the time grows linearly with the depth.
"""

import logging
import math
import statistics
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import attrs
import numpy as np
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
_MAX_POOLS = 32


def measure(
    model: nn.Module,
    units: Sequence[Unit],
    rules: Rules,
    data: ProbeData,
    cache: MeasurementCache,
) -> list[list[Option]]:
    """Return each unit's options, by ascending bytes. `model` is left as it was."""
    candidates = [rule.as_dict() for rule in rules]
    pools = _pools(units)
    keys = {pool: ["sensitivities", [unit.names for unit in pool], candidates] for pool in pools}

    def stored_for(pool: tuple[Unit, ...]) -> Any:
        # The first release stored each unit alone. Its runs must arrive at the same recipe.
        released = [cache.get(["sensitivity", unit.names, candidates]) for unit in pool]
        return released if all(released) else cache.get(keys[pool])

    with cache.locked("sensitivity"):
        missing = [pool for pool in pools if stored_for(pool) is None]
        open_units = [unit for pool in missing for unit in pool]
        if len(open_units) < len(units):
            log.info("Reusing the sensitivities of %d module(s)", len(units) - len(open_units))
        if missing:
            log.info("Measuring %d module(s) under %d candidates", len(open_units), len(rules))
            prober = SensitivityProber(model, data, rules)
            calibrated = iter(track(prober.calibrate(open_units), "Measuring", len(open_units)))
            for pool in missing:
                measured = _measure_pool(prober, islice(calibrated, len(pool)), rules, len(pool))
                cache.put(keys[pool], [list(map(attrs.asdict, own)) for own in measured])
            next(calibrated, None)  # Ends the progress bar.
        stored = [own for pool in pools for own in stored_for(pool)]
    return [[Option(**option) for option in own] for own in stored]


def _pools(units: Sequence[Unit]) -> list[tuple[Unit, ...]]:
    """Divide the units into runs of neighbours. In a shallow model, each is alone."""
    size = max(math.ceil(len(units) / _MAX_POOLS), 1)
    return [tuple(units[start : start + size]) for start in range(0, len(units), size)]


@attrs.define(eq=False)
class _Measurements:
    """What is known of one unit under each of its rules.

    Attributes:
        target: the divergence near which the allocation is likely to choose.
        estimated_sizes: of a large weight, they come from a sample of its rows.
        true_sizes: by a rule's index, the bytes of the whole unit where it was compressed.
        probes: by a rule's index, the divergence from a run with only this unit changed.
        ratio: what the estimates have to be multiplied by.
    """

    rules: Rules
    estimated_sizes: list[int]
    estimates: list[float]
    float_bytes: int
    target: float
    true_sizes: dict[int, int] = attrs.field(factory=dict)
    probes: dict[int, float] = attrs.field(factory=dict)
    ratio: float = 1.0

    def divergences(self) -> list[float]:
        """Return the probes, and the other estimates as they are corrected.

        A probe of zero means that the main output does not depend on the unit. The score still
        may, so the estimate stands.
        """
        return [
            self.probes.get(index) or estimate * self._ratio_for(index)
            for index, estimate in enumerate(self.estimates)
        ]

    def sizes(self) -> list[int]:
        """Return the true sizes, and the others as their relatives' true sizes correct them."""
        sizes = []
        for index, estimate in enumerate(self.estimated_sizes):
            known = self._relatives(index, self.true_sizes)
            points = sorted((self.estimated_sizes[one], self.true_sizes[one]) for one in known)
            estimated, true = np.array([(0, 0), *points]).T
            corrected = estimate + round(np.interp(estimate, estimated, true - estimated))
            sizes.append(self.true_sizes.get(index, corrected))
        return sizes

    def _ratio_for(self, index: int) -> float:
        """The ratio drifts as a rule gets coarser, so two or more probed relatives tell it best."""
        known = [one for one in self._relatives(index, self.probes) if self.probes[one]]
        if len(known) < 2:
            return self.ratio
        points = sorted((self.estimates[one], self.probes[one]) for one in known)
        estimated, probed = np.log(points).T
        return math.exp(np.interp(math.log(self.estimates[index]), estimated, probed - estimated))

    def _relatives(self, index: int, others: Iterable[int]) -> list[int]:
        """Pick the rules that set the same keys as this one, such as all that give a `step`."""
        keys = _keys_of(self.rules[index])
        return [other for other in others if _keys_of(self.rules[other]) == keys]

    def next_probe(self) -> int | None:
        """Pick the rule on the Pareto front whose divergence is nearest to the target."""
        divergences = self.divergences()

        def distance(index: int) -> float:
            return abs(math.log(divergences[index] / self.target))

        remaining = [
            index
            for index in pareto_front(list(zip(self.sizes(), divergences, strict=True)))
            if index not in self.probes and not changes_inputs(self.rules[index])
        ]
        return min(remaining, key=distance, default=None)

    def correct_by_own_probes(self) -> None:
        ratios = [value / self.estimates[index] for index, value in self.probes.items() if value]
        self.ratio = statistics.median(ratios) if ratios else 1.0

    def options(self) -> list[Option]:
        sizes = self.sizes()
        options = [
            Option(
                rule=self.rules[index].as_dict(),
                bytes=sizes[index],
                divergence=divergence,
                probed=bool(self.probes.get(index)),
            )
            for index, divergence in enumerate(self.divergences())
        ]
        options.append(Option(rule=None, bytes=self.float_bytes, divergence=0.0))
        return sorted(options, key=lambda option: option.bytes)


def _keys_of(rule: ModuleOptimizationConfig) -> dict[str, set[str]]:
    return {name: set(settings) for name, settings in rule.as_dict().items()}


def _measure_pool(
    prober: SensitivityProber,
    calibrated: Iterable[tuple[Unit, list[CalibratedWeight]]],
    candidates: Rules,
    pool_size: int,
) -> list[list[Option]]:
    """Measure each unit. Those that get no probe of their own share one."""
    measured = []
    sharing: list[_Measurements] = []
    shared_changes = []
    shared_estimate = 0.0
    for unit, weights in calibrated:
        # 1. Estimate every rule, without running the model.
        own = _estimate(prober, unit, weights, _usable_rules(unit, weights, candidates))
        measured.append(own)

        # 2. Probe the rules that the allocation is most likely to want. Without a curvature an
        #    estimate has no scale, so it can't be added to others.
        count = prober.probe_count(unit)
        if pool_size == 1 or any(weight.curvature is None for weight in weights):
            count = max(count, 1)
        for _ in range(max(count, 1)):
            index = own.next_probe()
            if index is None:
                break
            change = prober.change(unit, weights, own.rules[index])
            own.true_sizes[index] = change.bytes
            if count:
                own.probes[index] = prober.probe([change])
                own.correct_by_own_probes()
            else:
                sharing.append(own)
                shared_changes.append(change)
                shared_estimate += own.estimates[index]
            del change

        # 3. Estimates see weights only, so a rule that changes the inputs needs its own probe.
        for index, rule in enumerate(own.rules):
            if changes_inputs(rule):
                change = prober.change(unit, weights, rule)
                own.true_sizes[index] = change.bytes
                own.probes[index] = prober.probe([change])
                del change
        weights.clear()  # Frees their Hessians.

    if sharing:
        ratio = prober.probe(shared_changes) / shared_estimate
        for own in sharing:
            own.ratio = ratio or 1.0
    return [own.options() for own in measured]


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


def _estimate(
    prober: SensitivityProber, unit: Unit, weights: Sequence[CalibratedWeight], rules: Rules
) -> _Measurements:
    sizes = []
    estimates = []
    for rule in rules:
        per_weight = [weight.estimate(rule) for weight in weights]
        sizes.append(sum(size for size, _ in per_weight))
        estimate = sum(divergence for _, divergence in per_weight)
        estimates.append(max(estimate, _MIN_ESTIMATE))
    return _Measurements(
        rules,
        sizes,
        estimates,
        float_bytes=sum(weight.parameter.nbytes for weight in weights),
        target=prober.weight_share(unit) * _USUAL_DIVERGENCE,
    )
