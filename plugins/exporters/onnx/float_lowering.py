"""Rewrite a layer that has no integer kernel. Its weight stays packed where it can."""

import math

import ml_dtypes
import numpy as np
import onnx_ir as ir

from runner.plugin_api import PackedInput

from .graph import Builder, Operand, int64, operand
from .inputs import LayerInputs
from .layers import GraphLayer
from .lowering import add_bias


def lower_float(build: Builder, layer: GraphLayer, inputs: LayerInputs) -> None:
    """Quantize the input in float, and keep the weight packed where onnxruntime can use that."""
    node = layer.node
    if layer.input is not None:
        if layer.input.kind in ("sign", "step"):
            x = _binarize_input(build, node, layer.input)
        else:
            x = _fake_quantize(build, inputs.smoothed(layer), layer.input, inputs)
            if layer.weight.packed.column_scale is not None:
                x = build.op("Div", x, layer.weight.stored_column_scale)
        node.replace_input_with(0, x)

    if not layer.rows_are_outputs or not layer.weight.is_affine:
        return
    if node.op_type == "Gather":
        build.replace(node.outputs[0], layer.weight.lookup(operand(node, 1)))
    elif node.op_type in ("MatMul", "Gemm") and blockwise_unsupported_reason(layer) is None:
        x = _pad_to_blocks(build, layer, operand(node), axis=-1)
        product = build.op("MatMul", x, _blockwise_weight(build, layer))
        # With Add, onnxruntime would make a float Gemm of the two before it sees the blocks.
        build.replace(node.outputs[0], add_bias(build, product, node, "Sum"))


def blockwise_unsupported_reason(layer: GraphLayer) -> str | None:
    """Say why MatMulNBits can't serve a matrix product, or return None if it can."""
    if not layer.weight.is_affine:
        return "onnxruntime has no kernel for palettes or for sparse floats"
    if layer.input is not None and layer.input.kind in ("sign", "step"):
        return "onnxruntime has no binary kernel"
    if layer.weight.packed.column_scale is not None:
        return "MatMulNBits takes no smoothed weight"
    if layer.repeated:
        return "MatMulNBits does not share a weight between calls"
    if _block_size(layer) < 16:
        return "MatMulNBits needs groups of a multiple of 16"
    return None


def _block_size(layer: GraphLayer) -> int:
    if not layer.weight.grouped:
        return 32
    return math.gcd(layer.weight.packed.group_size or 0, 128)


def _pad_to_blocks(build: Builder, layer: GraphLayer, value: ir.Value, axis: int) -> ir.Value:
    """Fill up the last block with zeros: OpenVINO refuses a file in which one is short."""
    padding = -layer.weight.columns % _block_size(layer)
    if not padding:
        return value
    return build.op("Pad", value, int64(0, padding), None, int64(axis))


def _blockwise_weight(build: Builder, layer: GraphLayer) -> ir.Value:
    """Add a blockwise DequantizeLinear, which onnxruntime fuses with a MatMul into MatMulNBits."""
    weight = layer.weight
    block_size = _block_size(layer)
    dtype = ml_dtypes.uint4 if weight.packed.bits <= 4 else np.uint8
    group_size = weight.columns
    if weight.grouped and weight.packed.group_size:
        group_size = weight.packed.group_size
    block_starts = np.arange(0, weight.columns, block_size)
    group_of_block = (block_starts // group_size).astype(np.int32)

    def per_block(value: ir.Value) -> ir.Value:
        """Turn what broadcasts to [rows, groups] into [blocks, rows]."""
        per_group = build.op("Expand", value, int64(weight.rows, group_of_block[-1] + 1))
        transposed = build.op("Transpose", per_group)
        return build.op("Gather", transposed, group_of_block)

    codes = weight.integers(np.zeros(()), dtype, shape=None)
    if weight.columns % block_size:
        padded = _pad_to_blocks(build, layer, build.cast(codes, np.uint8), axis=0)
        codes = build.cast(padded, dtype)
    scale = per_block(weight.stored_scale)
    zero_point = build.cast(per_block(weight.stored_zero_point), dtype)
    return build.op("DequantizeLinear", codes, scale, zero_point, axis=0, block_size=block_size)


def _fake_quantize(
    build: Builder, x: ir.Value, quantizer: PackedInput, inputs: LayerInputs
) -> ir.Value:
    """Round `x` to 8 bits, and return it as float32."""
    scale: Operand
    zero_point: Operand
    if quantizer.kind == "static":
        scale = np.float32(quantizer.scale)
        zero_point = np.float32(quantizer.zero_point)
        codes = build.op("QuantizeLinear", x, scale, np.uint8(quantizer.zero_point))
    elif quantizer.kind == "token":
        codes, scale = inputs.per_token(x, quantizer.zero_point)
        zero_point = np.float32(quantizer.zero_point)
    else:
        codes, scale, zero_code = build.node("DynamicQuantizeLinear", x, outputs=3).outputs
        zero_point = build.cast(zero_code, np.float32)
    # Not DequantizeLinear: after that, onnxruntime would quantize the layer's weight anew.
    centred = build.op("Sub", build.cast(codes, np.float32), zero_point)
    return build.op("Mul", centred, scale)


def _binarize_input(build: Builder, node: ir.Node, quantizer: PackedInput) -> ir.Value:
    """Return the node's input as 0 and 1 (`step`), or as -1 and 1 (`sign`).

    A convolution that pads with something other than zero loses its padding to a Pad node.
    """
    if quantizer.kind == "step":
        is_above = build.op("Greater", operand(node), np.float32(quantizer.threshold))
        x = build.cast(is_above, np.float32)
    else:
        is_positive = build.op("GreaterOrEqual", operand(node), np.float32(0))
        zero_or_one = build.cast(is_positive, np.float32)
        zero_or_two = build.op("Add", zero_or_one, zero_or_one)
        x = build.op("Sub", zero_or_two, np.float32(1))

    pads = list(node.attributes.get_ints("pads", []))
    if node.op_type == "Conv" and quantizer.pad_value and any(pads):
        spatial_axes = int64(*range(-len(pads) // 2, 0))
        x = build.op("Pad", x, int64(*pads), np.float32(quantizer.pad_value), spatial_axes)
        node.attributes.pop("pads")
    return x
