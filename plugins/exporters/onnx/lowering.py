"""Replace a layer with operators that multiply 8-bit integers."""

import math

import attrs
import numpy as np
import onnx_ir as ir

from .activations import Grid
from .graph import (
    Array,
    Builder,
    Operand,
    constant_array,
    int64,
    only_reader,
    operand,
    optional_operand,
)
from .inputs import LayerInputs
from .layers import GraphLayer

# 2 * 255 * 64 fits the 16 bits in which x86 without VNNI adds two products.
_MAX_SAFE_WEIGHT = 64


def integer_unsupported_reason(layer: GraphLayer) -> str | None:
    """Say why a layer can't run as a product of 8-bit integers, or return None if it can."""
    weight = layer.weight
    node = layer.node
    if layer.input is None:
        return "its inputs are float"
    if layer.input.kind not in ("static", "dynamic", "token"):
        return "onnxruntime has no binary kernel"
    if not layer.rows_are_outputs:
        return f"onnxruntime has no integer kernel for this {node.op_type}"
    if weight.grouped:
        return "integer kernels take one scale per channel, not per group"
    if not weight.is_affine:
        nearest_int8 = weight.unscaled.clip(-128, 127).round()
        if not np.array_equal(weight.unscaled, nearest_int8):
            return "its weights are not 8-bit integers"
    if node.op_type == "Conv":
        if weight.packed.column_scale is not None:
            return "onnxruntime's integer convolution takes no smoothing"
        if layer.input.kind != "static":
            return "onnxruntime's integer convolution needs static activations to be fast"
        bias = optional_operand(node, 2)
        if bias is not None and constant_array(bias) is None:
            return "its bias is computed"
    return None


class IntegerWeight:
    """A layer's weight as an int8 `matrix` [outputs, inputs], with a scale and zero point a row."""

    def __init__(self, layer: GraphLayer) -> None:
        weight = layer.weight
        zero_point = np.broadcast_to(weight.zero_point, (weight.rows, 1)).astype(np.int16)
        unscaled = weight.unscaled.astype(np.int16)
        # Zero points of 0 unlock the fastest kernels.
        centred = unscaled - zero_point
        if centred.min() >= -128 and centred.max() < 128:
            self._offset: Array = -zero_point
        else:
            self._offset = np.full_like(zero_point, -128)

        self.layer = layer
        self.scale = np.broadcast_to(weight.scale, (weight.rows, 1))[:, 0]
        self.zero_point: Array = (zero_point + self._offset)[:, 0]
        self.matrix: Array = (unscaled + self._offset).astype(np.int8)
        magnitude = max(-int(self.matrix.min()), int(self.matrix.max()))
        self.can_saturate = magnitude > _MAX_SAFE_WEIGHT

    def pairs_are_safe(self, *, padded: bool = False) -> bool:
        """Tell whether no input can saturate the sum for any two neighbouring channels.

        If `padded`, an odd last channel has a zero for its neighbour.
        """
        positions = 1
        if self.layer.node.op_type == "Conv":
            positions = math.prod(self.layer.weight.packed.shape[2:])
        by_channel = self.matrix.reshape(len(self.matrix), -1, positions).astype(np.int16)
        if by_channel.shape[1] % 2:
            if not padded:
                return not self.can_saturate
            by_channel = np.pad(by_channel, ((0, 0), (0, 1), (0, 0)))
        sums = by_channel[:, ::2] + by_channel[:, 1::2]
        return bool(np.abs(sums).max() <= 2 * _MAX_SAFE_WEIGHT)

    def store(self, *, signed: bool, shape: tuple[int, ...] | None) -> tuple[ir.Value, Array]:
        """Add the codes to the graph, and return them and their zero points, as int8 or uint8."""
        dtype: type[np.generic] = np.int8
        shift = 0
        if not signed:
            dtype = np.uint8
            shift = 128
        offset = self._offset
        if np.ptp(offset) == 0:
            offset = offset[:1]
        codes = self.layer.weight.integers(offset + shift, dtype, shape=shape)
        return codes, (self.zero_point + shift).astype(dtype)


