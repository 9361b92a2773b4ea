"""The operators that each layer becomes."""

import math
from typing import Any

import attrs
import ml_dtypes
import numpy as np
import onnx_ir as ir

from .activations import Grid
from .graph import Array, Builder, array_of, int64, only_reader, operand, optional
from .layers import Layer

_SAFE_WEIGHT = 64  # 2 * 255 * 64 fits the 16 bits in which x86 without VNNI adds two products.


def integer_obstacle(layer: Layer) -> str | None:
    """Why a layer can't run as a product of 8-bit integers."""
    weight, node = layer.weight, layer.node
    if layer.input is None:
        return "its inputs are float"
    if layer.input.kind not in ("static", "dynamic"):
        return "onnxruntime has no binary kernel"
    if not layer.by_rows:
        return f"onnxruntime has no integer kernel for this {node.op_type}"
    if weight.grouped:
        return "integer kernels take one scale per channel, not per group"
    if not weight.has_codes and not np.array_equal(
        weight.steps, weight.steps.clip(-128, 127).round()
    ):
        return "its weights are not 8-bit integers"
    if node.op_type == "Conv":
        if layer.input.kind == "dynamic":
            return "onnxruntime's integer convolution needs static activations to be fast"
        if optional(node, 2) is not None and array_of(node.inputs[2]) is None:
            return "its bias is computed"
    return None


class IntegerWeight:
    """A layer's weight as int8 [outputs, inputs] with a scale and zero point per output."""

    def __init__(self, layer: Layer) -> None:
        self.layer, weight = layer, layer.weight
        self.scale = np.broadcast_to(weight.scale, (weight.rows, 1))[:, 0]
        zero = np.broadcast_to(weight.zero, (weight.rows, 1)).astype(np.int16)
        steps = weight.steps.astype(np.int16)
        levels = steps - zero
        # Zero points of 0 unlock the fastest kernels.
        centred = levels.min() >= -128 and levels.max() < 128
        self.offset: Array = -zero if centred else np.full_like(zero, -128)
        self.zero: Array = (zero + self.offset)[:, 0]
        self.matrix: Array = (steps + self.offset).astype(np.int8)
        self.can_saturate = max(-int(self.matrix.min()), int(self.matrix.max())) > _SAFE_WEIGHT

    def emit(self, *, signed: bool, shape: tuple[int, ...] | None) -> tuple[ir.Value, Array]:
        """The codes and their zero points, as int8 or uint8."""
        dtype, shift = (np.int8, 0) if signed else (np.uint8, 128)
        offset = (self.offset if np.ptp(self.offset) else self.offset[:1]) + shift
        codes = self.layer.weight.integers(offset, dtype, shape=shape)
        return codes, (self.zero + shift).astype(dtype)


@attrs.frozen(kw_only=True, eq=False)
class StaticLayer:
    """A Conv or Gemm with calibrated inputs. It holds float weights until `finish`."""

    node: ir.Node
    weight: IntegerWeight
    shape: tuple[int, ...]
    grid: Grid
    scale: Array
    bias: Array | None

    def finish(self, build: Builder, *, signed: bool) -> None:
        codes, zero = self.weight.emit(signed=signed, shape=self.shape)
        # A dead channel's tiny scale would overflow its int32 bias. Under the scale that avoids
        # this, its weights still add next to nothing.
        least = 1e-20 + (0 if self.bias is None else np.abs(self.bias) / (self.grid.scale * 2**30))
        scale = np.copysign(np.maximum(np.abs(self.scale), least), self.scale).astype(np.float32)
        self.node.replace_input_with(1, build.op("DequantizeLinear", codes, scale, zero, axis=0))
        if self.bias is not None:
            step = scale * np.float32(self.grid.scale)
            bias = np.rint(self.bias / step).astype(np.int32)
            self.node.replace_input_with(2, build.op("DequantizeLinear", bias, step, axis=0))


def static_layer(build: Builder, layer: Layer) -> StaticLayer:
    assert layer.input is not None
    weight, node = IntegerWeight(layer), layer.node
    outputs, columns = weight.matrix.shape
    scale, bias, result = weight.scale, array_of(optional(node, 2)), node.outputs[0]
    shape: tuple[int, ...] = (outputs, columns)
    if node.op_type == "Conv":
        shape = (outputs, *layer.weight.packed.shape[1:])
        if norm := _batch_norm(result):
            gain, shift, result = norm
            scale, bias = scale * gain, shift if bias is None else bias * gain + shift
    else:
        bias, result = _constant_bias(node, outputs)
    floats = ((weight.matrix - weight.zero[:, None]) * scale[:, None]).astype(np.float32)
    operands = [floats.reshape(shape), *([] if bias is None else [bias.astype(np.float32)])]
    x = operand(node)
    if node.op_type == "Conv":
        new = build.node("Conv", x, *operands)
        new.attributes.update(node.attributes)
        y = new.outputs[0]
    else:
        # Only Gemm takes an integer bias, and it takes only matrices.
        flat = x.shape is not None and len(x.shape) == 2
        new = build.node("Gemm", x if flat else build.reshape(x, -1, columns), *operands, transB=1)
        y = new.outputs[0]
        if not flat:
            sizes = build.op("Concat", build.op("Shape", x, end=-1), int64(outputs), axis=0)
            y = build.op("Reshape", y, sizes)
        if bias is None:
            y = _add_bias(build, y, node)
    build.replace(result, y)
    grid = Grid(layer.input.scale, layer.input.zero_point)
    return StaticLayer(node=new, weight=weight, shape=shape, grid=grid, scale=scale, bias=bias)


