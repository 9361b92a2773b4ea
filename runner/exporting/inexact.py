"""Ask exporters, before any work, what of a plan their formats can't hold, or not exactly."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Literal

import attrs
import torch
from torch import nn

from runner import registry
from runner.compression.attached.stack import Stack
from runner.compression.methods import CalibrationStats, Codec, Pruner
from runner.compression.recipe.plan import Plan, WeightPlan
from runner.compression.tensor.layers import Layer
from runner.compression.tensor.packed import PackedInput, PackedWeight
from runner.errors import UserError
from runner.exporting.contract import Exporter

# A weight's form shows on this many rows, and fitting more would make a plan slow.
_STAND_IN_ROWS = 16


def refuse_unsupported(
    model: nn.Module, plan: Plan, exporters: Mapping[str, Exporter], *, may_slim: bool
) -> None:
    """Refuse a plan that one of the exporters can't write, and name those that can."""
    if not any(map(_may_refuse, exporters.values())):
        return
    weights: dict[str, tuple[Layer, PackedWeight]] = {}
    for target in plan.targets:
        weight = stand_in(target)
        weights |= {site.module: (site.layer, weight) for site in target.sites}

    def reason_of(exporter: Exporter) -> str | None:
        if may_slim and not exporter.traces:
            return "it describes the model by its config, which knows nothing of removed channels"
        return exporter.unsupported_reason(model, weights)

    for name, exporter in exporters.items():
        reason = reason_of(exporter)
        if reason is None:
            continue
        able = []
        for other in registry.exporters.names():
            with suppress(UserError):  # Its library is not installed.
                if reason_of(registry.exporters.get(other)()) is None:
                    able.append(other)
        raise UserError(
            f"exporters: {name} can't hold this model: {reason}. These can: {', '.join(able)}."
        )


def _may_refuse(exporter: Exporter) -> bool:
    has_own_reasons = type(exporter).unsupported_reason is not Exporter.unsupported_reason
    return has_own_reasons or not exporter.traces


def layer_reasons(
    plan: Plan, exporters: Iterable[Exporter], hook: Literal["inexact_reason", "no_kernel_reason"]
) -> dict[str, dict[str, str]]:
    """Return what `hook` says of each layer, by an exporter's file name and then by module."""
    asked = [one for one in exporters if getattr(type(one), hook) is not getattr(Exporter, hook)]
    if not asked:
        return {}
    found: dict[str, dict[str, str]] = {}
    for target in plan.targets:
        weight = stand_in(target)
        for site in target.sites:
            packed_input = _input_form(target.codec, site.layer)
            for exporter in asked:
                reason = getattr(exporter, hook)(site.layer, weight, packed_input)
                if reason is not None:
                    found.setdefault(exporter.file_name, {})[site.module] = reason
    return found


def stand_in(target: WeightPlan) -> PackedWeight:
    """Compress random values as the plan says, without calibration."""
    layer = _with_few_rows(target.sites[0].layer, [target.pruner, target.codec])
    sparsity = target.pruner.sparsity if target.pruner else 0.0
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        values = torch.randn(layer.shape)
        stack = Stack(layer, target.pruner, target.codec).eval()
        stack.fit(values, 1.0, sparsity, CalibrationStats())
        return stack.pack(values)


def _with_few_rows(layer: Layer, methods: list[Pruner | Codec | None]) -> Layer:
    shape = list(layer.shape)
    shape[layer.axis] = min(shape[layer.axis], _STAND_IN_ROWS)
    smaller = attrs.evolve(layer, shape=tuple(shape))
    if any(method.objection(smaller) for method in methods if method):
        return layer
    return smaller


def _input_form(codec: Codec | None, layer: Layer) -> PackedInput | None:
    if codec is None or layer.hidden_input:
        return None
    transform = codec.input_transform()
    if transform is None:
        return None
    return transform.fixed
