"""Each unit's size and divergence under each candidate.

Estimates rank all candidates. A few of those that the allocation is likely to want are then
probed: the model runs with only that unit changed, and the result corrects the estimates nearby.
"""

import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import attrs
import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ...compression.attach import Attached
from ...compression.calibration import Calibration
from ...compression.config import ModuleOptimizationConfig
from ...compression.inputs import Inputs, call
from ...compression.methods import Codec, Evidence, Need
from ...compression.plan import Site
from ...compression.shadow import latent, set_transform
from ...compression.stack import Stack
from ...errors import UserError
from ...progress import track
from ...workload import Workload
from .allocation import Option, front
from .divergence import Reference
from .estimates import Weight
from .store import Store
from .units import Unit, find_units

log = logging.getLogger(__name__)
Rules = Sequence[ModuleOptimizationConfig]

# The work that probing may take, in operations rather than seconds, so that it is reproducible.
_FLOPS_PER_PROBE, _FLOPS_IN_ALL = 3e10, 1.5e12
_MAX_BATCHES, _MAX_PROBES = 8, 8
# About where budgets put a whole model. At the optimum, a unit takes its share of the weights.
_USUAL_DIVERGENCE = 0.03
# Hessians are held for this many bytes at a time, or for the model's own bytes if that is more.
_WAVE_BYTES = 128 * 2**20
# A wider layer's Hessian would take over 256 MB, so it only gets candidates that need none.
_MAX_COLUMNS = 8192
_TINY = 1e-30


def measure(
    model: nn.Module, units: Sequence[Unit], rules: Rules, workload: Workload, store: Store
) -> list[list[Option]]:
    """Each unit's options, by ascending bytes. `model` is left as it was."""
    keys = {unit: ["sensitivity", unit.names, [r.as_dict() for r in rules]] for unit in units}
    with store.locked("sensitivity"):
        missing = [unit for unit in units if store.get(keys[unit]) is None]
        if len(missing) < len(units):
            log.info("Reusing the sensitivities of %d module(s)", len(units) - len(missing))
        if missing:
            log.info("Measuring %d module(s) under %d candidates", len(missing), len(rules))
            bench = _Bench(model, workload)
            for unit, weights in track(bench.calibrated(missing), "Measuring", len(missing)):
                options = bench.options(unit, weights, rules)
                weights.clear()
                store.put(keys[unit], [attrs.asdict(option) for option in options])
        return [[Option(**option) for option in store.get(keys[unit])] for unit in units]


class _Listener(Stack):
    """Has calibration collect a Hessian, with no method attached to the model."""

    def needs(self) -> set[Need]:
        return {"hessian"}


