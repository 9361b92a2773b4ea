"""Keep the small channels of a model's last convolutions from being rounded away.

An integer convolution rounds all its output channels to one 8-bit grid. Where one channel is a size
in pixels and another a logit, the logit would get a code or two. So small channels are computed
larger, through their weights' scales, and a float Mul shrinks them again after the rounding.
"""

from collections.abc import Sequence, Set

import attrs
import numpy as np
import onnx_ir as ir

from .activations import Grid
from .graph import Array, Builder
from .lowering import StaticLayer

# A channel this many times smaller than the largest has lost three of its eight bits.
_UNEVEN_FROM = 8
# One channel leaves its calibrated range more easily than all of them leave theirs.
_HEADROOM = 2
_LARGEST_GAIN = 1e6
# No value of their inputs shows in their result as it is.
_MIXING = {"Conv", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger", "Shape"}


class ChannelRangeObserver:
    """Tracks the range of each channel of [rows, channels, ...]. Each includes zero."""

    def __init__(self, channels: int) -> None:
        self.low: Array = np.zeros(channels, np.float32)
        self.high: Array = np.zeros(channels, np.float32)

    def update(self, x: Array) -> None:
        others = (0, *range(2, x.ndim))
        self.low = np.minimum(self.low, x.min(others))
        self.high = np.maximum(self.high, x.max(others))

    def gains(self) -> Array | None:
        """Return the factor that evens out each channel; None if they are even enough."""
        magnitudes = np.maximum(-self.low, self.high)
        largest = magnitudes.max()
        is_alive = magnitudes * _LARGEST_GAIN > largest
        if not is_alive.any() or magnitudes[is_alive].min() * _UNEVEN_FROM >= largest:
            return None
        gains: Array = np.ones_like(magnitudes)
        gains[is_alive] = np.maximum(largest / (_HEADROOM * magnitudes[is_alive]), 1)
        return gains


class Heads:
    """The integer convolutions whose results reach an output through no further layer.

    Attributes:
        observers: for the result of each, to be calibrated.
        grids: for the result of each that `evened_out` has changed.
    """

    def __init__(
        self, graph: ir.Graph, layers: Sequence[StaticLayer], read_as_codes: Set[ir.Value]
    ) -> None:
        results = _reaching_outputs(graph) - set(read_as_codes)
        self.observers = {
            layer.node.outputs[0]: ChannelRangeObserver(layer.shape[0])
            for layer in layers
            if layer.node.op_type == "Conv" and layer.node.outputs[0] in results
        }
        self.grids: dict[ir.Value, Grid] = {}

    def evened_out(self, build: Builder, layer: StaticLayer) -> StaticLayer:
        """Return the layer to quantize. If it is an uneven head, this adds its Mul to the graph."""
        result = layer.node.outputs[0]
        ranges = self.observers.get(result)
        if ranges is None:
            return layer
        gains = ranges.gains()
        if gains is None:
            return layer

        # Move the readers aside first, so that the Mul still reads the result.
        placeholder = ir.Value(name=build.new_name())
        build.replace(result, placeholder)
        by_channel = gains.reshape(-1, *[1] * (len(layer.shape) - 2))
        build.replace(placeholder, build.op("Mul", result, 1 / by_channel))

        low = float((ranges.low * gains).min())
        high = float((ranges.high * gains).max())
        self.grids[result] = Grid.spanning(low, high)
        bias = layer.bias
        if bias is not None:
            bias = bias * gains
        return attrs.evolve(layer, scale=layer.scale * gains, bias=bias)


def _reaching_outputs(graph: ir.Graph) -> set[ir.Value]:
    reaching = set(graph.outputs)
    for node in reversed(graph):
        if node.op_type not in _MIXING and not reaching.isdisjoint(node.outputs):
            reaching.update(value for value in node.inputs if value is not None)
    return reaching
