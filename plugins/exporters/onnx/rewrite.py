"""Writing compressed weights and quantized inputs into a float graph."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from runner.plugin_api import Inputs

from .activations import Region
from .calibration import Observer, Range, Saturation, observe
from .graph import Builder, operand, tidy
from .layers import Layer, Target, find_layers
from .lowering import StaticLayer, dynamic_layer, float_layer, integer_obstacle, static_layer


def rewrite(
    model: ir.Model, targets: Sequence[Target], batches: Iterable[Inputs]
) -> tuple[list[Layer], list[str]]:
    """Change `model` in place, and return its layers and notes for the user.

    The new nodes of each layer carry its index as their mark.
    """
    build = Builder(model.graph)
    layers, weights = find_layers(build, targets)
    static = []
    for build.mark, layer in enumerate(layers):
        if layer.input is None or integer_obstacle(layer):
            float_layer(build, layer)
        elif layer.input.kind == "dynamic":
            dynamic_layer(build, layer)
        else:
            static.append(static_layer(build, layer))
    build.mark = None
    tidy(model)
    for value, weight in weights.items():
        if value.uses() or value.is_graph_output():
            build.replace(value, weight.floats())
    tidy(model)
    notes = []
    if static and (unsigned := _finish_static(model, build, static, batches)):
        names = ", ".join(unsigned[:3]) + (f" and {len(unsigned) - 3} more" if unsigned[3:] else "")
        notes.append(f"Weights are uint8 in {names}: int8 could saturate on x86 without VNNI.")
    tidy(model)
    return layers, notes


def _finish_static(
    model: ir.Model, build: Builder, layers: list[StaticLayer], batches: Iterable[Inputs]
) -> list[str]:
    """Returns the modules whose weights became uint8."""
    region = Region(model.graph, {layer.node: layer.grid for layer in layers})
    ranges = {value: Range() for value in region.unknown}
    at_risk = [layer for layer in layers if layer.weight.can_saturate and not _depthwise(layer)]
    # An odd number of channels rules out the kernel that needs int8, so uint8 loses little there.
    saturations = {layer: Saturation(layer) for layer in at_risk if layer.shape[1] % 2 == 0}
    observers: dict[ir.Value, list[Observer]] = defaultdict(list)
    for value, extent in ranges.items():
        observers[value].append(extent)
    for layer, saturation in saturations.items():
        observers[operand(layer.node)].append(saturation)
    if observers:
        observe(model, observers, batches)
    unsigned = [x for x in at_risk if x not in saturations or not saturations[x].harmless]
    for layer in layers:
        layer.finish(build, signed=layer not in unsigned)
    region.place(build, {value: extent.grid() for value, extent in ranges.items()})
    return list(dict.fromkeys(layer.weight.layer.module for layer in unsigned))


def _depthwise(layer: StaticLayer) -> bool:
    """onnxruntime's depthwise kernels add in 32 bits."""
    return layer.shape[1] == 1 and layer.node.attributes.get_int("group", 1) == layer.shape[0] > 1
