"""Count the work of each unit's layers on the timed input, at any widths and under any rule."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.compression.recipe.config import OptimizationConfig, Rule
from runner.compression.slimming.groups import Channels
from runner.compression.tensor.calls import Inputs, call, tensors
from runner.compression.tensor.layers import Layer
from runner.search.estimates import codec_of
from runner.search.probes import changes_inputs
from runner.search.speed.cost_model import FLOAT, Floats, Form, Work
from runner.search.units import Unit, find_units

# The output channels that a convolution makes at once with AVX2: four registers of eight.
_TILE = 32


class WorkCounter:
    """Runs the model once, and keeps nothing of it but numbers. `own_rules` are the user's."""

    def __init__(
        self, model: nn.Module, own_rules: OptimizationConfig, channels: Channels, example: Inputs
    ) -> None:
        units = find_units(model)
        self._units = units
        self._places = {unit: index for index, unit in enumerate(units)}
        self.own_forms = []
        for unit in units:
            name = unit.names[0]
            rule = own_rules.get_module_config(name, model.get_submodule(name))
            self.own_forms.append(form_of(unit, rule))
        self._rows = np.array([unit.sites[0].layer.rows for unit in units])
        self._channels = channels
        self._shares_lost: dict[tuple[str, int], Floats] = {}
        # For each unit: calls, multiplications, weights read, input values, output values.
        self._counts = np.zeros((len(units), 5))
        with ExitStack() as undo, torch.no_grad():
            for counts, unit in zip(self._counts, units, strict=True):
                for module, layers in _layers_by_module(model, unit).items():
                    hook = partial(_count_call, counts, layers)
                    undo.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            call(model, example)

    def place(self, unit: Unit) -> int:
        """Return the unit's index in the amounts and the forms."""
        return self._places[unit]

    def float_work(self) -> Work:
        return Work(self.amounts({}), (FLOAT,) * len(self._units))

    def work(self, widths: Mapping[str, int], forms: Mapping[Unit, Form]) -> Work:
        """Count the work at these widths. Units without a form here keep the user's rule."""
        pairs = zip(self._units, self.own_forms, strict=True)
        return Work(self.amounts(widths), tuple(forms.get(unit, own) for unit, own in pairs))

    def amounts(self, widths: Mapping[str, int]) -> Floats:
        """Return [units, kinds of work], with these groups of channels at these widths."""
        kept = np.ones((2, len(self._units)))
        for name, width in widths.items():
            kept -= self._lost(name, width)
        rows, columns = kept
        calls, multiplications, weights, inputs, outputs = self._counts.T
        share = rows * columns
        activations = inputs * columns + outputs * rows
        tiled_rows = _TILE * np.ceil(np.rint(rows * self._rows) / _TILE) / self._rows
        tiled = multiplications * tiled_rows * columns
        work = [calls, multiplications * share, tiled, weights * share, activations]
        return np.stack(work, axis=1)

    def _lost(self, group: str, width: int) -> Floats:
        """Return the shares of its rows and of its columns that each unit loses to one group."""
        if (group, width) not in self._shares_lost:
            shapes = self._channels.shapes({group: width})
            lost = np.zeros((2, len(self._units)))
            for index, unit in enumerate(self._units):
                site = unit.sites[0]
                whole = site.layer
                key = f"{site.module}.{site.parameter}".removeprefix(".")
                slim = Layer(whole.kind, tuple(shapes.get(key, whole.shape)), whole.axis)
                lost[:, index] = 1 - slim.rows / whole.rows, 1 - slim.columns / whole.columns
            self._shares_lost[group, width] = lost
        return self._shares_lost[group, width]


def form_of(unit: Unit, rule: Rule) -> Form:
    """Tell how the unit computes under `rule`. How its weights were fitted makes no difference."""
    if rule is None:
        return FLOAT
    plain = unit.adapt_rule(rule, lacking="hessian") or rule
    codec = codec_of(plain)
    return Form(
        name=f"{unit.sites[0].layer.kind} {list(plain.methods.values())}",
        bits=codec.bits if codec else FLOAT.bits,
        integer=changes_inputs(plain),
    )


def _layers_by_module(model: nn.Module, unit: Unit) -> dict[nn.Module, set[tuple[str, Layer]]]:
    """Collect each module's weights by name. A module that has several names counts once."""
    layers: dict[nn.Module, set[tuple[str, Layer]]] = {}
    for site in unit.sites:
        # An embedding only copies rows, which takes the same time however it is stored.
        if site.layer.kind != "embedding":
            module = model.get_submodule(site.module)
            layers.setdefault(module, set()).add((site.parameter, site.layer))
    return layers


def _count_call(
    counts: Floats,
    layers: set[tuple[str, Layer]],
    _: nn.Module,
    args: Any,
    kwargs: Any,
    result: Any,
) -> None:
    inputs = tensors((args, kwargs))
    outputs = tensors(result)
    if not inputs or not outputs:
        return
    x = inputs[0]
    y = outputs[0]
    for _name, layer in layers:
        weights = layer.rows * layer.columns
        if layer.kind == "convolution":
            positions = y.numel() / layer.rows
        elif layer.kind == "transposed convolution":
            positions = x.numel() / layer.shape[0]
        else:
            positions = y.numel() / y.size(-1) if y.dim() else 1
        counts += [1, weights * positions, weights, x.numel(), y.numel()]
