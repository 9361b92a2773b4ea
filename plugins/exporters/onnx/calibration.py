"""Measure real activations for the integer layers, in memory that does not grow with the data."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from runner.plugin_api import Inputs, track

from .activations import Grid
from .axes import BATCH
from .files import is_too_large, save
from .graph import Array, serialize
from .lowering import StaticLayer
from .runtime import input_arrays, load

# The observed tensors of one call take about this much memory.
_CHUNK_BYTES = 2**25
# Saturation is estimated from about this many sums in each call.
_SAMPLED_SUMS = 2**17
# Saturation may add this share to the squared error that rounding the inputs causes anyway.
_ALLOWED_ERROR_SHARE = 0.1


class Observer(Protocol):
    def update(self, x: Array) -> None: ...


class RangeObserver:
    """Tracks the smallest and the largest value of a tensor. The range always includes zero."""

    def __init__(self) -> None:
        self.low = 0.0
        self.high = 0.0

    def update(self, x: Array) -> None:
        self.low = min(self.low, float(x.min()))
        self.high = max(self.high, float(x.max()))

    def grid(self) -> Grid:
        return Grid.spanning(self.low, self.high)


class SaturationObserver:
    """Measures the error that int8 weights would cause on x86 without VNNI.

    There, the products of each two neighbouring input channels are added in 16 bits and clipped.
    This repeats that arithmetic, so the answer does not depend on the CPU that exports.
    """

    def __init__(self, layer: StaticLayer) -> None:
        matrix = layer.weight.matrix
        groups = layer.node.attributes.get_int("group", 1)
        group_channels = layer.shape[1]
        # [groups, outputs of a group, pairs of a group, 2, kernel positions]
        paired = matrix.reshape(groups, len(matrix) // groups, group_channels // 2, 2, -1)
        by_pair = paired.transpose(0, 2, 3, 1, 4).copy()
        # [pairs of channels, 2, the weights that meet each channel]
        self._weights = by_pair.reshape(groups * group_channels // 2, 2, -1)
        self._grid = layer.grid
        # Rounding an input to a whole code adds a variance of 1/12.
        self._rounding_error_per_pixel = float(np.square(matrix, dtype=np.float32).sum()) / 12
        self._saturation_error = 0.0
        self._pixels = 0

    def update(self, x: Array) -> None:
        scale = self._grid.scale
        zero_point = self._grid.zero_point
        # [rows, pairs of channels, 2, pixels]
        pairs = x.reshape(len(x), len(self._weights), 2, -1)
        self._pixels += pairs.shape[0] * pairs.shape[3]

        # Two codes can only saturate if they add up to more than 256.
        pair_sums = pairs[:, :, 0] + pairs[:, :, 1]
        at_risk = np.flatnonzero(pair_sums > (256 - 2 * zero_point) * scale)
        if len(at_risk) == 0:
            return

        sample_limit = max(16, _SAMPLED_SUMS // self._weights.shape[2])
        sample_size = min(len(at_risk), sample_limit)
        sample = at_risk[np.linspace(0, len(at_risk) - 1, sample_size).astype(int)]
        row, pair, pixel = np.unravel_index(sample, pair_sums.shape)
        codes = (np.rint(pairs[row, pair, :, pixel] / scale) + zero_point).clip(0, 255)

        sums = codes[:, :1] * self._weights[pair, 0] + codes[:, 1:] * self._weights[pair, 1]
        excess = sums - sums.clip(-(2**15), 2**15 - 1)
        self._saturation_error += float(np.square(excess).sum()) * len(at_risk) / sample_size

    @property
    def is_harmless(self) -> bool:
        allowed = _ALLOWED_ERROR_SHARE * self._rounding_error_per_pixel * self._pixels
        return self._saturation_error <= allowed


def observe(
    model: ir.Model, observers: Mapping[ir.Value, Sequence[Observer]], batches: Iterable[Inputs]
) -> None:
    """Run the graph, a few rows at a time, and update each observer with its tensor."""
    session = _load_with_outputs(model, observers)
    names = [value.name for value in observers]
    inputs = session.get_inputs()
    axes = {entry.name: entry.shape.index(BATCH) for entry in inputs if BATCH in entry.shape}
    chunk_rows = 1
    for batch in track(batches, "Calibrating the ONNX graph"):
        arrays = input_arrays(session, batch)
        start = 0
        while start < _count_rows(arrays, axes):
            chunk = _slice_rows(arrays, axes, start, start + chunk_rows)
            results = session.run(names, chunk)
            for result, its_observers in zip(results, observers.values(), strict=True):
                for observer in its_observers:
                    observer.update(result)

            rows = _count_rows(chunk, axes)
            start += rows
            result_bytes = sum(result.nbytes for result in results)
            chunk_rows = max(1, _CHUNK_BYTES * rows // result_bytes)


def _load_with_outputs(model: ir.Model, values: Iterable[ir.Value]) -> ort.InferenceSession:
    """Load the model with `values` as further outputs. This declares them float32 in `model`."""
    outputs = model.graph.outputs
    added = [value for value in values if not value.is_graph_output()]
    for value in added:
        value.dtype = ir.DataType.FLOAT
    outputs.extend(added)
    if is_too_large(model):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            save(model, Path(folder, "observed.onnx"))
            session = load(Path(folder, "observed.onnx"), threads=1)
    else:
        session = load(serialize(model), threads=1)
    for _ in added:
        outputs.pop()
    return session


def _count_rows(arrays: Mapping[str, Array], batch_axes: Mapping[str, int]) -> int:
    """Count the samples. Inputs without a batch axis are one."""
    return max((arrays[name].shape[axis] for name, axis in batch_axes.items()), default=1)


def _slice_rows(
    arrays: Mapping[str, Array], batch_axes: Mapping[str, int], start: int, stop: int
) -> dict[str, Array]:
    """Take the same samples of each array that has a batch axis. The others stay as they are."""
    sliced = dict(arrays)
    for name, axis in batch_axes.items():
        sliced[name] = arrays[name][(slice(None),) * axis + (slice(start, stop),)]
    return sliced
