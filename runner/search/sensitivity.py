"""Each unit's size and divergence under each candidate.

Estimates rank all candidates. A few of those that the allocation is likely to want are then
probed: the model runs with only that unit changed, and the results correct the other estimates.
"""

import logging
import math
import statistics
from collections.abc import Sequence

import attrs
from torch import nn

from runner.compression.recipe.config import ModuleOptimizationConfig
from runner.console.progress import track
from runner.search.allocation import Option, front
from runner.search.cache import MeasurementCache
from runner.search.estimates import Weight, codec_of
from runner.search.probes import ProbeData, Rules, SensitivityProber
from runner.search.units import Unit

log = logging.getLogger(__name__)
# About where budgets put a whole model. At the optimum, a unit takes its share of the weights.
_USUAL_DIVERGENCE = 0.03
_TINY = 1e-30


def measure(
    model: nn.Module,
    units: Sequence[Unit],
    rules: Rules,
    data: ProbeData,
    store: MeasurementCache,
) -> list[list[Option]]:
    """Each unit's options, by ascending bytes. `model` is left as it was."""
    keys = {unit: ["sensitivity", unit.names, [r.as_dict() for r in rules]] for unit in units}
    with store.locked("sensitivity"):
        missing = [unit for unit in units if store.get(keys[unit]) is None]
        if len(missing) < len(units):
            log.info("Reusing the sensitivities of %d module(s)", len(units) - len(missing))
        if missing:
            log.info("Measuring %d module(s) under %d candidates", len(missing), len(rules))
            bench = SensitivityProber(model, data, rules)
            for unit, weights in track(bench.calibrated(missing), "Measuring", len(missing)):
                options = _options(bench, unit, weights, _usable(unit, weights, rules))
                weights.clear()
                store.put(keys[unit], [attrs.asdict(option) for option in options])
        return [[Option(**option) for option in store.get(keys[unit])] for unit in units]


def _usable(unit: Unit, weights: Sequence[Weight], candidates: Rules) -> Rules:
    """The candidates as they serve this unit, each once."""
    rules: list[ModuleOptimizationConfig] = []
    blind = any(weight.evidence.hessian is None for weight in weights)
    for candidate in candidates:
        rule = unit.serving(candidate, lacking="hessian" if blind else None)
        if rule and rule not in rules:
            rules.append(rule)
    return rules


def _options(
    bench: SensitivityProber, unit: Unit, weights: Sequence[Weight], rules: Rules
) -> list[Option]:
    sizes, guesses = [], []
    for rule in rules:
        own_sizes, own_guesses = zip(*(weight.estimate(rule) for weight in weights), strict=True)
        sizes.append(sum(own_sizes))
        guesses.append(max(sum(own_guesses), _TINY))

    # Estimates see weights only, so a rule that changes the inputs needs a probe of its own.
    with_inputs = [i for i, r in enumerate(rules) if (c := codec_of(r)) and c.input_transform()]
    usual = bench.share(unit) * _USUAL_DIVERGENCE
    probes: dict[int, float] = {}
    for _ in range(bench.probes_for(unit)):
        divergences = _corrected(guesses, probes)
        efficient = front(list(zip(sizes, divergences, strict=True)))
        distances = {
            index: abs(math.log(divergences[index] / usual))
            for index in efficient
            if index not in (*probes, *with_inputs)
        }
        if distances:
            index = min(distances, key=distances.__getitem__)
            sizes[index], probes[index] = bench.probe(unit, weights, rules[index])
    divergences = _corrected(guesses, probes)
    for index in with_inputs:
        sizes[index], probes[index] = bench.probe(unit, weights, rules[index])
        divergences[index] = probes[index] or divergences[index]

    options = [
        Option(rule=rule.as_dict(), bytes=size, divergence=value, probed=bool(probes.get(index)))
        for index, (rule, size, value) in enumerate(zip(rules, sizes, divergences, strict=True))
    ]
    plain = Option(rule=None, bytes=sum(w.parameter.nbytes for w in weights), divergence=0.0)
    return sorted([*options, plain], key=lambda option: option.bytes)


def _corrected(guesses: Sequence[float], probes: dict[int, float]) -> list[float]:
    """The probes, and the other guesses times the median ratio of probe to guess.

    A probe of zero means that the main output does not depend on the unit. The score still may,
    so the guesses stand.
    """
    ratios = [value / guesses[index] for index, value in probes.items() if value]
    ratio = statistics.median(ratios) if ratios else 1.0
    return [probes.get(index) or guess * ratio for index, guess in enumerate(guesses)]
