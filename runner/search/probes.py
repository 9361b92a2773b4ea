"""The float model, with training batches to fit methods on and later ones to judge them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import attrs
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from runner.compression.attached.shadow import latent, set_transform
from runner.compression.attached.stack import Stack
from runner.compression.attached.weights import AttachedWeight
from runner.compression.calibration import Calibrator
from runner.compression.methods import CalibrationStats, Need
from runner.compression.recipe.config import ModuleOptimizationConfig
from runner.compression.recipe.plan import Site
from runner.compression.tensor.activations import InputTransform
from runner.compression.tensor.calls import Inputs, call, tensors
from runner.data.batches import Batches, FirstBatches
from runner.search.divergence import Outputs, Reference
from runner.search.estimates import Weight, codec_of
from runner.search.units import Unit, find_units

Rules = Sequence[ModuleOptimizationConfig]

# The work that probing may take, in operations rather than seconds, so that it is reproducible.
_FLOPS_PER_PROBE, _FLOPS_IN_ALL = 3e10, 1.5e12
_MAX_BATCHES, _MAX_PROBES = 8, 8
# Hessians are held for this many bytes at a time, or for the model's own bytes if that is more.
_WAVE_BYTES = 128 * 2**20
# A wider layer's Hessian would take over 256 MB, so it only gets candidates that need none.
_MAX_COLUMNS = 8192


@attrs.frozen(kw_only=True)
class ProbeData:
    """The data that sensitivities are measured on.

    Attributes:
        calibration: the model's inputs for the first batches of `train`.
        inputs: turns a batch of `train` into the model's inputs.
        outputs: how the model's outputs are compared.
    """

    train: Batches
    calibration: FirstBatches
    inputs: Callable[[Any], Inputs]
    outputs: Outputs


class _Listener(Stack):
    """Has calibration collect a Hessian, with no method attached to the model."""

    def needs(self) -> set[Need]:
        return {"hessian"}


class SensitivityProber:
    """Changes the model only for the length of a probe, and never copies it."""

    def __init__(self, model: nn.Module, data: ProbeData, candidates: Rules) -> None:
        train, calibration = data.train, data.calibration
        self._model, self._calibration, self._candidates = model, calibration, candidates
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            call(model, next(iter(calibration)))
        flops = max(counter.get_total_flops(), 1)
        count = min(max(int(_FLOPS_PER_PROBE // flops), 1), _MAX_BATCHES)
        later = deque(train.head(calibration.count + count), count)
        self._held_out = [data.inputs(batch) for batch in later]
        self._probes = _FLOPS_IN_ALL / (flops * count)
        self._reference = Reference(model, self._held_out, data.outputs)
        units = find_units(model)
        self._weights = sum(unit.count for unit in units)
        self._curvatures = self._reference.curvatures(
            (self._parameter(sites), sites[0].layer.axis)
            for unit in units
            for sites in unit.weights
        )
        self._transforms: dict[tuple[str, str], InputTransform] = {}

    def share(self, unit: Unit) -> float:
        """Of all the weights that can be compressed."""
        return unit.count / self._weights

    def probes_for(self, unit: Unit) -> int:
        return min(max(int(self._probes * self.share(unit)), 1), _MAX_PROBES)

    def calibrated(self, units: Sequence[Unit]) -> Iterator[tuple[Unit, list[Weight]]]:
        """Each unit with its weights. Whoever empties that list frees their Hessians."""
        for wave in self._waves(units):
            listeners = {
                sites: AttachedWeight(
                    _Listener(sites[0].layer, None, None), self._parameter(sites), seen
                )
                for unit in wave
                for sites in unit.weights
                if (seen := self._seen(sites))
            }
            heard = list(listeners.values())
            fitting = Calibrator(self._model, self._calibration, None)
            with self._observing(wave):
                fitting.survey(heard, heard)
            judging = Calibrator(self._model, self._held_out, None)
            judging.survey(heard, heard)
            for unit in wave:
                weights = [
                    Weight(
                        self._parameter(sites),
                        sites[0].layer,
                        self._curvatures.get(self._parameter(sites)),
                        fitting.take(listeners[sites])
                        if sites in listeners
                        else CalibrationStats(),
                        judging.take(listeners[sites]).hessian if sites in listeners else None,
                    )
                    for sites in unit.weights
                ]
                yield unit, weights

    def probe(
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
            for name in unit.names:
                observer = self._transforms.get((name, repr(codec_of(rule))))
                if observer and (packed := observer.packed()):
                    module, transform = self._model.get_submodule(name), InputTransform(packed)
                    transform.progress = 1.0
                    set_transform(module, transform)
                    undo.callback(set_transform, module, None)
            return total, self._reference.divergence()

    @contextmanager
    def _observing(self, units: Sequence[Unit]) -> Iterator[None]:
        """Show each layer's inputs to the input transforms of all candidates."""

        def show(transform: InputTransform, _: nn.Module, args: Any, kwargs: Any) -> None:
            x = tensors((args, kwargs))[0].detach()
            transform.observe(torch.cat(x.unbind()) if x.is_nested else x)

        with ExitStack() as undo:
            for unit in units:
                needs: tuple[Need | None, ...] = (None, "hessian")
                rules = (unit.serving(rule, need) for rule in self._candidates for need in needs)
                codecs = {repr(c): c for rule in rules if rule and (c := codec_of(rule))}
                names = {s.module for ss in unit.weights for s in ss if not s.layer.hidden_input}
                for name, key in ((name, key) for name in names for key in codecs):
                    if transform := codecs[key].input_transform():
                        self._transforms[name, key] = transform
                        undo.enter_context(
                            self._model.get_submodule(name).register_forward_pre_hook(
                                partial(show, transform), with_kwargs=True
                            )
                        )
            yield

    def _parameter(self, sites: Sequence[Site]) -> nn.Parameter:
        return latent(self._model.get_submodule(sites[0].module), sites[0].parameter)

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
