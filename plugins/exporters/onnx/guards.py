"""Steer OpenVINO (2026.5) past its faults on quantized graphs, at no cost in onnxruntime.

Against two wrong rewrites, a node takes the maximum of a tensor and a floor that no value reaches.
OpenVINO keeps that node, and onnxruntime drops it when it loads the file.
"""

import numpy as np
import onnx_ir as ir

from .graph import Builder, only_reader, operand, optional_operand
from .recurrent import INTEGER_LSTM

# FakeQuantize is OpenVINO's own operator, which only its exporter writes.
_QUANTIZERS = {"QuantizeLinear", "FakeQuantize"}
_MOVING_DATA = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat"}
# OpenVINO moves a quantizer up past these, or merges them into it. A Sum may have one input.
_PASSED = {*_MOVING_DATA, "Relu", "Clip", "Sum"}
_ARITHMETIC = {"Mul", "Div", "Add", "Sub"}
_FUSED_INTO_LAYERS = {*_ARITHMETIC, "Relu", "Clip", "BatchNormalization"}
_NORMS = {"BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization"}
_CONVOLUTIONS = {"Conv", "ConvTranspose"}
_LSTM_SCALE_INPUTS = (8, 10)


def add_guards(build: Builder) -> None:
    """Guard a sorted graph. It needs sorting and pruning afterwards."""
    nodes = list(build.graph.all_nodes())
    if any(node.op_type in _QUANTIZERS for node in build.graph):
        _add_floors(build, nodes)
    for node in nodes:
        # It takes each computed value that a body reads from outside for one more state.
        if node.op_type == "Scan":
            _move_constants_inside(node.attributes["body"].as_graph())


def _add_floors(build: Builder, nodes: list[ir.Node]) -> None:
    after_factors = _results_of_channel_factors(build.graph)
    # OpenVINO would drop a plain bound too, but it leaves a dequantized one unfolded.
    floor = build.op("Mul", build.cast(build.constant(np.int8(-1)), np.float32), np.float32(1e30))

    for node in nodes:
        # It merges a Mul or Add by a constant into the quantizer that follows. If sizes are free
        # and that is fused into no layer, it then applies the first channel's constant to all.
        if node.op_type in _QUANTIZERS and operand(node) in after_factors:
            node.replace_input_with(0, build.op("Clip", operand(node), floor))
        # It moves the weights' dequantization past its own Split into gates, and gets that wrong.
        if node.op_type == INTEGER_LSTM:
            for index in _LSTM_SCALE_INPUTS:
                node.replace_input_with(index, build.op("Max", operand(node, index), floor))


def _move_constants_inside(body: ir.Graph) -> None:
    """Compute in `body` what it reads from outside, which must come from initializers alone."""
    copies: dict[ir.Value, ir.Value] = {}

    def inside(value: ir.Value | None) -> ir.Value | None:
        producer = None if value is None else value.producer()
        if value is None or producer is None or producer.graph is body:
            return value
        if value not in copies:
            inputs = [inside(item) for item in producer.inputs]
            attributes = producer.attributes.values()
            count = len(producer.outputs)
            copy = ir.Node(producer.domain, producer.op_type, inputs, attributes, num_outputs=count)
            body.append(copy)
            copies.update(zip(producer.outputs, copy.outputs, strict=True))
        return copies[value]

    for node in list(body):
        for index, value in enumerate(node.inputs):
            node.replace_input_with(index, inside(value))


def _results_of_channel_factors(graph: ir.Graph) -> set[ir.Value]:
    """Find the activations that end in a factor or offset for each channel, outside any layer."""
    # To add a bias, OpenVINO reads the shape of a convolution's raw result, and then answers the
    # graph's own Shape nodes from there. With that second reader, nothing is fused into the layer.
    reads_shapes = any(node.op_type == "Shape" for node in graph)

    activations = set(graph.inputs)
    with_factors: set[ir.Value] = set()
    fused: set[ir.Value] = set()
    for node in graph:
        if activations.isdisjoint(node.inputs):
            continue
        activations.update(node.outputs)
        if _ends_in_factors(node, activations, with_factors):
            with_factors.add(node.outputs[0])

        if node.op_type in _CONVOLUTIONS:
            is_fused = not reads_shapes or optional_operand(node, 2) is None
        elif node.op_type in _FUSED_INTO_LAYERS:
            is_fused = operand(node) in fused and only_reader(operand(node)) is node
            is_fused = is_fused and activations.isdisjoint(node.inputs[1:])
        else:
            is_fused = node.op_type in ("MatMul", "Gemm") and operand(node, 1) not in activations
        if is_fused:
            fused.add(node.outputs[0])
    return with_factors - fused


def _ends_in_factors(node: ir.Node, activations: set[ir.Value], earlier: set[ir.Value]) -> bool:
    inherited = not earlier.isdisjoint(node.inputs)
    if node.op_type in _PASSED:
        return inherited
    if node.op_type in _ARITHMETIC:
        constants = {operand(node, 0), operand(node, 1)} - activations
        return any(inherited or not _is_scalar(value) for value in constants)
    return node.op_type in _NORMS or node.op_type in _CONVOLUTIONS


def _is_scalar(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.size == 1