class _Bench:
    """The float model, with training batches to fit methods on and later ones to judge them."""

    def __init__(self, model: nn.Module, workload: Workload) -> None:
        train, calibration = workload.data.train, workload.calibration()
        assert train is not None and calibration is not None
        self._model, self._calibration, self._units = model, calibration, find_units(model)
        flops = _flops(model, next(iter(calibration)))
        count = min(max(int(_FLOPS_PER_PROBE // flops), 1), _MAX_BATCHES)
        self._held_out = list(
            map(workload.inputs, deque(train.head(calibration.count + count), count))
        )
        self._probes = _FLOPS_IN_ALL / (flops * count)
        self._reference = Reference(model, self._held_out, logits=_gives_logits(workload))
        self._curvatures = self._reference.curvatures(
            (self._parameter(sites), sites[0].layer.axis)
            for unit in self._units
            for sites in unit.weights
        )

    def _parameter(self, sites: Sequence[Site]) -> nn.Parameter:
        return latent(self._model.get_submodule(sites[0].module), sites[0].parameter)

    def calibrated(self, units: Sequence[Unit]) -> Iterator[tuple[Unit, list[Weight]]]:
        for wave in self._waves(units):
            listeners = {
                sites: Attached(_Listener(sites[0].layer, None, None), self._parameter(sites), seen)
                for unit in wave
                for sites in unit.weights
                if (seen := self._seen(sites))
            }
            fitting, judging = passes = [
                Calibration(self._model, batches, None)
                for batches in (self._calibration, self._held_out)
            ]
            for calibration in passes if listeners else ():
                calibration.survey(list(listeners.values()), list(listeners.values()))
            for unit in wave:
                weights = []
                for sites in unit.weights:
                    parameter, listener = self._parameter(sites), listeners.get(sites)
                    weights.append(
                        Weight(
                            parameter,
                            sites[0].layer,
                            self._curvatures.get(parameter),
                            fitting.take(listener) if listener else Evidence(),
                            judging.take(listener).hessian if listener else None,
                        )
                    )
                yield unit, weights

    def _seen(self, sites: Sequence[Site]) -> list[tuple[str, nn.Module, str]]:
        """The places of a weight whose inputs make a Hessian."""
        return [
            (site.module, self._model.get_submodule(site.module), site.parameter)
            for site in sites
            if site.layer.kind in ("linear", "convolution") and site.layer.columns <= _MAX_COLUMNS
        ]

    def _waves(self, units: Sequence[Unit]) -> Iterator[list[Unit]]:
        room = max(_WAVE_BYTES, sum(parameter.nbytes for parameter in self._model.parameters()))
        wave: list[Unit] = []
        held = 0
        for unit in units:
            size = sum(8 * s[0].layer.columns ** 2 for s in unit.weights if self._seen(s))
            if wave and held + size > room:
                yield wave
                wave, held = [], 0
            wave.append(unit)
            held += size
        yield wave

    def options(self, unit: Unit, weights: Sequence[Weight], candidates: Rules) -> list[Option]:
        rules = _usable(unit, weights, candidates)
        sizes, guesses = [], []
        for rule in rules:
            own_sizes, own_guesses = zip(*(w.estimate(rule) for w in weights), strict=True)
            sizes.append(sum(own_sizes))
            guesses.append(max(sum(own_guesses), _TINY))
        share = unit.count / sum(other.count for other in self._units)
        probes: dict[int, float] = {}
        for _ in range(min(max(int(self._probes * share), 1), _MAX_PROBES)):
            points = list(zip(sizes, _corrected(guesses, probes), strict=True))
            distances = {
                index: abs(math.log(points[index][1] / (share * _USUAL_DIVERGENCE)))
                for index in front(points)
                if index not in probes
            }
            if distances:
                index = min(distances, key=distances.__getitem__)
                sizes[index], probes[index] = self._probe(unit, weights, rules[index])
        divergences = _corrected(guesses, probes)
        # Estimates see weights only, so a rule that changes the inputs needs a probe of its own.
        for index, rule in enumerate(rules):
            if index not in probes and (codec := _codec(rule)) and codec.input_transform():
                sizes[index], probes[index] = self._probe(unit, weights, rule)
                divergences[index] = max(probes[index], divergences[index] / 2)
        options = [
            Option(rule=rule.as_dict(), bytes=size, divergence=value, probed=bool(probes.get(i)))
            for i, (rule, size, value) in enumerate(zip(rules, sizes, divergences, strict=True))
        ]
        options.append(
            Option(rule=None, bytes=sum(w.parameter.nbytes for w in weights), divergence=0.0)
        )
        return sorted(options, key=lambda option: option.bytes)

    def _probe(
        self, unit: Unit, weights: Sequence[Weight], rule: ModuleOptimizationConfig
    ) -> tuple[int, float]:
        """The real bytes, and the divergence with only this unit compressed."""
        total = 0
        with ExitStack() as undo:
            for weight in weights:
                size, values = weight.compressed(rule)
                total += size
                undo.callback(setattr, weight.parameter, "data", weight.parameter.data)
                weight.parameter.data = values
            codec = _codec(rule)
            for site in (site for sites in unit.weights for site in sites):
                if codec and not site.layer.hidden_input and (change := codec.input_transform()):
                    module = self._model.get_submodule(site.module)
                    change.progress = 1.0
                    change.register_forward_pre_hook(lambda own, args: own.observe(args[0]))
                    set_transform(module, change)
                    undo.callback(set_transform, module, None)
            return total, self._reference.divergence()


def _usable(unit: Unit, weights: Sequence[Weight], candidates: Rules) -> Rules:
    """The candidates as they serve this unit, each once."""
    rules: list[ModuleOptimizationConfig] = []
    blind = any(weight.evidence.hessian is None for weight in weights)
    for candidate in candidates:
        rule = unit.serving(candidate, lacking="hessian" if blind else None)
        if rule and rule not in rules:
            rules.append(rule)
    return rules


def _codec(rule: ModuleOptimizationConfig) -> Codec | None:
    return next((method for method in rule.methods.values() if isinstance(method, Codec)), None)


def _corrected(guesses: Sequence[float], probes: dict[int, float]) -> list[float]:
    """The probes, and the other guesses times the median ratio of probe to guess.

    A probe of zero means that the main output does not depend on the unit. The score still may,
    so the guesses stand.
    """
    ratios = [value / guesses[index] for index, value in probes.items() if value]
    ratio = float(np.median(ratios)) if ratios else 1.0
    return [probes.get(index) or guess * ratio for index, guess in enumerate(guesses)]


def _flops(model: nn.Module, batch: Inputs) -> int:
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        call(model, batch)
    return max(counter.get_total_flops(), 1)


def _gives_logits(workload: Workload) -> bool:
    try:
        return workload.info.kind != "regression"
    except UserError:  # A LightningModule's batches need not have targets.
        return False
