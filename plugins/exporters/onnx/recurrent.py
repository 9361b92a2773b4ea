"""Run LSTM layers on onnxruntime's integer kernel, which rounds inputs and states on each call."""

from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np
import onnx_ir as ir

from runner.plugin_api import Inputs

from .calibration import Observer, observe
from .graph import Array, Builder, int64, operand, optional_operand, sort_and_prune
from .layers import ExportedWeight, GraphLayer
from .lowering import IntegerWeight
from .storage import StoredWeight

INTEGER_LSTM = "DynamicQuantizeLSTM"
INTEGER_LSTM_NOTE = (
    f"{INTEGER_LSTM} is onnxruntime's own operator (com.microsoft), which other runtimes may lack. "
    "It rounds inputs and states to 8 bits, on one range for the whole batch."
)

_DOMAIN = "com.microsoft"
# Torch orders an LSTM's gates as input, forget, cell, output. ONNX puts output second.
_GATE_ORDER = int64(0, 3, 1, 2)
# The nodes with which the trace reorders gates, and stacks directions.
_REARRANGING = ("Slice", "Split", "Concat", "Unsqueeze", "Reshape")
# The relative error of a layer's outputs at which it stays float.
_MAX_ERROR = 0.03
# Below this hidden size, rounding the state takes longer than the integer product saves.
_MIN_HIDDEN_SIZE = 64


@attrs.frozen(kw_only=True, eq=False)
class RecurrentLayer(GraphLayer):
    """An LSTM or GRU node, which is one layer of its module.

    Attributes:
        input_weights, hidden_weights: one for each direction.
        float_reason: why `lower_recurrent` left the node float.
    """

    input_weights: list[StoredWeight]
    hidden_weights: list[StoredWeight]
    float_reason: str | None = None


def find_recurrent_layers(
    graph: ir.Graph, weights: Sequence[ExportedWeight], stored: Mapping[ir.Value, StoredWeight]
) -> list[RecurrentLayer]:
    """List the LSTM and GRU nodes whose weights are compressed."""
    modules = {weight.initializer: weight.module for weight in reversed(weights)}
    layers = []
    for node in graph:
        if node.op_type not in ("LSTM", "GRU"):
            continue
        inputs = list(dict.fromkeys(_sources(operand(node, 1))))
        hiddens = list(dict.fromkeys(_sources(operand(node, 2))))
        if not all(value in stored for value in inputs):
            continue
        layer = RecurrentLayer(
            module=modules[inputs[0]],
            node=node,
            weight=stored[inputs[0]],
            input=None,
            rows_are_outputs=True,
            repeated=False,
            input_weights=[stored[value] for value in inputs],
            hidden_weights=[stored[value] for value in hiddens if value in stored],
        )
        layers.append(layer)
    return layers


def _sources(value: ir.Value) -> Iterator[ir.Value]:
    """Yield the values whose elements were rearranged into `value`, in order, with repeats."""
    node = value.producer()
    if node is None or node.op_type not in _REARRANGING:
        yield value
        return
    count = len(node.inputs) if node.op_type == "Concat" else 1
    for index in range(count):
        yield from _sources(operand(node, index))


def lower_recurrent(
    model: ir.Model, build: Builder, layer: RecurrentLayer, batches: Sequence[Inputs]
) -> RecurrentLayer:
    """Replace the node with an integer one if that fits its weights, and holds on `batches`."""
    reason = _unsupported_reason(layer)
    if reason is None:
        model.opset_imports[_DOMAIN] = 1
        integer_node = _add_integer_lstm(build, layer)
        error = _relative_error(model, build, layer.node, integer_node, batches)
        if error <= _MAX_ERROR:
            for old, new in zip(layer.node.outputs, integer_node.outputs, strict=False):
                build.replace(old, new)
        else:
            reason = f"rounding its inputs to 8 bits would change its outputs by {error:.0%}"
        sort_and_prune(model)
        if not any(node.domain == _DOMAIN for node in model.graph):
            del model.opset_imports[_DOMAIN]
    return attrs.evolve(layer, float_reason=reason)


