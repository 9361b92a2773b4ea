"""Run recurrent layers on integer kernels, which round inputs and states on each call."""

import re
from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np
import onnx_ir as ir

from runner.plugin_api import Inputs

from .calibration import Observer, observe
from .graph import Array, BodyBuilder, Builder, int64, operand, optional_operand, sort_and_prune
from .layers import ExportedWeight, GraphLayer
from .lowering import IntegerWeight, add_bias
from .stepwise import IntegerMatrix, add_integer_gru
from .storage import StoredWeight

INTEGER_LSTM = "DynamicQuantizeLSTM"
INTEGER_LSTM_NOTE = (
    f"{INTEGER_LSTM} is onnxruntime's own operator (com.microsoft), which other runtimes may lack. "
    "It rounds inputs and states to 8 bits, one sample at a time."
)

_DOMAIN = "com.microsoft"
# Torch orders an LSTM's gates as input, forget, cell, output. ONNX puts output second.
_GATE_ORDER = int64(0, 3, 1, 2)
# Where the samples are, by the LSTM node's input: the sequence, its lengths and the two states.
_LENGTHS = 4
_INPUT_BATCH_AXES = {0: 1, _LENGTHS: 0, 5: 1, 6: 1}
_OUTPUT_BATCH_AXES = (2, 1, 1)
# The nodes with which the trace reorders gates, and stacks directions.
_REARRANGING = ("Slice", "Split", "Concat", "Unsqueeze", "Reshape")
# The relative error of a layer's outputs at which it stays float.
_MAX_ERROR = 0.03
# Below this hidden size, rounding the state takes longer than the integer product saves.
_MIN_HIDDEN_SIZE = {"LSTM": 64, "GRU": 384}
# The same for the number of values in a weight that each step of a cell multiplies by.
_MIN_CELL_WEIGHT = 2**18
_CELL_WEIGHT = re.compile(r"weight_(ih|hh)(_l\d+(_reverse)?)?$")


@attrs.frozen(kw_only=True, eq=False)
class RecurrentLayer(GraphLayer):
    """An LSTM or GRU node, which is one layer of its module.

    Attributes:
        input_weights, hidden_weights: one for each direction.
    """

    input_weights: list[StoredWeight]
    hidden_weights: list[StoredWeight]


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
    if reason is not None:
        return attrs.evolve(layer, float_reason=reason)

    results: Sequence[ir.Value]
    if layer.node.op_type == "LSTM":
        model.opset_imports[_DOMAIN] = 1
        results = _add_integer_lstm(build, layer)
    else:
        weights = [
            (_integer_weight(layer, for_input), _integer_weight(layer, for_state))
            for for_input, for_state in zip(layer.input_weights, layer.hidden_weights, strict=True)
        ]
        results = add_integer_gru(build, layer.node, weights)
    # Pruning drops the name of an output that nothing reads, and then it is not computed.
    pairs = zip(layer.node.outputs, results, strict=False)
    replacements = {old: new for old, new in pairs if old.name}
    reason = _replace_if_close(model, build, replacements, list(replacements)[:1], batches)
    if not any(node.domain == _DOMAIN for node in model.graph.all_nodes()):
        model.opset_imports.pop(_DOMAIN, None)
    return attrs.evolve(layer, float_reason=reason, rounds_input=reason is None)


def _is_cell_step(layer: GraphLayer) -> bool:
    """Tell whether the node is one of many steps that multiply by a large weight of a cell."""
    weight = layer.weight
    is_step = layer.repeated and layer.rows_are_outputs and layer.input is None
    is_large = weight.rows * weight.columns >= _MIN_CELL_WEIGHT
    return is_step and is_large and _CELL_WEIGHT.search(weight.name) is not None


def lower_cell_steps(
    model: ir.Model, build: Builder, layers: Sequence[GraphLayer], batches: Sequence[Inputs]
) -> list[GraphLayer]:
    """Make each weight's steps integer, on the terms of `lower_recurrent`. Return all `layers`."""
    steps: dict[StoredWeight, list[int]] = {}
    for index, layer in enumerate(layers):
        if _is_cell_step(layer):
            steps.setdefault(layer.weight, []).append(index)

    result = list(layers)
    for weight, indices in steps.items():
        reason = _weight_unsupported_reason(layers[indices[0]], weight)
        if reason is None:
            matrix = IntegerMatrix(build, IntegerWeight(layers[indices[0]]))
            replacements = {}
            for index in indices:
                build.layer_index = index
                node = layers[index].node
                product = matrix.multiply(build, operand(node))
                replacements[node.outputs[0]] = add_bias(build, product, node, "Sum")
            build.layer_index = None
            reason = _replace_if_close(model, build, replacements, list(replacements), batches)
        for index in indices:
            result[index] = attrs.evolve(
                layers[index], float_reason=reason, rounds_input=reason is None
            )
    return result