@attrs.frozen(kw_only=True, eq=False)
class StaticLayer:
    """A Conv or Gemm with calibrated inputs. It holds float weights until `quantize_weights`."""

    node: ir.Node
    weight: IntegerWeight
    shape: tuple[int, ...]
    grid: Grid
    scale: Array
    bias: Array | None

    def can_saturate(self) -> bool:
        """Tell whether some input could saturate the sums on x86 without VNNI."""
        outputs, group_channels = self.shape[:2]
        groups = self.node.attributes.get_int("group", 1)
        is_depthwise = group_channels == 1 and groups == outputs and groups > 1
        # Depthwise kernels add in 32 bits.
        return not is_depthwise and not self.weight.pairs_are_safe()

    def quantize_weights(self, build: Builder, *, signed: bool) -> None:
        """Replace the node's float weight and bias with dequantized integers."""
        codes, zero_point = self.weight.store(signed=signed, shape=self.shape)
        # A dead channel's tiny scale would overflow its int32 bias. Under the scale that avoids
        # this, its weights still add next to nothing.
        min_scale: float | Array = 1e-20
        if self.bias is not None:
            min_scale = min_scale + np.abs(self.bias) / (self.grid.scale * 2**30)
        magnitude = np.maximum(np.abs(self.scale), min_scale)
        scale = np.copysign(magnitude, self.scale).astype(np.float32)
        weight = build.op("DequantizeLinear", codes, scale, zero_point, axis=0)
        self.node.replace_input_with(1, weight)

        if self.bias is not None:
            bias_scale = scale * np.float32(self.grid.scale)
            bias_codes = np.rint(self.bias / bias_scale).astype(np.int32)
            bias = build.op("DequantizeLinear", bias_codes, bias_scale, axis=0)
            self.node.replace_input_with(2, bias)


def fold_layer(layer: GraphLayer) -> tuple[StaticLayer, ir.Value]:
    """Describe the layer with a batch norm or bias that follows it, and return their result.

    The graph is not changed.
    """
    assert layer.input is not None
    node = layer.node
    weight = IntegerWeight(layer)
    outputs, columns = weight.matrix.shape
    if node.op_type == "Conv":
        shape = (outputs, *layer.weight.packed.shape[1:])
        scale, bias, result = _fold_batch_norm(node, weight.scale)
    else:
        shape = (outputs, columns)
        scale = weight.scale
        bias, result = _find_constant_bias(node, outputs)
    grid = Grid(layer.input.scale, layer.input.zero_point)
    folded = StaticLayer(node=node, weight=weight, shape=shape, grid=grid, scale=scale, bias=bias)
    return folded, result


def lower_static(build: Builder, layer: GraphLayer, inputs: LayerInputs) -> StaticLayer:
    """Replace the layer, and a batch norm or bias that follows it, with one float Conv or Gemm."""
    node = layer.node
    folded, old_result = fold_layer(layer)
    weight = folded.weight
    dequantized = (weight.matrix - weight.zero_point[:, None]) * folded.scale[:, None]
    parameters = [dequantized.astype(np.float32).reshape(folded.shape)]
    if folded.bias is not None:
        parameters.append(folded.bias.astype(np.float32))

    if node.op_type == "Conv":
        new_node = build.node("Conv", operand(node), *parameters)
        new_node.attributes.update(node.attributes)
        result = new_node.outputs[0]
    else:
        new_node, result = _add_gemm(build, inputs.smoothed(layer), parameters)
        if folded.bias is None:
            result = add_bias(build, result, node)
    build.replace(old_result, result)
    return attrs.evolve(folded, node=new_node)


def lower_dynamic(build: Builder, layer: GraphLayer, inputs: LayerInputs) -> None:
    """Replace a matrix product with an integer one that quantizes its input on each call."""
    weight = IntegerWeight(layer)
    # The inputs' zero point can be anywhere, so no calibration could rule out saturation.
    codes, zero_point = weight.store(signed=not weight.can_saturate, shape=None)
    if np.ptp(zero_point) == 0:
        zero_point = zero_point[0]

    quantize = build.node("DynamicQuantizeLinear", inputs.smoothed(layer), outputs=3)
    input_codes, input_scale, input_zero_point = quantize.outputs
    sums = build.op("MatMulInteger", input_codes, codes, input_zero_point, zero_point)
    float_sums = build.cast(sums, np.float32)
    scale = build.op("Mul", input_scale, weight.scale)
    product = build.op("Mul", float_sums, scale)
    build.replace(layer.node.outputs[0], add_bias(build, product, layer.node))


