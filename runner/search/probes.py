"""Probe the float model: fit a method on some training batches, and judge it on later ones."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from runner.compression.attached.shadow import latent, set_transform
from runner.compression.attached.stack import Stack
from runner.compression.attached.weights import AttachedWeight
from runner.compression.calibration import Calibrator, layer_groups
from runner.compression.methods import CalibrationStats, Codec, Need
from runner.compression.recipe.config import ModuleOptimizationConfig
from runner.compression.recipe.ties import Site
from runner.compression.tensor.activations import InputTransform
from runner.compression.tensor.calls import Inputs, call, tensors
from runner.compression.tensor.on_demand import OnDemand, Spool
from runner.data.batches import Batches, FirstBatches
from runner.search.divergence import FloatReference
from runner.search.estimates import CalibratedWeight, codec_of
from runner.search.units import Unit, find_units
from runner.system.resources import return_freed_memory
from runner.workload.logits import OutputFormat

Rules = Sequence[ModuleOptimizationConfig]

# The work that probing may take, in operations rather than seconds, so that it is reproducible.
_FLOPS_PER_PROBE = 3e10
FLOPS_IN_ALL = 1.5e12
_MAX_BATCHES = 8
_MAX_PROBES = 8
_MAX_PROBES_IN_ALL = 96
# Hessians are held for this many bytes at a time, or for the model's own bytes if that is more.
_LAYER_GROUP_BYTES = 64 * 2**20
# A wider layer's Hessian would take over 256 MB, so it only gets candidates that need none.
_MAX_COLUMNS = 8192


@attrs.frozen(kw_only=True)
class ProbeData:
    """The data that sensitivities are measured on. The inputs are on the model's device.

    Attributes:
        calibration: the model's inputs for the first batches of `train`.
        inputs: turns a batch of `train` into the model's inputs.
        outputs: how the model's outputs are compared.
        scratch: a folder for what is too large to hold in memory.
    """

    train: Batches
    calibration: FirstBatches
    inputs: Callable[[Any], Inputs]
    outputs: OutputFormat
    scratch: Path | None = None


@attrs.frozen(eq=False)
class Change:
    """A unit under one rule: its real size, its weights' values and its inputs' transforms."""

    bytes: int
    values: list[tuple[nn.Parameter, Tensor]]
    transforms: dict[str, InputTransform | None]


class _HessianRequest(Stack):
    """A stack that makes calibration collect a Hessian, with no method attached to the model."""

    def needs(self) -> set[Need]:
        return {"hessian"}


class SensitivityProber:
    """Runs the model with a few units changed. It undoes each change and never copies the model."""

    def __init__(self, model: nn.Module, data: ProbeData, candidates: Rules) -> None:
        self._model = model
        self._calibration = data.calibration
        self._candidates = candidates
        self._scratch = data.scratch

        batch_flops = count_flops(model, next(iter(data.calibration)))
        probe_flops = batch_flops * _probe_batch_count(batch_flops)
        self._probes_in_all = min(FLOPS_IN_ALL / probe_flops, _MAX_PROBES_IN_ALL)
        self._held_out = held_out_batches(data, batch_flops)
        self._reference = FloatReference(model, self._held_out, data.outputs)

        units = find_units(model)
        self._weight_count = sum(unit.count for unit in units)
        weights = [sites for unit in units for sites in unit.weights]
        axes: dict[Tensor, int] = {self._parameter(sites): sites[0].layer.axis for sites in weights}
        self._curvatures = self._reference.curvatures(axes, data.scratch)
        # By the module's name and the codec's repr.
        self._input_observers: dict[tuple[str, str], InputTransform] = {}

    def weight_share(self, unit: Unit) -> float:
        """Return the unit's share of all the weights that can be compressed."""
        return unit.count / self._weight_count

    def probe_count(self, unit: Unit) -> int:
        """Return how many probes the unit's size earns it. That may be none."""
        return min(int(self._probes_in_all * self.weight_share(unit)), _MAX_PROBES)

    def calibrate(self, units: Sequence[Unit]) -> Iterator[tuple[Unit, list[CalibratedWeight]]]:
        """Yield each unit with its calibrated weights. Empty that list to free their Hessians."""
        model_bytes = sum(parameter.nbytes for parameter in self._model.parameters())
        max_bytes: float = max(_LAYER_GROUP_BYTES, model_bytes)
        if not any(map(_uses_hessians, self._candidates)):
            max_bytes = math.inf
        for layer_group in layer_groups(units, _hessian_bytes, max_bytes):
            yield from self._calibrate_group(layer_group)

    def change(
        self, unit: Unit, weights: Sequence[CalibratedWeight], rule: ModuleOptimizationConfig
    ) -> Change:
        """Compress a copy of the unit's whole weights."""
        total_bytes = 0
        values = []
        for weight in weights:
            size, compressed = weight.compressed(rule)
            total_bytes += size
            values.append((weight.parameter, compressed))
        transforms = {name: self._calibrated_transform(name, rule) for name in unit.names}
        return Change(total_bytes, values, transforms)

    def probe(self, changes: Sequence[Change]) -> float:
        """Measure the divergence with only these changes made."""
        with ExitStack() as undo:
            for change in changes:
                for parameter, values in change.values:
                    undo.callback(setattr, parameter, "data", parameter.data)
                    parameter.data = values
                for name, transform in change.transforms.items():
                    if transform:
                        module = self._model.get_submodule(name)
                        set_transform(module, transform)
                        undo.callback(set_transform, module, None)
            return self._reference.divergence()

    def _calibrate_group(
        self, units: Sequence[Unit]
    ) -> Iterator[tuple[Unit, list[CalibratedWeight]]]:
        """Measure two Hessians for each weight: one to fit methods on, and one to judge them."""
        requests = {}
        if any(map(_uses_hessians, self._candidates)):
            requests = self._hessian_requests(units)
        with self._observing_inputs(units):
            fitting = self._hessians(requests, self._calibration)
        judging = self._hessians(requests, self._held_out)

        def calibrated(sites: tuple[Site, ...]) -> CalibratedWeight:
            stats = CalibrationStats()
            if sites in fitting:
                stats = CalibrationStats(fitting[sites].load())
            parameter = self._parameter(sites)
            curvature = self._curvatures.get(parameter)
            layer = sites[0].layer
            return CalibratedWeight(parameter, layer, curvature, stats, judging.get(sites))

        for unit in units:
            return_freed_memory()
            yield unit, [calibrated(sites) for sites in unit.weights]

    def _hessians(
        self, requests: dict[tuple[Site, ...], AttachedWeight], batches: Iterable[Inputs]
    ) -> dict[tuple[Site, ...], OnDemand]:
        """Run the batches, and put each Hessian on disk until its turn comes."""
        return_freed_memory()
        requested = list(requests.values())
        calibrator = Calibrator(self._model, batches, None)
        calibrator.first_pass(requested, requested)
        spool = Spool(self._scratch)
        hessians = {}
        for sites, request in requests.items():
            hessian = calibrator.pop_stats(request).hessian
            if hessian is not None:
                hessians[sites] = spool.keep(hessian)
        return hessians

    def _hessian_requests(self, units: Sequence[Unit]) -> dict[tuple[Site, ...], AttachedWeight]:
        """Wrap each weight that can have a Hessian in the form that a `Calibrator` takes."""
        requests = {}
        for unit in units:
            for sites in unit.weights:
                observed = [
                    (site.module, self._model.get_submodule(site.module), site.parameter)
                    for site in sites
                    if _gives_hessian(site)
                ]
                if observed:
                    stack = _HessianRequest(sites[0].layer, None, None)
                    requests[sites] = AttachedWeight(stack, self._parameter(sites), observed)
        return requests

    @contextmanager
    def _observing_inputs(self, units: Sequence[Unit]) -> Iterator[None]:
        """Show each layer's inputs to the input transforms of all candidates."""
        with ExitStack() as undo:
            for unit in units:
                codecs = self._candidate_codecs(unit)
                names = {site.module for site in unit.sites if not site.layer.hidden_input}
                for name, key in product(names, codecs):
                    observer = codecs[key].input_transform()
                    if observer:
                        observer.to(self._parameter(unit.weights[0]).device)
                        self._input_observers[name, key] = observer
                        module = self._model.get_submodule(name)
                        hook = partial(_observe_input, observer)
                        undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def _candidate_codecs(self, unit: Unit) -> dict[str, Codec]:
        """Collect, by repr, each codec that the unit may get with or without a Hessian."""
        codecs = {}
        for candidate in self._candidates:
            for rule in (unit.adapt_rule(candidate), unit.adapt_rule(candidate, lacking="hessian")):
                if rule is None:
                    continue
                codec = codec_of(rule)
                if codec:
                    codecs[repr(codec)] = codec
        return codecs

    def _calibrated_transform(
        self, name: str, rule: ModuleOptimizationConfig
    ) -> InputTransform | None:
        """Build the transform that `rule` puts on this module's input, if there is one."""
        observer = self._input_observers.get((name, repr(codec_of(rule))))
        if observer is None:
            return None
        packed = observer.packed()
        if not packed:
            return None
        transform = InputTransform(packed)
        transform.progress = 1.0
        return transform

    def _parameter(self, sites: Sequence[Site]) -> nn.Parameter:
        return latent(self._model.get_submodule(sites[0].module), sites[0].parameter)


