"""Find a channel of an output that a file has ruined, however small its values are."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

# One channel's error scatters more than a whole output's, so its limit is wider.
_EXTRA_ERROR = 0.1
_QUANTIZER_ERROR_FACTOR = 3
# Fewer values may all be near zero by chance.
_LEAST_VALUES = 16
# A channel under this share of its output's largest is as good as zero.
_LEAST_SHARE = 1e-4


@attrs.frozen(kw_only=True)
class WrongChannel:
    """A channel, its relative L2 error, and the largest that rounding can explain."""

    axis: int
    index: int
    error: float
    limit: float


def worst_channel(
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    unrounded: Sequence[Tensor],
    limit: float,
    repeats: int = 1,
) -> WrongChannel | None:
    """Return the channel that is furthest beyond its limit, or None if none is.

    A channel with few values is judged together with those nearest to it in size.

    Args:
        actual, expected, unrounded: one output, for each batch; see `CheckedBatch`.
        limit: the error that is allowed for the output as a whole.
        repeats: how often the batches hold each sample. Its copies are no further evidence.
    """
    axis = _channel_axis(expected)
    if axis is None or not expected[0].is_floating_point():
        return None
    sums = torch.zeros(expected[0].shape[axis], 4, dtype=torch.float64)
    for outputs in zip(actual, expected, unrounded, strict=True):
        sums += _channel_sums(*outputs, axis=axis)

    wrong = []
    least_square = _LEAST_SHARE**2 * float(sums[:, 0].max())
    order = sums[:, 0].argsort()
    pool = [0.0] * 4
    for index, channel in zip(order.tolist(), sums[order].tolist(), strict=True):
        if channel[0] <= least_square:
            continue
        pool = [total + part for total, part in zip(pool, channel, strict=True)]
        squares, fourth_powers, errors, quantizer_errors = pool
        # Kish's effective count, in which zeros and values far below the others count little.
        if squares**2 < _LEAST_VALUES * repeats * fourth_powers:
            continue
        pool = [0.0] * 4
        error = (errors / squares) ** 0.5
        quantizer_error = (quantizer_errors / squares) ** 0.5
        allowed = limit + _EXTRA_ERROR + _QUANTIZER_ERROR_FACTOR * quantizer_error
        if error > allowed:
            wrong.append(WrongChannel(axis=axis, index=index, error=error, limit=allowed))
    return max(wrong, key=lambda channel: channel.error / channel.limit, default=None)


def _channel_axis(outputs: Sequence[Tensor]) -> int | None:
    """Pick, of the axes with one size in all batches, a feature map's second or the shortest."""
    first = outputs[0]
    if first.numel() == 0 or any(output.ndim != first.ndim for output in outputs):
        return None
    fixed = [
        axis
        for axis in range(1, first.ndim)
        if all(output.shape[axis] == first.shape[axis] for output in outputs)
    ]
    if first.ndim >= 4 and 1 in fixed:
        return 1
    return min(fixed, key=lambda axis: first.shape[axis], default=None)


def _channel_sums(actual: Tensor, expected: Tensor, unrounded: Tensor, *, axis: int) -> Tensor:
    """Return [channels, 4]: summed squares, fourth powers, and squares of both differences."""
    # Masked positions hold -inf, or the lowest number of their type.
    counted = expected.abs() < torch.finfo(expected.dtype).max / 2
    others = [other for other in range(expected.ndim) if other != axis]

    expected = expected.float()
    values = expected.where(counted, 0)
    # In units of the largest value, the powers fit float32. A language model's logits are too many
    # for float64.
    unit = float(values.abs().max()) or 1.0

    def summed_squares(differences: Tensor) -> Tensor:
        return differences.masked_fill_(~counted, 0).div_(unit).square_().sum(others).double()

    squares = values.div_(unit).square_()
    parts = [
        squares.sum(others).double() * unit**2,
        squares.square_().sum(others).double() * unit**4,
        summed_squares(actual - expected) * unit**2,
        summed_squares(unrounded - expected) * unit**2,
    ]
    return torch.stack(parts, dim=1)
