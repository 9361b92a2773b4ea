"""Decide which tensors stay 8-bit between integer layers, and with which scale and zero point.

The torch model quantizes only the inputs of layers. onnxruntime's integer convolution also needs a
quantized output, and it is fast only if pooling and residual additions stay integer too.
"""

from collections.abc import Mapping
from functools import cache

import attrs
import numpy as np
import onnx_ir as ir

from .graph import Builder, constant_array, only_reader, operand, optional_operand

# Rounding before one of these gives the same as rounding after it.
_COMMUTING = {"Relu", "Clip", "MaxPool", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
# These can compute on codes, but their result needs a grid of its own.
_COMBINING = {"Add", "Concat", "AveragePool"}
_WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul"}


@attrs.frozen
class Grid:
    """The values `scale * (code - zero_point)` of the uint8 codes."""

    scale: float
    zero_point: int

    @classmethod
    def spanning(cls, low: float, high: float) -> "Grid":
        """Make the grid that covers `low`, `high` and zero."""
        low = min(low, 0.0)
        high = max(high, 0.0)
        scale = float(np.float32((high - low) / 255))
        if scale == 0:
            scale = 1.0
        return cls(scale, round(-low / scale))


class IntegerRegion:
    """The nodes that compute on codes: the integer layers, and what lies between them.

    Attributes:
        uncalibrated: the tensors whose grid must come from calibration.
        upstream: the tensors that reach an integer layer as codes.
    """

    def __init__(self, graph: ir.Graph, layer_grids: Mapping[ir.Node, Grid]) -> None:
        """Find the region, given the input grid of each integer layer. The graph is not changed."""
        self._layer_grids = layer_grids
        self._input_grids = {operand(node): grid for node, grid in layer_grids.items()}
        # Each quantized result, and the tensor whose grid it takes.
        self._grid_sources: dict[ir.Value, ir.Value] = {}
        self._nodes: list[ir.Node] = []

        self.upstream = self._upstream_of_layers(graph)
        for node in graph:
            result = node.outputs[0]
            if _commutes(node) and operand(node) in self._grid_sources:
                self._grid_sources[result] = self._grid_sources[operand(node)]
            elif self._needs_output_grid(node, self.upstream):
                self._grid_sources[result] = self._follow_commuting(result)
            elif node not in layer_grids:
                continue
            self._nodes.append(node)

        sources = dict.fromkeys(self._grid_sources.values())
        self.uncalibrated = [value for value in sources if value not in self._input_grids]

    def insert_quantizers(self, build: Builder, calibrated: Mapping[ir.Value, Grid]) -> None:
        """Insert the QuantizeLinear and DequantizeLinear pairs that onnxruntime fuses."""
        grids = {**self._input_grids, **calibrated}
        grids |= {result: grids[source] for result, source in self._grid_sources.items()}
        rounded: dict[ir.Value, Grid] = {}

        @cache
        def round_to_grid(value: ir.Value, grid: Grid) -> ir.Value:
            if rounded.get(value) == grid:
                return value
            scale = build.constant(np.float32(grid.scale))
            zero_point = build.constant(np.uint8(grid.zero_point))
            codes = build.op("QuantizeLinear", value, scale, zero_point)
            result = build.op("DequantizeLinear", codes, scale, zero_point)
            rounded[result] = grid
            return result

        for node in self._nodes:
            for index, value in enumerate(_activation_inputs(node)):
                if node in self._layer_grids:
                    grid = self._layer_grids[node]
                elif value in rounded:
                    grid = rounded[value]
                else:
                    grid = grids[value]
                node.replace_input_with(index, round_to_grid(value, grid))

            result = node.outputs[0]
            if result not in self._grid_sources:
                continue
            if _is_redundant_clip(node, grids[result]):
                build.replace(result, operand(node))
                continue
            # Move the readers aside first, so that the new QuantizeLinear still reads the result.
            placeholder = ir.Value(name=build.new_name())
            build.replace(result, placeholder)
            build.replace(placeholder, round_to_grid(result, grids[result]))

        _keep_float_layers_float(build, set(rounded), set(self._layer_grids))

    def _upstream_of_layers(self, graph: ir.Graph) -> set[ir.Value]:
        """Find the tensors that reach an integer layer through nodes that can compute on codes."""
        upstream = set(self._input_grids)
        for node in reversed(graph):
            if node.outputs[0] in upstream and (_commutes(node) or _combines(node)):
                upstream.update(_activation_inputs(node))
        return upstream

    def _needs_output_grid(self, node: ir.Node, upstream: set[ir.Value]) -> bool:
        """Tell whether the node is an integer convolution, or combines codes for a later layer."""
        if node in self._layer_grids and node.op_type == "Conv":
            return True
        if node.outputs[0] not in upstream or not _combines(node):
            return False
        inputs = _activation_inputs(node)
        if not any(value in self._grid_sources for value in inputs):
            return False
        return all(value in self._grid_sources or value in self._input_grids for value in inputs)

    def _follow_commuting(self, value: ir.Value) -> ir.Value:
        """Find the last tensor that the rounding of `value` can move to.

        If an integer layer reads that tensor, it is rounded anyway, and no error is added.
        """
        while value not in self._input_grids:
            reader = only_reader(value)
            if reader is None or not _commutes(reader):
                break
            value = reader.outputs[0]
        return value


def _commutes(node: ir.Node) -> bool:
    if node.op_type == "Clip":
        bounds = [bound for bound in node.inputs[1:] if bound is not None]
        return all(constant_array(bound) is not None for bound in bounds)
    return node.op_type in _COMMUTING and len(node.outputs) == 1


def _combines(node: ir.Node) -> bool:
    return node.op_type in _COMBINING and not node.attributes.get_int("ceil_mode", 0)


def _activation_inputs(node: ir.Node) -> list[ir.Value]:
    """List the inputs that are activations, not weights, shapes or bounds."""
    if node.op_type in _COMBINING:
        return [operand(node, index) for index in range(len(node.inputs))]
    return [operand(node)]


def _is_redundant_clip(node: ir.Node, grid: Grid) -> bool:
    """Tell whether the node is a Relu or Clip whose work rounding to `grid` already does."""
    if node.op_type == "Relu":
        return grid.zero_point == 0
    if node.op_type != "Clip":
        return False
    low = constant_array(optional_operand(node, 1))
    high = constant_array(optional_operand(node, 2))
    low_is_redundant = low is None or bool(low <= (0.5 - grid.zero_point) * grid.scale)
    high_is_redundant = high is None or bool(high >= (254.5 - grid.zero_point) * grid.scale)
    return low_is_redundant and high_is_redundant


def _keep_float_layers_float(
    build: Builder, rounded: set[ir.Value], integer_layers: set[ir.Node]
) -> None:
    """Put a Sum of one input before each float layer that reads a DequantizeLinear.

    Otherwise onnxruntime quantizes the weights of a float layer between DQ and Q nodes.
    """
    transparent = {*_COMMUTING, "Slice"}
    for node in list(build.graph):
        if node.op_type not in _WEIGHTED or node in integer_layers:
            continue
        value = operand(node)
        producer = value.producer()
        while producer is not None and producer.op_type in transparent:
            value = operand(producer)
            producer = value.producer()
        if value in rounded:
            node.replace_input_with(0, build.op("Sum", operand(node)))