def held_out_batches(data: ProbeData, batch_flops: int, least: int = 1) -> list[Inputs]:
    """Return the inputs that a probe runs on: the training batches after those of calibration."""
    count = max(_probe_batch_count(batch_flops), least)
    last_batches = deque(data.train.head(data.calibration.count + count), maxlen=count)
    return [data.inputs(batch) for batch in last_batches]


def _probe_batch_count(batch_flops: int) -> int:
    return min(max(int(_FLOPS_PER_PROBE // batch_flops), 1), _MAX_BATCHES)


def count_flops(model: nn.Module, inputs: Inputs) -> int:
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        call(model, inputs)
    return max(counter.get_total_flops(), 1)


def _observe_input(observer: InputTransform, _: nn.Module, args: Any, kwargs: Any) -> None:
    x = tensors((args, kwargs))[0].detach()
    if x.is_nested:
        x = torch.cat(x.unbind())
    observer.observe(x)


def changes_inputs(rule: ModuleOptimizationConfig) -> bool:
    codec = codec_of(rule)
    return codec is not None and codec.input_transform() is not None


def _uses_hessians(rule: ModuleOptimizationConfig) -> bool:
    """A rule that changes inputs is always probed, so it needs no Hessian for an estimate."""
    is_fitted_on_one = any("hessian" in method.needs() for method in rule.methods.values())
    return is_fitted_on_one or not changes_inputs(rule)


def _gives_hessian(site: Site) -> bool:
    return site.layer.kind in ("linear", "convolution") and site.layer.columns <= _MAX_COLUMNS


def _hessian_bytes(unit: Unit) -> int:
    """Count a float32 Hessian for each of the unit's weights that has one."""
    total = 0
    for sites in unit.weights:
        if any(_gives_hessian(site) for site in sites):
            total += 4 * sites[0].layer.columns ** 2
    return total
