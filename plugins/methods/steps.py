"""Grids with any step, whose size in the file is left to the entropy coder."""

import math
from typing import Any

import attrs
import torch
from torch import Tensor

from runner.plugin_api import PackedWeight

# Error feedback moves weights, so the largest starts at most this far toward the grid's end.
_HEADROOM = 0.9


def step_sizes(matrix: Tensor, step: float, max_level: int, relevance: Tensor | None) -> Tensor:
    """Return [rows, 1]: `step` times the root mean square, or more where a row would not fit.

    `relevance`, [columns], weighs that mean.
    """
    squares = torch.linalg.vector_norm(matrix, dim=0).square() / len(matrix)
    mean_square = squares.mean()
    if relevance is not None and relevance.any():
        mean_square = squares @ relevance / relevance.sum()
    wanted = (step * mean_square.sqrt()).clamp(min=1e-30)
    low, high = matrix.aminmax(dim=1, keepdim=True)
    needed = torch.maximum(-low, high) / (_HEADROOM * max_level)
    # Quarter octaves, because few different scales take few bytes.
    widening = torch.exp2((4 * torch.log2(needed / wanted)).clamp(min=0).ceil() / 4)
    sizes: Tensor = wanted * widening
    return sizes


def narrowed(packed: PackedWeight) -> PackedWeight:
    """Return a symmetric weight in the fewest bits that hold it, marked for compact storage."""
    assert packed.codes is not None and packed.scale is not None
    center = 2 ** (packed.bits - 1)
    low, high = packed.codes.aminmax()
    largest = max(center - int(low), int(high) - center, 1)
    bits = min(largest.bit_length() + 1, packed.bits)
    new_center = 2 ** (bits - 1)
    scale = packed.scale
    if (scale == scale[:1]).all():
        scale = scale[:1].clone()
    return attrs.evolve(
        packed,
        bits=bits,
        codes=packed.codes.clamp(min=1) - (center - new_center),
        scale=scale,
        zero_point=packed.codes.new_full((1, 1), new_center),
        compact=True,
    )


def penalized(levels: Tensor, penalty: float) -> Tensor:
    """Return [rows, columns] of levels as they are, but with the cost in bits in their gradient.

    The cost counts in units of that gradient's root mean square. So a `penalty` means the same
    with any loss, loss scaling, accumulation or Trainer, and has no state to save.
    """
    result: Tensor = _BitPenalty.apply(levels, penalty)  # type: ignore[no-untyped-call]
    return result


class _BitPenalty(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, levels: Tensor, penalty: float) -> Tensor:
        context.save_for_backward(levels)
        context.penalty = penalty
        return levels.view_as(levels)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (levels,) = context.saved_tensors
        unit = torch.linalg.vector_norm(gradient) / math.sqrt(gradient.numel())
        return gradient.addcmul(_cost_slope(levels), unit * context.penalty), None


def _cost_slope(levels: Tensor) -> Tensor:
    """Return the slope of a smooth stand-in for each level's bits.

    It is steepest where a level turns from zero to one. It is steeper in rows and columns that are
    mostly zeros, where the packed file spends more on any other code.
    """
    squares = levels.square()
    is_nonzero = (squares > 0.25).to(levels.dtype)

    def bits(density: Tensor) -> Tensor:
        return torch.log2(1 + 1 / (density + 1e-3))

    usual_bits = bits(is_nonzero.mean())
    row_bits = bits(is_nonzero.mean(dim=1, keepdim=True))
    column_bits = bits(is_nonzero.mean(dim=0, keepdim=True))
    factors = ((row_bits + column_bits) / usual_bits - 1).clamp_(min=0.25)
    return factors.mul_(levels).div_(squares.add_(0.25))
