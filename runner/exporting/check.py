"""Holding a file's outputs against the torch model's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# Sums in another order, and batch norm folded into weights.
_EXACT = 1e-3
# One more rounding to 8 bits, or torch computing in 16 bits.
_ROUNDED = 0.05
_MOST = 0.35


def tolerance(
    expected: Sequence[Tensor], unrounded: Sequence[Tensor] | None, rounds: bool
) -> float:
    """The largest difference that is still noise.

    Args:
        unrounded: the outputs without input quantizers, if the model has any. A value that lands
            on the other side of one rounding step changes all later ones, so two right
            implementations can differ by about as much as either differs from these.
        rounds: whether the runtime rounds activations on its own.
    """
    if unrounded is not None:
        return min(_MOST, _ROUNDED + 2 * difference(unrounded, expected))
    half = any(x.dtype in (torch.float16, torch.bfloat16) for x in expected)
    return _ROUNDED if rounds or half else _EXACT


def difference(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative L2 distance of an output; for integers, the share that differs."""
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return math.inf
    return max((_distance(a, e) for a, e in zip(actual, expected, strict=True)), default=0.0)


def _distance(actual: Tensor, expected: Tensor) -> float:
    if not expected.is_floating_point():
        return int((actual != expected).sum()) / max(1, expected.numel())
    actual, expected = actual.float(), expected.float()
    # Outputs may hold -inf where they are masked, but NaN never counts as agreement.
    apart = torch.where(actual == expected, 0, actual - expected).norm()
    size = expected.nan_to_num(0, 0, 0).norm().clamp_min(1e-12)
    return float((apart / size).nan_to_num(math.inf, math.inf))