def dynamic_layer(build: Builder, layer: Layer) -> None:
    weight = IntegerWeight(layer)
    # The inputs' zero point can be anywhere, so no calibration could rule out saturation.
    codes, zero = weight.emit(signed=not weight.can_saturate, shape=None)
    x, x_scale, x_zero = build.node("DynamicQuantizeLinear", operand(layer.node), outputs=3).outputs
    sums = build.op("MatMulInteger", x, codes, x_zero, zero if np.ptp(zero) else zero[0])
    y = build.op("Mul", build.cast(sums, np.float32), build.op("Mul", x_scale, weight.scale))
    build.replace(layer.node.outputs[0], _add_bias(build, y, layer.node))


def float_layer(build: Builder, layer: Layer) -> None:
    """Quantize the input in float, and keep the weight packed where onnxruntime can use that."""
    node, weight = layer.node, layer.weight
    if layer.input is not None:
        node.replace_input_with(0, _quantized_input(build, layer))
    if not layer.by_rows or not weight.has_codes:
        return
    if node.op_type == "Gather":
        build.replace(node.outputs[0], weight.lookup(operand(node, 1)))
    elif node.op_type in ("MatMul", "Gemm") and block_obstacle(layer) is None:
        y = build.op("MatMul", operand(node), _blocks(build, layer))
        # With Add, onnxruntime would make a float Gemm of the two before it sees the blocks.
        build.replace(node.outputs[0], _add_bias(build, y, node, "Sum"))


def block_obstacle(layer: Layer) -> str | None:
    """Why MatMulNBits can't serve a matrix product."""
    if not layer.weight.has_codes:
        return "onnxruntime has no kernel for palettes or for sparse floats"
    if layer.input is not None and layer.input.kind in ("sign", "step"):
        return "onnxruntime has no binary kernel"
    if layer.repeated:
        return "MatMulNBits does not share a weight between calls"
    return None if _block_size(layer) >= 16 else "MatMulNBits needs groups of a multiple of 16"


def _block_size(layer: Layer) -> int:
    weight = layer.weight
    return math.gcd(weight.packed.group_size or 0, 128) if weight.grouped else 32


def _blocks(build: Builder, layer: Layer) -> ir.Value:
    """Blockwise DequantizeLinear, which onnxruntime joins with the MatMul into MatMulNBits."""
    weight, size = layer.weight, _block_size(layer)
    dtype: Any = ml_dtypes.uint4 if weight.packed.bits <= 4 else np.uint8
    group = weight.packed.group_size if weight.grouped else None
    groups = (np.arange(0, weight.columns, size) // (group or weight.columns)).astype(np.int32)

    def per_block(value: ir.Value) -> ir.Value:
        value = build.op("Expand", value, int64(weight.rows, groups[-1] + 1))
        return build.op("Gather", build.op("Transpose", value), groups)

    codes = weight.integers(np.zeros(()), dtype, shape=None)
    scale, zero = per_block(weight.stored_scale), build.cast(per_block(weight.stored_zero), dtype)
    return build.op("DequantizeLinear", codes, scale, zero, axis=0, block_size=size)


def _quantized_input(build: Builder, layer: Layer) -> ir.Value:
    spec, x, f32 = layer.input, operand(layer.node), np.float32
    assert spec is not None
    if spec.kind in ("static", "dynamic"):
        scale: Any = f32(spec.scale)
        zero: Any = f32(spec.zero_point)
        if spec.kind == "static":
            codes = build.op("QuantizeLinear", x, scale, np.uint8(zero))
        else:
            codes, scale, zero = build.node("DynamicQuantizeLinear", x, outputs=3).outputs
            zero = build.cast(zero, f32)
        # Not DequantizeLinear: onnxruntime would take that as leave to quantize the weight anew.
        return build.op("Mul", build.op("Sub", build.cast(codes, f32), zero), scale)
    if spec.kind == "step":
        x = build.cast(build.op("Greater", x, f32(spec.threshold)), f32)
    else:
        ones = build.cast(build.op("GreaterOrEqual", x, f32(0)), f32)
        x = build.op("Sub", build.op("Add", ones, ones), f32(1))
    pads = list(layer.node.attributes.get_ints("pads", []))
    if layer.node.op_type == "Conv" and spec.pad_value and any(pads):
        x = build.op("Pad", x, int64(*pads), f32(spec.pad_value), int64(*range(-len(pads) // 2, 0)))
        layer.node.attributes.pop("pads")
    return x


def _batch_norm(value: ir.Value) -> tuple[Array, Array, ir.Value] | None:
    """The gain, shift and result of a batch norm that follows."""
    node = only_reader(value)
    if node is None or node.op_type != "BatchNormalization":
        return None
    arrays = [array for v in node.inputs[1:] if (array := array_of(v)) is not None]
    if len(arrays) < 4 or node.attributes.get_int("training_mode"):
        return None
    weight, bias, mean, variance = arrays
    gain = weight / np.sqrt(variance + np.float32(node.attributes.get_float("epsilon", 1e-5)))
    return gain, bias - mean * gain, node.outputs[0]


def _constant_bias(node: ir.Node, outputs: int) -> tuple[Array | None, ir.Value]:
    """A matrix product's bias, and the value that includes it."""
    holder, bias = node, array_of(optional(node, 2))
    after = only_reader(node.outputs[0])
    if node.op_type == "MatMul" and after is not None and after.op_type == "Add":
        holder, bias = after, array_of(after.inputs[1])
    if bias is None or bias.shape != (outputs,):
        return None, node.outputs[0]
    return bias, holder.outputs[0]


def _add_bias(build: Builder, product: ir.Value, node: ir.Node, add: str = "Add") -> ir.Value:
    bias = optional(node, 2)
    return product if bias is None else build.op(add, product, bias)
