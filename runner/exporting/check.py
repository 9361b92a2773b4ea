"""Compare an exported file's outputs with the torch model's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# Allows for sums in another order, and for batch norm folded into weights.
_FLOAT_ERROR = 1e-3
# Allows for one more rounding to 8 bits, or for torch computing in 16 bits.
_ROUNDING_ERROR = 0.05
_MAX_ERROR = 0.35


def allowed_output_error(
    expected: Sequence[Tensor], unrounded: Sequence[Tensor] | None, runtime_rounds: bool
) -> float:
    """Return the largest `output_error` that rounding can explain.

    Args:
        expected: the torch model's outputs.
        unrounded: the outputs without input quantizers, if the model has any. A value that lands
            on the other side of one rounding step changes all later ones, so two right
            implementations can differ by about as much as either differs from these.
        runtime_rounds: whether the runtime rounds activations on its own.
    """
    if unrounded is not None:
        quantizer_error = output_error(unrounded, expected)
        return min(_MAX_ERROR, _ROUNDING_ERROR + 2 * quantizer_error)
    is_16_bit = any(x.dtype in (torch.float16, torch.bfloat16) for x in expected)
    if runtime_rounds or is_16_bit:
        return _ROUNDING_ERROR
    return _FLOAT_ERROR


def output_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the error of the worst output, or infinity if the shapes differ.

    For floats that is the relative L2 distance; for integers, the share of values that differ.
    """
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return math.inf
    return max(map(_tensor_error, actual, expected), default=0.0)


def _tensor_error(actual: Tensor, expected: Tensor) -> float:
    if not expected.is_floating_point():
        mismatches = int((actual != expected).sum())
        return mismatches / max(1, expected.numel())
    actual = actual.float()
    expected = expected.float()
    # Outputs may hold -inf where they are masked, but NaN never counts as agreement.
    distance = torch.where(actual == expected, 0, actual - expected).norm()
    finite = expected.nan_to_num(nan=0, posinf=0, neginf=0)
    relative = distance / finite.norm().clamp_min(1e-12)
    return float(relative.nan_to_num(nan=math.inf, posinf=math.inf))
