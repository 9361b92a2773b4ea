"""Write compressed weights and quantized inputs into a float graph, for OpenVINO's kernels."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import attrs
import onnx_ir as ir

from runner.plugin_api import Inputs

from ..onnx.calibration import Observer, SaturationObserver, observe
from ..onnx.float_lowering import lower_float
from ..onnx.graph import Builder, sort_and_prune
from ..onnx.guards import add_guards
from ..onnx.inputs import LayerInputs
from ..onnx.layers import ExportedWeight, GraphLayer, find_layers
from ..onnx.lowering import integer_unsupported_reason
from ..onnx.rewrite import decode_remaining_weights
from .lowering import IntegerLowering, pass_on_layer_names, round_early, separate_biases

_SATURATES = (
    "its int8 sums could saturate on x86 without VNNI, which optimization=int8_tuned or bits: 7 "
    "rules out"
)


def rewrite(
    model: ir.Model, weights: Sequence[ExportedWeight], batches: Iterable[Inputs]
) -> tuple[list[GraphLayer], list[str]]:
    """Change `model` in place, and return its layers and notes for the user.

    The node that applies each layer's weight carries the layer's index in its name.
    """
    build = Builder(model.graph)
    layers, stored_weights = find_layers(build, weights)

    # 1. Find the layers that can be integer, and those among them that would saturate.
    integer_layers = [layer for layer in layers if _has_integer_form(layer)]
    saturating = _saturating_layers(model, build, integer_layers, batches)

    # 2. Lower each layer, and decode the weights that anything else reads.
    inputs = LayerInputs(build)
    lowering = IntegerLowering(model, build, inputs)
    for index, layer in enumerate(layers):
        build.layer_index = index
        if layer in integer_layers:
            lowering.lower(layer, signed=layer not in saturating)
        else:
            layer.node.name = build.new_name()
            lower_float(build, layer, inputs)
        if layer in saturating:
            layers[index] = attrs.evolve(layer, float_reason=_SATURATES)
    build.layer_index = None
    decode_remaining_weights(model, build, stored_weights)

    # 3. Arrange the nodes between the layers so that OpenVINO fuses them, and rightly.
    separate_biases(build)
    round_early(build)
    sort_and_prune(model)
    add_guards(build)
    sort_and_prune(model)
    pass_on_layer_names(model.graph)
    return layers, []


def _has_integer_form(layer: GraphLayer) -> bool:
    # OpenVINO's integer kernels take no zero point that is found on each call.
    if layer.input is None or layer.input.kind == "dynamic":
        return False
    return integer_unsupported_reason(layer) is None


def _saturating_layers(
    model: ir.Model, build: Builder, layers: Sequence[GraphLayer], batches: Iterable[Inputs]
) -> set[GraphLayer]:
    """Find the layers whose int8 sums x86 without VNNI would clip by more than is harmless."""
    lowering = IntegerLowering(model, build, LayerInputs(build))
    saturating = set()
    saturations = {}
    observers: dict[ir.Value, list[Observer]] = defaultdict(list)
    for layer in layers:
        assert layer.input is not None
        x, folded, _ = lowering.fold(layer)
        channels = folded.shape[1]
        # Pairs are of channels, never of pixels, so a single channel is paired with zeros.
        is_unpaired = channels == 1 and layer.node.attributes.get_int("group", 1) == 1
        if is_unpaired or not folded.can_saturate():
            continue
        if layer.input.kind == "static" and channels % 2 == 0:
            saturations[layer] = SaturationObserver(folded)
            if layer.node.op_type != "Conv":
                x = build.reshape(x, -1, channels)
            observers[x].append(saturations[layer])
        else:
            saturating.add(layer)

    if observers:
        model.graph.sort()
        observe(model, observers, batches)
    return saturating | {layer for layer, seen in saturations.items() if not seen.is_harmless}
