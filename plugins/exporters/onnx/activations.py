"""Where tensors stay 8-bit between integer layers, and on which grid.

The torch model quantizes only the inputs of layers. onnxruntime's integer convolution also needs a
quantized output, and it is fast only if pooling and residual additions stay integer too.
"""

from collections.abc import Mapping
from functools import cache

import attrs
import numpy as np
import onnx_ir as ir

from .graph import Builder, array_of, only_reader, operand, optional

# Rounding before one of these gives the same as rounding after it.
_COMMUTING = {"Relu", "Clip", "MaxPool", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
_COMBINING = {"Add", "Concat", "AveragePool"}


@attrs.frozen
class Grid:
    """The values `scale * (code - zero_point)` of the uint8 codes."""

    scale: float
    zero_point: int

    @classmethod
    def spanning(cls, low: float, high: float) -> "Grid":
        low, high = min(low, 0.0), max(high, 0.0)
        scale = float(np.float32((high - low) / 255)) or 1.0
        return cls(scale, round(-low / scale))


class Region:
    """The nodes that compute on codes.

    Attributes:
        unknown: the tensors whose grid must come from calibration.
    """

    def __init__(self, graph: ir.Graph, layers: Mapping[ir.Node, Grid]) -> None:
        self._layers = layers
        self._known = {operand(node): grid for node, grid in layers.items()}
        wanted = set(self._known)
        for node in reversed(graph):
            if node.outputs[0] in wanted and (_commutes(node) or _combines(node)):
                wanted.update(_data(node))
        # Each quantized result, and the tensor whose grid it takes.
        self._sources: dict[ir.Value, ir.Value] = {}
        self._nodes: list[ir.Node] = []
        for node in graph:
            result = node.outputs[0]
            if _commutes(node) and operand(node) in self._sources:
                self._sources[result] = self._sources[operand(node)]
            elif (node in layers and node.op_type == "Conv") or (
                result in wanted and _combines(node) and self._has_codes(_data(node))
            ):
                self._sources[result] = self._end(result)
            elif node not in layers:
                continue
            self._nodes.append(node)
        self.unknown = [v for v in dict.fromkeys(self._sources.values()) if v not in self._known]

    def place(self, build: Builder, calibrated: Mapping[ir.Value, Grid]) -> None:
        """Insert the QuantizeLinear and DequantizeLinear pairs that onnxruntime fuses."""
        grids = {**self._known, **calibrated}
        grids |= {result: grids[source] for result, source in self._sources.items()}
        rounded: dict[ir.Value, Grid] = {}

        @cache
        def on_grid(value: ir.Value, grid: Grid) -> ir.Value:
            if rounded.get(value) == grid:
                return value
            scale = build.constant(np.float32(grid.scale))
            zero = build.constant(np.uint8(grid.zero_point))
            codes = build.op("QuantizeLinear", value, scale, zero)
            result = build.op("DequantizeLinear", codes, scale, zero)
            rounded[result] = grid
            return result

        for node in self._nodes:
            for index, value in enumerate(_data(node)):
                grid = self._layers.get(node) or rounded.get(value) or grids[value]
                node.replace_input_with(index, on_grid(value, grid))
            result = node.outputs[0]
            if result not in self._sources:
                continue
            if _clips_nothing(node, grids[result]):
                build.replace(result, operand(node))
                continue
            # Taken aside first, so that the new QuantizeLinear goes on reading the result.
            build.replace(result, stand_in := ir.Value(name=build.name()))
            build.replace(stand_in, on_grid(result, grids[result]))
        _shield_float_layers(build, set(rounded), set(self._layers))

    def _has_codes(self, values: list[ir.Value]) -> bool:
        produced = [value in self._sources for value in values]
        return any(produced) and all(v in self._sources or v in self._known for v in values)

    def _end(self, value: ir.Value) -> ir.Value:
        """The last tensor that rounding commutes to. If a layer reads it, no error is added."""
        while value not in self._known and (node := only_reader(value)) and _commutes(node):
            value = node.outputs[0]
        return value


def _commutes(node: ir.Node) -> bool:
    if node.op_type == "Clip":
        return all(bound is None or array_of(bound) is not None for bound in node.inputs[1:])
    return node.op_type in _COMMUTING and len(node.outputs) == 1


def _combines(node: ir.Node) -> bool:
    return node.op_type in _COMBINING and not node.attributes.get_int("ceil_mode", 0)


def _data(node: ir.Node) -> list[ir.Value]:
    count = len(node.inputs) if node.op_type in _COMBINING else 1
    return [operand(node, index) for index in range(count)]


def _clips_nothing(node: ir.Node, grid: Grid) -> bool:
    if node.op_type != "Clip":
        return node.op_type == "Relu" and grid.zero_point == 0
    low, high = array_of(optional(node, 1)), array_of(optional(node, 2))
    return (low is None or bool(low <= (0.5 - grid.zero_point) * grid.scale)) and (
        high is None or bool(high >= (254.5 - grid.zero_point) * grid.scale)
    )


def _shield_float_layers(build: Builder, rounded: set[ir.Value], integer: set[ir.Node]) -> None:
    """onnxruntime quantizes the weights of a float layer that it finds between DQ and Q nodes."""
    for node in list(build.graph):
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and node not in integer:
            value = operand(node)
            while (before := value.producer()) and before.op_type in {*_COMMUTING, "Slice"}:
                value = operand(before)
            if value in rounded:
                node.replace_input_with(0, build.op("Sum", operand(node)))
