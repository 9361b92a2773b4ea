"""What integer layers need to know about real activations, gathered in flat memory."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
import onnx_ir as ir

from runner.plugin_api import Inputs, track

from .activations import Grid
from .graph import Array, serialize
from .lowering import StaticLayer
from .runtime import feed, load

_CHUNK_BYTES = 2**25
_SAMPLED_SUMS = 2**17
# Saturation may add this share to the error energy that rounding the inputs causes anyway.
_TOLERATED = 0.1


class Observer(Protocol):
    def update(self, x: Array) -> None: ...


class Range:
    def __init__(self) -> None:
        self.low = self.high = 0.0

    def update(self, x: Array) -> None:
        self.low, self.high = min(self.low, float(x.min())), max(self.high, float(x.max()))

    def grid(self) -> Grid:
        return Grid.spanning(self.low, self.high)


class Saturation:
    """Measures the error that int8 weights would cause on x86 without VNNI.

    There, the products of each two neighbouring input channels are added in 16 bits and clipped.
    This repeats that arithmetic, so the answer does not depend on the CPU that exports.
    """

    def __init__(self, layer: StaticLayer) -> None:
        self._grid, matrix = layer.grid, layer.weight.matrix
        groups, width = layer.node.attributes.get_int("group", 1), layer.shape[1]
        split = matrix.reshape(groups, len(matrix) // groups, width // 2, 2, -1)
        # [pairs of channels, 2, the weights that meet each channel]
        self._weights = split.transpose(0, 2, 3, 1, 4).copy().reshape(groups * width // 2, 2, -1)
        self._rounding = float(np.square(matrix, dtype=np.float32).sum()) / 12
        self._error, self._pixels = 0.0, 0

    def update(self, x: Array) -> None:
        pairs = x.reshape(len(x), len(self._weights), 2, -1)
        self._pixels += pairs.shape[0] * pairs.shape[3]
        scale, zero = self._grid.scale, self._grid.zero_point
        # Two codes can only saturate if they add up to more than 256.
        hot = np.flatnonzero(pairs[:, :, 0] + pairs[:, :, 1] > (256 - 2 * zero) * scale)
        if not len(hot):
            return
        count = min(len(hot), max(16, _SAMPLED_SUMS // self._weights.shape[2]))
        chosen = hot[np.linspace(0, len(hot) - 1, count).astype(int)]
        row, pair, pixel = np.unravel_index(chosen, pairs[:, :, 0].shape)
        codes = (np.rint(pairs[row, pair, :, pixel] / scale) + zero).clip(0, 255)
        sums = codes[:, :1] * self._weights[pair, 0] + codes[:, 1:] * self._weights[pair, 1]
        excess = sums - sums.clip(-(2**15), 2**15 - 1)
        self._error += float(np.square(excess).sum()) * len(hot) / count

    @property
    def harmless(self) -> bool:
        return self._error <= _TOLERATED * self._rounding * self._pixels


def observe(
    model: ir.Model, observers: Mapping[ir.Value, Sequence[Observer]], batches: Iterable[Inputs]
) -> None:
    """Run the graph, a few rows at a time, and show each observer its tensor."""
    graph, outputs = model.graph, list(model.graph.outputs)
    extra = [value for value in observers if not value.is_graph_output()]
    for value in extra:
        value.dtype = ir.DataType.FLOAT
    graph.outputs.extend(extra)
    session = load(serialize(model), threads=1)
    while len(graph.outputs) > len(outputs):
        graph.outputs.pop()
    names, step = [value.name for value in observers], 1
    for batch in track(batches, "Calibrating the ONNX graph"):
        arrays, start = feed(session, batch), 0
        while start < max(len(array) for array in arrays.values() if array.ndim):
            chunk = {k: a[start : start + step] if a.ndim else a for k, a in arrays.items()}
            results = session.run(names, chunk)
            for result, watching in zip(results, observers.values(), strict=True):
                for observer in watching:
                    observer.update(result)
            rows = max(len(array) for array in chunk.values() if array.ndim)
            start += rows
            step = max(1, _CHUNK_BYTES * rows // sum(result.nbytes for result in results))
