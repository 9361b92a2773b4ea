"""Smooth a layer's input, and quantize it with a scale for each token."""

import numpy as np
import onnx_ir as ir

from runner.plugin_api import MIN_TOKEN_SCALE

from .graph import Builder, int64, operand
from .layers import GraphLayer


class LayerInputs:
    """Makes each form of a tensor once, since attention's three projections read the same one."""

    def __init__(self, build: Builder) -> None:
        self._build = build
        self._smoothed: dict[tuple[ir.Value, bytes], ir.Value] = {}
        self._per_token: dict[tuple[ir.Value, int], tuple[ir.Value, ir.Value]] = {}

    def smoothed(self, layer: GraphLayer) -> ir.Value:
        """Return the layer's input, times the weight's column scale if it has one."""
        x = operand(layer.node)
        column_scale = layer.weight.packed.column_scale
        if column_scale is None:
            return x
        key = (x, column_scale.float().numpy().tobytes())
        if key not in self._smoothed:
            product = self._build.op("Mul", x, layer.weight.stored_column_scale)
            product.type = x.type
            product.shape = x.shape
            self._smoothed[key] = product
        return self._smoothed[key]

    def per_token(self, x: ir.Value, zero_point: int) -> tuple[ir.Value, ir.Value]:
        """Return the uint8 codes of `x` and their scales, [..., 1], as `token_scales` has them."""
        key = (x, zero_point)
        if key not in self._per_token:
            build = self._build
            high = build.op("ReduceMax", x, int64(-1))
            bounds = [build.op("Mul", high, np.float32(1 / (255 - zero_point)))]
            if zero_point:
                low = build.op("ReduceMin", x, int64(-1))
                bounds.append(build.op("Mul", low, np.float32(-1 / zero_point)))
            scales = build.op("Max", *bounds, np.float32(MIN_TOKEN_SCALE))
            levels = build.op("Div", x, scales)
            codes = build.op("QuantizeLinear", levels, np.float32(1), np.uint8(zero_point))
            self._per_token[key] = (codes, scales)
        return self._per_token[key]
