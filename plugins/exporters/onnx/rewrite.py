"""Write compressed weights and quantized inputs into a float graph."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice

import attrs
import onnx_ir as ir

from runner.plugin_api import Inputs

from .activations import IntegerRegion
from .calibration import Observer, RangeObserver, SaturationObserver, observe
from .float_lowering import lower_float
from .graph import Builder, operand, sort_and_prune
from .guards import add_guards
from .heads import Heads
from .inputs import LayerInputs
from .layers import ExportedWeight, GraphLayer, find_layers
from .lowering import (
    StaticLayer,
    integer_unsupported_reason,
    lower_dynamic,
    lower_per_token,
    lower_static,
)
from .recurrent import find_recurrent_layers, lower_cell_steps, lower_recurrent
from .stems import gains_from_padding, pad_channels
from .storage import StoredWeight

_MAX_LISTED_MODULES = 3
# An integer recurrent layer is compared with the float one on the example and one real batch.
_TRIAL_BATCHES = 2
_RUINED = "with its inputs rounded, the file failed its check"


def rewrite(
    model: ir.Model,
    weights: Sequence[ExportedWeight],
    batches: Iterable[Inputs],
    *,
    round_recurrent: bool = True,
) -> tuple[list[GraphLayer], list[str]]:
    """Change `model` in place, and return its layers and notes for the user.

    The new nodes of each layer carry its index in their names.
    """
    build = Builder(model.graph)
    layers, stored_weights = find_layers(build, weights)
    recurrent_layers = find_recurrent_layers(model.graph, weights, stored_weights)

    # 1. Give each layer the best operators that onnxruntime has for it.
    inputs = LayerInputs(build)
    static_layers = []
    for index, layer in enumerate(layers):
        build.layer_index = index
        if layer.input is None or integer_unsupported_reason(layer) is not None:
            lower_float(build, layer, inputs)
        elif layer.input.kind == "dynamic":
            lower_dynamic(build, layer, inputs)
        elif layer.input.kind == "token":
            lower_per_token(build, layer, inputs)
        else:
            static_layers.append(lower_static(build, layer, inputs))
    build.layer_index = None

    # 2. Whatever still reads a float weight reads the decoded packed one instead.
    decode_remaining_weights(model, build, stored_weights)

    # 3. Make recurrent layers integer, where that changes their outputs little.
    if not round_recurrent:
        layers += [attrs.evolve(layer, float_reason=_RUINED) for layer in recurrent_layers]
    elif recurrent_layers or any(layer.repeated for layer in layers):
        remaining = iter(batches)
        trial = list(islice(remaining, _TRIAL_BATCHES))
        batches = chain(trial, remaining)
        layers = lower_cell_steps(model, build, layers, trial)
        for recurrent in recurrent_layers:
            build.layer_index = len(layers)
            layers.append(lower_recurrent(model, build, recurrent, trial))
        build.layer_index = None

    # 4. Calibrate the layers with static inputs, and make them integer.
    notes = []
    if static_layers:
        uint8_modules = _quantize_static_layers(model, build, static_layers, batches)
        if uint8_modules:
            notes.append(_uint8_note(uint8_modules))
    sort_and_prune(model)

    # 5. Make the file safe to read in OpenVINO too.
    add_guards(build)
    sort_and_prune(model)
    return layers, notes


def decode_remaining_weights(
    model: ir.Model, build: Builder, stored_weights: Mapping[ir.Value, StoredWeight]
) -> None:
    """Replace each float initializer that is still read with its packed weight, decoded."""
    sort_and_prune(model)
    for initializer, stored in stored_weights.items():
        if initializer.uses() or initializer.is_graph_output():
            build.replace(initializer, stored.floats())
    sort_and_prune(model)


def _quantize_static_layers(
    model: ir.Model, build: Builder, layers: list[StaticLayer], batches: Iterable[Inputs]
) -> list[str]:
    """Calibrate, quantize weights and activations, and list the modules that got uint8 weights."""
    region = IntegerRegion(model.graph, {layer.node: layer.grid for layer in layers})
    ranges = {value: RangeObserver() for value in region.uncalibrated}
    stems = list(filter(gains_from_padding, layers))
    at_risk = [layer for layer in layers if layer not in stems and layer.can_saturate()]
    # An odd number of channels rules out the kernel that needs int8, so uint8 loses little there.
    saturations = {layer: SaturationObserver(layer) for layer in at_risk if layer.shape[1] % 2 == 0}

    observers: dict[ir.Value, list[Observer]] = defaultdict(list)
    for value, value_range in ranges.items():
        observers[value].append(value_range)
    for layer, saturation in saturations.items():
        observers[operand(layer.node)].append(saturation)
    heads = Heads(model.graph, layers, region.upstream)
    for value, channel_ranges in heads.observers.items():
        observers[value].append(channel_ranges)
    if observers:
        observe(model, observers, batches)

    harmless = {layer for layer, saturation in saturations.items() if saturation.is_harmless}
    unsigned = [layer for layer in at_risk if layer not in harmless]
    for layer in layers:
        heads.evened_out(build, layer).quantize_weights(build, signed=layer not in unsigned)
    grids = {value: value_range.grid() for value, value_range in ranges.items()}
    if heads.grids:
        sort_and_prune(model)
        region = IntegerRegion(model.graph, {layer.node: layer.grid for layer in layers})
    region.insert_quantizers(build, grids | heads.grids)
    for layer in stems:
        pad_channels(build, layer)
    return list(dict.fromkeys(layer.weight.layer.module for layer in unsigned))


def _uint8_note(modules: list[str]) -> str:
    names = ", ".join(modules[:_MAX_LISTED_MODULES])
    if len(modules) > _MAX_LISTED_MODULES:
        names += f" and {len(modules) - _MAX_LISTED_MODULES} more"
    return f"Weights are uint8 in {names}: int8 could saturate on x86 without VNNI."
