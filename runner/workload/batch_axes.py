"""Find the axis of each input along which its samples lie, by running the model."""

from collections.abc import Iterator, Sequence
from itertools import islice, product

import attrs
import torch
from torch import Tensor, nn

from runner.compression.tensor.calls import Inputs, call, replace_tensors, tensors
from runner.compression.tensor.precision import HALF_TYPES

_MOST_CANDIDATES = 48
# The second batch is the first behind one more sample, so each sample has other neighbours in it.
_TWO_ROWS = (0, 1)
_THREE_ROWS = (2, 0, 1)
# Kernels add in another order for another batch size.
_FLOAT_ERROR = 1e-3
_HALF_ERROR = 0.05


@attrs.frozen
class BatchAxes:
    """The batch axis of each input tensor; None for one that all samples share, as a causal mask.

    If all are None, a batch can't be taken apart. That is so for a graph.
    """

    axes: tuple[int | None, ...]

    @property
    def exist(self) -> bool:
        return any(axis is not None for axis in self.axes)

    def count(self, inputs: Inputs) -> int:
        """Return the number of samples. A batch that can't be taken apart is one."""
        for tensor, axis in zip(tensors(inputs), self.axes, strict=True):
            if axis is not None:
                return tensor.shape[axis]
        return 1

    def take(self, inputs: Inputs, rows: Sequence[int]) -> Inputs:
        """Copy the samples at `rows`, which wrap around at the end of the batch."""
        taken = []
        for tensor, axis in zip(tensors(inputs), self.axes, strict=True):
            if axis is None:
                taken.append(tensor.clone())
            else:
                indices = torch.tensor(rows, device=tensor.device) % tensor.shape[axis]
                taken.append(tensor.index_select(axis, indices))
        chosen: Inputs = replace_tensors(inputs, taken)
        return chosen


def find_batch_axes(model: nn.Module, inputs: Inputs) -> BatchAxes:
    """Return the first axes along which the model answers each sample on its own.

    For axis 0, that takes a call on two samples and one on three. The model must be in eval mode.
    """
    for candidate in islice(_candidates(tensors(inputs)), _MOST_CANDIDATES):
        try:
            if _holds(candidate, model, inputs):
                return candidate
        except Exception:  # Axes that the model can't run with are not the ones.
            continue
    return BatchAxes((None,) * len(tensors(inputs)))


def _candidates(inputs: list[Tensor]) -> Iterator[BatchAxes]:
    """Yield each choice of axes that have one size, with earlier axes first."""
    sizes = dict.fromkeys(size for tensor in inputs for size in tensor.shape if size > 0)
    for size in sizes:
        options = []
        for tensor in inputs:
            fitting = [axis for axis in range(tensor.ndim) if tensor.shape[axis] == size]
            options.append([*fitting, None])
        # So that one size with many choices leaves turns for the others.
        for axes in islice(product(*options), _MOST_CANDIDATES // 3):
            candidate = BatchAxes(axes)
            if candidate.exist:
                yield candidate


@torch.no_grad()
def _holds(candidate: BatchAxes, model: nn.Module, inputs: Inputs) -> bool:
    def answer(rows: Sequence[int]) -> list[Tensor]:
        return tensors(call(model, candidate.take(inputs, rows)))

    tolerance = _FLOAT_ERROR
    if any(p.dtype in HALF_TYPES for p in model.parameters()):
        tolerance = _HALF_ERROR

    of_two = answer(_TWO_ROWS)
    readings = _shared_samples(of_two, answer(_THREE_ROWS))
    if not readings:
        return False
    differing = [
        index
        for index, views in readings.items()
        if not any(_is_close(view, of_two[index], tolerance) for view in views)
    ]
    if not differing:
        return True
    # An output that is drawn at random, as a VAE's, can be judged by its shape alone.
    again = answer(_TWO_ROWS)
    return not any(_is_close(again[index], of_two[index], 0.0) for index in differing)


def _shared_samples(of_two: list[Tensor], of_three: list[Tensor]) -> dict[int, list[Tensor]]:
    """For each output that grew with the batch, list the ways to drop its first sample again."""
    if len(of_two) != len(of_three):  # a list with an entry for each sample
        later = of_three[len(of_three) - len(of_two) :]
        return {index: [tensor] for index, tensor in enumerate(later)}

    readings = {}
    for index, (two, three) in enumerate(zip(of_two, of_three, strict=True)):
        sizes = list(zip(two.shape, three.shape, strict=True))
        grown = [axis for axis, (old, new) in enumerate(sizes) if old > 0 and 3 * old == 2 * new]
        # A loss, or a similarity of each sample with each other, says nothing about one sample.
        if not grown or sizes.count((2, 3)) > 1:
            continue
        axis = min(grown, key=lambda axis: two.shape[axis])
        # The axis may be flattened with another, in either order.
        samples_first = three.unflatten(axis, (3, -1)).narrow(axis, 1, 2)
        samples_last = three.unflatten(axis, (-1, 3)).narrow(axis + 1, 1, 2)
        # A model may also cut its outputs to the longest sample.
        shared = tuple(slice(size) for size in two.shape)
        views = (samples_first, samples_last)
        readings[index] = [view.flatten(axis, axis + 1)[shared] for view in views]
    return readings


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    if actual.shape != expected.shape:
        return False
    actual = actual.float().nan_to_num(0, 0, 0)
    expected = expected.float().nan_to_num(0, 0, 0)
    return bool((actual - expected).norm() <= tolerance * expected.norm())