def _unsupported_reason(layer: RecurrentLayer) -> str | None:
    if layer.node.op_type == "GRU":
        return "onnxruntime has no integer GRU"
    directions = 1 + (layer.node.attributes.get_string("direction") == "bidirectional")
    if len(layer.input_weights) != directions or len(layer.hidden_weights) != directions:
        return "onnxruntime's integer LSTM takes no projection and no shared weights"
    for weight in (*layer.input_weights, *layer.hidden_weights):
        if not weight.is_affine:
            return "onnxruntime has no kernel for palettes or for sparse floats"
        if weight.grouped:
            return "integer kernels take one scale per channel, not per group"
        if _integer_weight(layer, weight).zero_point.any():
            return "onnxruntime's integer LSTM needs symmetric weights"
    if layer.weight.rows < 4 * _MIN_HIDDEN_SIZE:
        return f"the integer LSTM is slower than float below a hidden size of {_MIN_HIDDEN_SIZE}"
    return None


def _integer_weight(layer: RecurrentLayer, weight: StoredWeight) -> IntegerWeight:
    return IntegerWeight(attrs.evolve(layer, weight=weight))


def _add_integer_lstm(build: Builder, layer: RecurrentLayer) -> ir.Node:
    """Append the integer node beside the float one, with the same inputs."""
    node = layer.node
    input_codes, *input_grid = _stacked_weights(build, layer, layer.input_weights)
    hidden_codes, *hidden_grid = _stacked_weights(build, layer, layer.hidden_weights)
    # The bias, sequence lengths, two states and peepholes.
    others = [optional_operand(node, index) for index in range(3, 8)]
    operands = [operand(node), input_codes, hidden_codes, *others, *input_grid, *hidden_grid]
    attributes = {
        name: node.attributes[name].value
        for name in ("direction", "hidden_size")
        if name in node.attributes
    }
    integer_node = build.node(INTEGER_LSTM, *operands, outputs=3, **attributes)
    integer_node.domain = _DOMAIN
    return integer_node


def _stacked_weights(
    build: Builder, layer: RecurrentLayer, weights: Sequence[StoredWeight]
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Return codes [directions, inputs, gates], and scales and zero points [directions, gates]."""
    integers = [_integer_weight(layer, weight) for weight in weights]
    # The inputs' zero point can be anywhere, so no calibration could rule out saturation.
    signed = not any(integer.can_saturate for integer in integers)
    rows = weights[0].rows

    def in_onnx_order(matrix: ir.Value, *shape: int) -> ir.Value:
        by_gate = build.reshape(matrix, -1, 4, rows // 4)
        return build.reshape(build.op("Gather", by_gate, _GATE_ORDER, axis=1), *shape)

    codes = []
    scales = []
    for weight, integer in zip(weights, integers, strict=True):
        transposed, zero_point = integer.store(signed=signed, shape=None)
        codes.append(in_onnx_order(transposed, 1, weight.columns, rows))
        per_row = build.op("Expand", weight.stored_scale, int64(rows, 1))
        scales.append(in_onnx_order(per_row, 1, rows))
    zero_points = build.op("Expand", zero_point[:1], int64(len(weights), rows))
    return build.op("Concat", *codes, axis=0), build.op("Concat", *scales, axis=0), zero_points


class _SquareSum:
    def __init__(self) -> None:
        self.total = 0.0

    def update(self, x: Array) -> None:
        self.total += float(np.square(x, dtype=np.float64).sum())


def _relative_error(
    model: ir.Model, build: Builder, exact: ir.Node, rounded: ir.Node, batches: Sequence[Inputs]
) -> float:
    """Run both nodes on the same inputs, and return the relative L2 distance of their outputs."""
    # Pruning drops the name of an output that nothing reads, and then it is not computed.
    index = next(index for index, value in enumerate(exact.outputs) if value.name)
    difference = build.op("Sub", rounded.outputs[index], exact.outputs[index])
    model.graph.sort()
    signal = _SquareSum()
    noise = _SquareSum()
    observers: dict[ir.Value, list[Observer]] = {
        exact.outputs[index]: [signal],
        difference: [noise],
    }
    observe(model, observers, batches)
    return float(np.sqrt(noise.total / max(signal.total, 1e-30)))
