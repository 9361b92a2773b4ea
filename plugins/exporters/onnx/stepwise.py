"""Build recurrent layers from integer matrix products, where onnxruntime has no kernel for them."""

import numpy as np
import onnx_ir as ir

from runner.plugin_api import MIN_TOKEN_SCALE

from .graph import BodyBuilder, Builder, int64, operand, optional_operand
from .lowering import IntegerWeight

# Values from -1 to 1 become codes of 7 bits. Those can't saturate on x86 without VNNI, so the
# weights stay int8, whose kernel for one row is several times as fast as that for uint8.
_STEP = np.float32(1 / 63)
_ZERO_CODE = np.uint8(64)


class IntegerMatrix:
    """Stores a symmetric weight once, for any number of products with it."""

    def __init__(self, build: Builder, weight: IntegerWeight) -> None:
        self._codes, _ = weight.store(signed=True, shape=None)
        self._scale = build.constant(weight.scale * _STEP)

    def multiply(self, build: Builder, x: ir.Value) -> ir.Value:
        """Round each vector of `x` on a scale of its own, and multiply."""
        largest = build.op("ReduceMax", build.op("Abs", x), int64(-1))
        largest = build.op("Max", largest, np.float32(MIN_TOKEN_SCALE))
        sums = self._sums(build, build.op("Div", x, largest))
        return build.op("Mul", sums, build.op("Mul", largest, self._scale))

    def multiply_state(self, build: Builder, state: ir.Value) -> ir.Value:
        """Do the same for a GRU's state, which stays between -1 and 1."""
        return build.op("Mul", self._sums(build, state), self._scale)

    def _sums(self, build: Builder, x: ir.Value) -> ir.Value:
        codes = build.op("QuantizeLinear", x, _STEP, _ZERO_CODE)
        return build.cast(build.op("MatMulInteger", codes, self._codes, _ZERO_CODE), np.float32)


def add_integer_gru(
    build: Builder, node: ir.Node, weights: list[tuple[IntegerWeight, IntegerWeight]]
) -> list[ir.Value]:
    """Append what computes the two outputs of a GRU node: all states, and the last ones.

    Args:
        weights: for the input and for the state, in each direction, with torch's order of gates.
    """
    x = operand(node)
    size = len(weights[0][1].matrix) // 3
    all_states = []
    last_states = []
    for direction, (input_weight, state_weight) in enumerate(weights):
        input_bias, state_bias = _biases(build, node, direction, size)
        # The inputs of all steps are multiplied at once.
        product = IntegerMatrix(build, input_weight).multiply(build, x)
        # With Add, onnxruntime would scale the bias too.
        from_inputs = build.op("Sum", product, input_bias)
        scan = build.node(
            "Scan",
            _first_state(build, node, direction, size),
            from_inputs,
            outputs=2,
            body=_gru_step(build, state_weight, state_bias),
            num_scan_inputs=1,
            scan_input_directions=[direction],
            scan_output_directions=[direction],
        )
        last_states.append(build.op("Unsqueeze", scan.outputs[0], int64(0)))
        all_states.append(build.op("Unsqueeze", scan.outputs[1], int64(1)))
    return [build.op("Concat", *all_states, axis=1), build.op("Concat", *last_states, axis=0)]


def _gru_step(outer: Builder, weight: IntegerWeight, bias: ir.Value) -> ir.Graph:
    """Make the body that takes the state [batch, size] and one step's gates from the input."""
    size = len(weight.matrix) // 3
    matrix = IntegerMatrix(outer, weight)
    build = BodyBuilder(outer)
    state = build.add_input()
    from_input = build.add_input()

    from_state = build.op("Add", matrix.multiply_state(build, state), bias)

    def split(value: ir.Value, *sizes: int) -> list[ir.Value]:
        return list(build.node("Split", value, int64(*sizes), outputs=2, axis=1).outputs)

    input_gates, input_new = split(from_input, 2 * size, size)
    state_gates, state_new = split(from_state, 2 * size, size)
    gates = build.op("Sigmoid", build.op("Add", input_gates, state_gates))
    reset, update = split(gates, size, size)
    new = build.op("Tanh", build.op("Add", input_new, build.op("Mul", reset, state_new)))
    result = build.op("Add", new, build.op("Mul", update, build.op("Sub", state, new)))

    build.add_output(result)
    build.add_output(build.op("Identity", result))
    return build.graph


def _biases(build: Builder, node: ir.Node, direction: int, size: int) -> list[ir.Value]:
    """Return the biases for the input and for the state, in torch's order of gates."""
    both = optional_operand(node, 3)
    if both is None:
        return [build.constant(np.zeros(3 * size, np.float32))] * 2
    by_gate = build.reshape(build.op("Gather", both, np.int64(direction)), 6, size)
    # ONNX has the update gate before the reset gate.
    orders = (int64(1, 0, 2), int64(4, 3, 5))
    return [build.reshape(build.op("Gather", by_gate, order), -1) for order in orders]


def _first_state(build: Builder, node: ir.Node, direction: int, size: int) -> ir.Value:
    given = optional_operand(node, 5)
    if given is not None:
        return build.op("Gather", given, np.int64(direction))
    batch = build.op("Shape", operand(node), start=1, end=2)
    return build.op("Expand", np.float32(0), build.op("Concat", batch, int64(size), axis=0))
