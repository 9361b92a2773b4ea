"""Write a layer in the form that OpenVINO runs on integers: rounded inputs times scaled codes.

Its kernels give float results. So, unlike in the ONNX file, no output and no bias is rounded.
"""

from collections.abc import Callable
from functools import cache

import attrs
import numpy as np
import onnx_ir as ir

from ..onnx.activations import Grid
from ..onnx.graph import (
    Builder,
    constant_array,
    int64,
    layer_indices,
    only_reader,
    operand,
    optional_operand,
)
from ..onnx.inputs import LayerInputs
from ..onnx.layers import GraphLayer
from ..onnx.lowering import StaticLayer, add_bias, fold_layer

_DOMAIN = "org.openvinotoolkit"


class IntegerLowering:
    """Lowers the layers of one graph. Those that read one tensor on one grid share a quantizer."""

    def __init__(self, model: ir.Model, build: Builder, inputs: LayerInputs) -> None:
        self._model = model
        self._build = build
        self._inputs = inputs
        self._rounded: Callable[[ir.Value, Grid], ir.Value] = cache(self._add_quantizer)
        self._negated: Callable[[ir.Value], ir.Value] = cache(self._add_negation)

    def fold(self, layer: GraphLayer) -> tuple[ir.Value, StaticLayer, ir.Value]:
        """Return the tensor that the layer rounds, and then what `fold_layer` returns.

        Most codes lie near the zero point, and large codes saturate. So a linear layer with a high
        zero point gets its input and its scales negated: each code becomes 255 minus itself.
        """
        assert layer.input is not None
        folded, result = fold_layer(layer)
        x = self._inputs.smoothed(layer)
        is_static_product = layer.input.kind == "static" and layer.node.op_type != "Conv"
        if is_static_product and folded.grid.zero_point > 128 and folded.can_saturate():
            x = self._negated(x)
            grid = Grid(folded.grid.scale, 255 - folded.grid.zero_point)
            folded = attrs.evolve(folded, grid=grid, scale=-folded.scale)
        return x, folded, result

    def lower(self, layer: GraphLayer, *, signed: bool) -> None:
        """Replace a layer with static or per-token inputs, and a batch norm or bias after it.

        Args:
            signed: whether to store int8 codes. OpenVINO computes in float on uint8 ones.
        """
        assert layer.input is not None
        build = self._build
        node = layer.node
        x, folded, old_result = self.fold(layer)
        token_scales = None
        if layer.input.kind == "token":
            codes, token_scales = self._inputs.per_token(x, layer.input.zero_point)
            x = build.op("DequantizeLinear", codes, np.float32(1), np.uint8(layer.input.zero_point))
        else:
            x = self._rounded(x, folded.grid)

        weight = self._weight(folded, signed=signed)
        if node.op_type == "Conv":
            product = build.node("Conv", x, weight)
            product.attributes.update(node.attributes)
            result = product.outputs[0]
        else:
            result = build.op("MatMul", x, build.op("Transpose", weight, perm=[1, 0]))
        if token_scales is not None:
            result = build.op("Mul", result, token_scales)

        if folded.bias is None:
            result = add_bias(build, result, node)
        else:
            by_channel = folded.bias.reshape(-1, *[1] * (len(folded.shape) - 2))
            result = build.op("Add", result, by_channel.astype(np.float32))
        build.replace(old_result, result)

    def _weight(self, layer: StaticLayer, *, signed: bool) -> ir.Value:
        """Return `(codes - zero_point) * scale`, with the outputs on axis 0."""
        build = self._build
        codes, zero_point = layer.weight.store(signed=signed, shape=layer.shape)
        by_output = (-1, *[1] * (len(layer.shape) - 1))
        weight = build.cast(codes, np.float32)
        if zero_point.any():
            offset = build.constant(zero_point.reshape(by_output))
            weight = build.op("Sub", weight, build.cast(offset, np.float32))
        return build.op("Mul", weight, layer.scale.reshape(by_output).astype(np.float32))

    def _add_negation(self, x: ir.Value) -> ir.Value:
        return self._build.op("Mul", x, np.float32(-1))

    def _add_quantizer(self, x: ir.Value, grid: Grid) -> ir.Value:
        build = self._build
        low = build.shared_constant(np.array(-grid.zero_point * grid.scale, np.float32))
        high = build.shared_constant(np.array((255 - grid.zero_point) * grid.scale, np.float32))
        quantizer = build.node("FakeQuantize", x, low, high, low, high, levels=256)
        quantizer.domain = _DOMAIN
        self._model.opset_imports[_DOMAIN] = 1
        return quantizer.outputs[0]


def round_early(build: Builder) -> None:
    """Move each quantizer up past a MaxPool, so that the layer before that writes codes.

    A Relu whose work the quantizer does is then dropped.
    """
    for node in list(build.graph):
        if node.op_type != "FakeQuantize":
            continue
        pool = _own_producer(node, "MaxPool")
        if pool is not None:
            pooled = operand(node)
            build.replace(node.outputs[0], pooled)
            node.replace_input_with(0, operand(pool))
            pool.replace_input_with(0, node.outputs[0])
            node.outputs[0].shape = None
        relu = _own_producer(node, "Relu")
        if relu is not None and constant_array(operand(node, 1)) == 0:
            node.replace_input_with(0, operand(relu))


def _own_producer(node: ir.Node, op_type: str) -> ir.Node | None:
    """Return the node before `node`, if it is of `op_type` and nothing else reads its results."""
    producer = operand(node).producer()
    if producer is None or producer.op_type != op_type or len(producer.outputs) > 1:
        return None
    if only_reader(operand(node)) is not node:
        return None
    return producer


def separate_biases(build: Builder) -> None:
    """Add each convolution's bias with an Add node, for which OpenVINO needs no shapes."""
    for node in list(build.graph):
        bias = optional_operand(node, 2)
        if node.op_type not in ("Conv", "ConvTranspose") or bias is None:
            continue
        spatial_axes = len(node.attributes.get_ints("strides", []))
        if not spatial_axes:
            continue
        product = build.node(node.op_type, operand(node, 0), operand(node, 1))
        product.attributes.update(node.attributes)
        product.name = node.name
        by_channel = build.op("Reshape", bias, int64(-1, *[1] * spatial_axes))
        build.replace(node.outputs[0], build.op("Add", product.outputs[0], by_channel))


def pass_on_layer_names(graph: ir.Graph) -> None:
    """Name a layer's bias, factor or batch norm after it: a fused node may keep only their name."""
    for node in graph:
        reader = only_reader(node.outputs[0])
        if reader is None or reader.op_type not in ("Add", "Mul", "BatchNormalization"):
            continue
        if layer_indices(node.name or "") and not layer_indices(reader.name or ""):
            reader.name = node.name