def _unsupported_reason(layer: RecurrentLayer) -> str | None:
    kind = layer.node.op_type
    directions = 1 + (layer.node.attributes.get_string("direction") == "bidirectional")
    if len(layer.input_weights) != directions or len(layer.hidden_weights) != directions:
        return f"the integer {kind} takes no projection and no shared weights"
    for weight in (*layer.input_weights, *layer.hidden_weights):
        reason = _weight_unsupported_reason(layer, weight)
        if reason is not None:
            return reason
    least = _MIN_HIDDEN_SIZE[kind]
    if layer.hidden_weights[0].columns < least:
        return f"the integer {kind} is slower than float below a hidden size of {least}"
    return None


def _weight_unsupported_reason(layer: GraphLayer, weight: StoredWeight) -> str | None:
    if not weight.is_affine:
        return "onnxruntime has no kernel for palettes or for sparse floats"
    if weight.grouped:
        return "integer kernels take one scale per channel, not per group"
    if _integer_weight(layer, weight).zero_point.any():
        return "integer recurrent layers need symmetric weights"
    return None


def _integer_weight(layer: GraphLayer, weight: StoredWeight) -> IntegerWeight:
    return IntegerWeight(attrs.evolve(layer, weight=weight))


def _add_integer_lstm(build: Builder, layer: RecurrentLayer) -> Sequence[ir.Value]:
    """Append a loop over the samples beside the float node, and return its three outputs.

    The kernel rounds on one range for all that it is given. In a batch, an answer would then
    depend on the other samples.
    """
    node = layer.node
    # The inputs' zero point can be anywhere, so no calibration could rule out saturation.
    weights = (*layer.input_weights, *layer.hidden_weights)
    signed = not any(_integer_weight(layer, weight).can_saturate for weight in weights)
    input_codes, *input_grid = _stacked_weights(build, layer, layer.input_weights, signed)
    hidden_codes, *hidden_grid = _stacked_weights(build, layer, layer.hidden_weights, signed)
    # After the weights come the bias, sequence lengths, two states and peepholes.
    others = [optional_operand(node, index) for index in range(3, 8)]
    operands = [operand(node), input_codes, hidden_codes, *others, *input_grid, *hidden_grid]

    body = BodyBuilder(build)
    batch_axes = {i: axis for i, axis in _INPUT_BATCH_AXES.items() if operands[i] is not None}
    for index, axis in batch_axes.items():
        dtype = ir.DataType.INT32 if index == _LENGTHS else ir.DataType.FLOAT
        operands[index] = body.op("Unsqueeze", body.add_input(dtype), int64(axis))
    attributes = {
        name: node.attributes[name].value
        for name in ("direction", "hidden_size")
        if name in node.attributes
    }
    integer_node = body.node(INTEGER_LSTM, *operands, outputs=3, **attributes)
    integer_node.domain = _DOMAIN
    for result, axis in zip(integer_node.outputs, _OUTPUT_BATCH_AXES, strict=True):
        body.add_output(body.op("Squeeze", result, int64(axis)))

    scan = build.node(
        "Scan",
        *(operand(node, index) for index in batch_axes),
        outputs=3,
        body=body.graph,
        num_scan_inputs=len(batch_axes),
        scan_input_axes=list(batch_axes.values()),
        scan_output_axes=list(_OUTPUT_BATCH_AXES),
    )
    return scan.outputs


def _stacked_weights(
    build: Builder, layer: RecurrentLayer, weights: Sequence[StoredWeight], signed: bool
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Return codes [directions, inputs, gates], and scales and zero points [directions, gates]."""
    integers = [_integer_weight(layer, weight) for weight in weights]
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


def _replace_if_close(
    model: ir.Model,
    build: Builder,
    replacements: Mapping[ir.Value, ir.Value],
    judged: Sequence[ir.Value],
    batches: Sequence[Inputs],
) -> str | None:
    """Put integer results in place of float ones, or say how far those in `judged` would move."""
    signal = _SquareSum()
    noise = _SquareSum()
    observers: dict[ir.Value, list[Observer]] = {}
    for exact in judged:
        observers[exact] = [signal]
        observers[build.op("Sub", replacements[exact], exact)] = [noise]
    model.graph.sort()
    observe(model, observers, batches)

    error = np.sqrt(noise.total / max(signal.total, 1e-30))
    reason = None
    if error <= _MAX_ERROR:
        for old, new in replacements.items():
            build.replace(old, new)
    else:
        reason = f"rounding its inputs would change its outputs by {error:.0%}"
    sort_and_prune(model)
    return reason
