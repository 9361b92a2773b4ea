"""Follow channels through the operations that move values about: reshapes, splits and joins."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from runner.compression.slimming.flow import Flow, place_of, repeated
from runner.compression.slimming.ties import FIXED, Axes, Numbers
from runner.compression.slimming.trace import Step

Shape = tuple[int, ...]


def reshape(flow: Flow, step: Step) -> None:
    source = step.inputs[0]
    target = step.outputs[0]
    if math.prod(source.shape) != math.prod(target.shape) or 0 in source.shape:
        flow.freeze([source], f"{place_of(step)} changes their number")
        return
    axes = flow[source]
    result: Axes = [None] * len(target.shape)
    for old, new in _blocks(source.shape, target.shape):
        numbered = _numbered(axes, old)
        if len(numbered) > 1:
            for numbers in numbered.values():
                flow.ties.freeze(numbers, f"{place_of(step)} merges them with other channels")
        elif numbered:
            ((axis, numbers),) = numbered.items()
            column = numbers.reshape([-1 if other == axis else 1 for other in old])
            spread = np.broadcast_to(column, [source.shape[other] for other in old])
            grid = spread.reshape([target.shape[other] for other in new])
            chosen = _channel_axis(grid)
            lines = np.moveaxis(grid, chosen, -1).reshape(-1, grid.shape[chosen])
            result[new[chosen]] = flow.ties.join(list(lines), place_of(step))
    flow[target] = result


def _numbered(axes: Axes, wanted: list[int]) -> dict[int, Numbers]:
    """Pick those of the `wanted` axes that hold numbered channels."""
    found = {axis: numbers for axis, numbers in enumerate(axes) if numbers is not None}
    return {axis: found[axis] for axis in wanted if axis in found}


def _blocks(before: Shape, after: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the shortest runs of old and of new axes that hold the same values, without ones."""
    old_axes = iter(axis for axis, size in enumerate(before) if size != 1)
    new_axes = iter(axis for axis, size in enumerate(after) if size != 1)
    for first in old_axes:
        old = [first]
        new: list[int] = []
        while True:
            old_size = math.prod(before[axis] for axis in old)
            new_size = math.prod(after[axis] for axis in new)
            if old_size == new_size:
                break
            if old_size < new_size:
                old.append(next(old_axes))
            else:
                new.append(next(new_axes))
        yield old, new


def _channel_axis(grid: Numbers) -> int:
    """Choose the axis that shrinks: the only one on which the channels vary, else that of heads.

    Heads come last but one, in [heads, size] as in [3, heads, size].
    """
    varying = [axis for axis in range(grid.ndim) if np.diff(grid, axis=axis).any()]
    if len(varying) > 1:
        return varying[-2]
    return varying[0] if varying else 0


def permute(flow: Flow, step: Step) -> None:
    """Let the operation rearrange a tensor whose sizes tell its axes apart."""
    axes = flow[step.inputs[0]]
    stand_in = torch.empty(()).expand([axis + 2 for axis in range(len(axes))])
    moved = step.operation(stand_in, *step.args[1:], **step.kwargs)
    flow[step.outputs[0]] = [axes[size - 2] for size in moved.shape]


def resize(flow: Flow, step: Step) -> None:
    """Follow a slice, broadcast or tiling. An axis that keeps its size keeps its channels."""
    source = step.inputs[0]
    target = step.outputs[0]
    axes = flow[source]
    for axis in range(-len(axes), 0):
        if source.shape[axis] != target.shape[axis]:
            flow.ties.freeze(axes[axis], f"{place_of(step)} picks them by position")
            axes[axis] = None
    flow[target] = [None] * (len(target.shape) - len(axes)) + axes


def repeat_interleave(flow: Flow, step: Step) -> None:
    axis = step.argument("dim")
    repeats = step.argument("repeats")
    if axis is None or not isinstance(repeats, int):
        flow.freeze(step.inputs, f"{place_of(step)} picks them by position")
        return
    axes = flow[step.inputs[0]]
    axes[axis] = repeated(axes[axis], repeats)
    flow[step.outputs[0]] = axes


def select(flow: Flow, step: Step) -> None:
    axes = flow[step.inputs[0]]
    flow.ties.freeze(axes.pop(step.argument("dim")), f"{place_of(step)} picks them by position")
    for output in step.outputs:
        flow[output] = axes


def index(flow: Flow, step: Step) -> None:
    """Follow `x[rows, columns]`: the axes after the indexed ones are as they were."""
    source, *indices = step.inputs
    reason = f"{place_of(step)} picks them by position"
    flow.freeze(indices, reason)
    axes = flow[source]
    indexed = len(step.argument("indices"))
    if any(len(value.shape) > 1 for value in indices):  # A mask may span several axes.
        indexed = len(axes)
    for numbers in axes[:indexed]:
        flow.ties.freeze(numbers, reason)
    rest = axes[indexed:]
    flow[step.outputs[0]] = [None] * (len(step.outputs[0].shape) - len(rest)) + rest


def split(flow: Flow, step: Step) -> None:
    """Equal parts have to stay equal, so all lose the same places. `glu` is such a split too."""
    axis = step.argument("dim")
    axes = flow[step.inputs[0]]
    sizes = {output.shape[axis] for output in step.outputs}
    if len(sizes) == 1 and 0 not in sizes:
        parts = step.inputs[0].shape[axis] // sizes.pop()
        axes[axis] = flow.ties.join_parts(axes[axis], parts, place_of(step))
    else:
        flow.ties.freeze(axes[axis], f"{place_of(step)} cuts them into unequal parts")
        axes[axis] = None
    for output in step.outputs:
        flow[output] = axes


def concatenate(flow: Flow, step: Step) -> None:
    rank = len(step.outputs[0].shape)
    along = step.argument("dim") % rank
    parts = [part for part in step.inputs if 0 not in part.shape]
    result: Axes = []
    for axis in range(rank):
        axes = [flow[part][axis] for part in parts]
        if axis != along:
            result.append(flow.ties.join(axes, place_of(step)))
        elif all(numbers is None for numbers in axes):
            result.append(None)
        else:
            pieces = [
                np.full(part.shape[axis], FIXED) if numbers is None else numbers
                for part, numbers in zip(parts, axes, strict=True)
            ]
            result.append(np.concatenate(pieces))
    flow[step.outputs[0]] = result


def stack(flow: Flow, step: Step) -> None:
    by_axis = zip(*(flow[part] for part in step.inputs), strict=True)
    result = [flow.ties.join(list(axes), place_of(step)) for axes in by_axis]
    result.insert(step.argument("dim") % (len(result) + 1), None)
    flow[step.outputs[0]] = result
