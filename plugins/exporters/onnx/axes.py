"""Tell torch which axes of the inputs are free, and name them in the graph."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from runner.plugin_api import Inputs, Signature, tensors

BATCH = "batch"

# The size of each axis, by the input's index and the axis.
AxisSizes = Mapping[tuple[int, int], int]


def dynamic_shapes(signature: Signature) -> list[dict[int, Any]]:
    """Mark the free axes of each input. The trace may fix an optional one, but no other."""
    shapes: list[dict[int, Any]] = [{} for _ in signature.batch]
    for index, axis in sorted(signature.optional):
        shapes[index][axis] = torch.export.Dim.AUTO
    for index, axis in sorted(signature.required):
        shapes[index][axis] = torch.export.Dim.DYNAMIC
    for index, batch_axis in enumerate(signature.batch):
        if batch_axis is not None:
            shapes[index][batch_axis] = torch.export.Dim.DYNAMIC
    return shapes


def fix_narrowed_axes(
    graph: ir.Graph, ranges: Mapping[Any, Any], signature: Signature, example: Inputs
) -> None:
    """Declare an optional axis fixed if the trace does not hold for its size in some check.

    torch narrows an axis's range at a Python loop or branch on it, and ONNX has no such ranges.

    Args:
        ranges: the exported program's `range_constraints`.
    """
    range_by_name = {str(symbol): valid for symbol, valid in ranges.items()}
    for index, axis in signature.optional:
        value = graph.inputs[index]
        assert value.shape is not None
        declared = value.shape[axis]
        if isinstance(declared, int) or declared.value not in range_by_name:
            continue
        valid = range_by_name[declared.value]
        sizes = [tensors(batch)[index].shape[axis] for batch in signature.checks]
        if not all(valid.lower <= size <= valid.upper for size in sizes):
            value.shape = value.shape.copy()
            value.shape[axis] = tensors(example)[index].shape[axis]


def fixed_axes(graph: ir.Graph, signature: Signature) -> AxisSizes:
    """Return the optional axes that the trace has fixed."""
    fixed = {}
    for index, axis in sorted(signature.optional):
        shape = graph.inputs[index].shape
        assert shape is not None
        size = shape[axis]
        if isinstance(size, int):
            fixed[index, axis] = size
    return fixed


def takes(batch: Inputs, fixed: AxisSizes) -> bool:
    """Tell whether a batch has the sizes that the trace has fixed."""
    inputs = tensors(batch)
    return all(inputs[index].shape[axis] == size for (index, axis), size in fixed.items())


def fixed_axes_notes(graph: ir.Graph, fixed: AxisSizes, checks: Sequence[Inputs]) -> list[str]:
    """Tell the user of each fixed axis that the model itself has taken at another size."""
    return [
        f'Axis {axis} of "{graph.inputs[index].name}" is fixed at {size}, because the model\'s '
        "code loops or branches on that size."
        for (index, axis), size in fixed.items()
        if any(tensors(batch)[index].shape[axis] != size for batch in checks)
    ]


def name_axes(graph: ir.Graph, signature: Signature) -> None:
    """Rename torch's symbols for the free axes, in the whole graph."""
    names = _axis_names(graph, signature)
    results = [value for node in graph for value in node.outputs]
    for value in [*graph.inputs, *results]:
        if value.shape is None:
            continue
        sizes: list[int | str | None] = []
        for size in value.shape:
            if isinstance(size, int):
                sizes.append(size)
            else:
                sizes.append(names.get(size.value, size.value))
        value.shape = ir.Shape(sizes)


def _axis_names(graph: ir.Graph, signature: Signature) -> dict[str | None, str]:
    names: dict[str | None, str] = {}
    uses: Counter[str] = Counter()
    for value, batch_axis in zip(graph.inputs, signature.batch, strict=False):
        shape = list(value.shape or ())
        for axis, size in enumerate(shape):
            if not isinstance(size, ir.SymbolicDim) or size.value in names:
                continue
            if axis == batch_axis:
                names[size.value] = BATCH
                continue
            # Two sizes that the model never ties together must keep separate names.
            stem = _stem(axis, len(shape))
            uses[stem] += 1
            names[size.value] = stem if uses[stem] == 1 else f"{stem}_{uses[stem]}"
    return names


def _stem(axis: int, rank: int) -> str:
    if rank >= 4 and axis == rank - 2:
        return "height"
    if rank >= 4 and axis == rank - 1:
        return "width"
    return "sequence"