def lower_per_token(build: Builder, layer: GraphLayer, inputs: LayerInputs) -> None:
    """Replace a matrix product with an integer one that quantizes each token of its input."""
    assert layer.input is not None
    weight = IntegerWeight(layer)
    codes, zero_point = weight.store(signed=weight.pairs_are_safe(), shape=None)
    if np.ptp(zero_point) == 0:
        zero_point = zero_point[0]

    input_codes, input_scales = inputs.per_token(inputs.smoothed(layer), layer.input.zero_point)
    input_zero_point = np.uint8(layer.input.zero_point)
    sums = build.op("MatMulInteger", input_codes, codes, input_zero_point, zero_point)
    scales = build.op("Mul", input_scales, weight.scale)
    product = build.op("Mul", build.cast(sums, np.float32), scales)

    # onnxruntime fuses all this, and an Add that follows too: but then it scales what is added.
    bias, old_result = _find_constant_bias(layer.node, len(weight.matrix))
    terms: list[Operand] = [bias]
    if bias is None:
        terms = list(layer.node.inputs[2:])
    build.replace(old_result, build.op("Sum", product, *terms))


def add_bias(build: Builder, product: ir.Value, node: ir.Node, op_type: str = "Add") -> ir.Value:
    """Add the bias of `node`, if it has one, to `product`."""
    bias = optional_operand(node, 2)
    if bias is None:
        return product
    return build.op(op_type, product, bias)


def _add_gemm(build: Builder, x: ir.Value, parameters: list[Array]) -> tuple[ir.Node, ir.Value]:
    """Append a Gemm, and return it and its result with the leading axes of `x`.

    Only Gemm takes an integer bias, and it takes only matrices.
    """
    if x.shape is not None and len(x.shape) == 2:
        gemm = build.node("Gemm", x, *parameters, transB=1)
        return gemm, gemm.outputs[0]
    outputs, columns = parameters[0].shape
    matrix = build.reshape(x, -1, columns)
    gemm = build.node("Gemm", matrix, *parameters, transB=1)
    leading_shape = build.op("Shape", x, end=-1)
    shape = build.op("Concat", leading_shape, int64(outputs), axis=0)
    return gemm, build.op("Reshape", gemm.outputs[0], shape)


def _fold_batch_norm(conv: ir.Node, scale: Array) -> tuple[Array, Array | None, ir.Value]:
    """Return a convolution's scale, bias and result, including a batch norm if one follows."""
    bias = constant_array(optional_operand(conv, 2))
    unfolded = (scale, bias, conv.outputs[0])
    norm = only_reader(conv.outputs[0])
    if norm is None or norm.op_type != "BatchNormalization":
        return unfolded
    arrays = [constant_array(value) for value in norm.inputs[1:]]
    constants = [array for array in arrays if array is not None]
    if len(constants) < 4 or norm.attributes.get_int("training_mode"):
        return unfolded

    gamma, beta, mean, variance = constants
    epsilon = np.float32(norm.attributes.get_float("epsilon", 1e-5))
    gain = gamma / np.sqrt(variance + epsilon)
    folded_bias = beta - mean * gain
    if bias is not None:
        folded_bias = bias * gain + folded_bias
    return scale * gain, folded_bias, norm.outputs[0]


def _find_constant_bias(node: ir.Node, outputs: int) -> tuple[Array | None, ir.Value]:
    """Return a matrix product's bias, and the value that includes it."""
    bias = constant_array(optional_operand(node, 2))
    result = node.outputs[0]
    reader = only_reader(result)
    if node.op_type == "MatMul" and reader is not None and reader.op_type == "Add":
        bias = constant_array(reader.inputs[1])
        result = reader.outputs[0]
    if bias is None or bias.shape != (outputs,):
        return None, node.outputs[0]
    return bias, result
