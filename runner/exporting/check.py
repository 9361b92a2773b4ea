"""Compare an exported file's outputs with the torch model's."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from runner.compression.tensor.calls import Inputs, describe_shapes, tensors
from runner.compression.tensor.precision import HALF_TYPES
from runner.exporting.channels import worst_channel

# Allows for sums in another order, and for batch norm folded into weights.
_FLOAT_ERROR = 1e-3
# Allows for one more rounding to 8 bits, or for torch computing in 16 bits.
_ROUNDING_ERROR = 0.05
_MAX_ERROR = 0.35

# The largest checked batch has this many samples, or fewer if they hold more values than this.
_MOST_ROWS = 64
_MOST_VALUES = 2**19
# A token costs about as much to compute on as this many floats.
_VALUES_PER_TOKEN = 512


@attrs.frozen(kw_only=True, eq=False)
class CheckedBatch:
    """The outputs for one batch.

    Attributes:
        actual, expected: the file's, and the torch model's.
        unrounded: the torch model's without input quantizers, if it has any.
    """

    inputs: Inputs
    actual: list[Tensor]
    expected: list[Tensor]
    unrounded: list[Tensor] | None


class WrongOutputsError(RuntimeError):
    """A file's outputs differ from the model's by more than rounding explains."""


def checked_rows(two_samples: Inputs, their_outputs: Any) -> int:
    """Return how many samples a check can afford."""
    values = sum(output.numel() for output in tensors(their_outputs))
    for tensor in tensors(two_samples):
        is_tokens = tensor.ndim == 2 and not tensor.is_floating_point()
        values += tensor.numel() * (_VALUES_PER_TOKEN if is_tokens else 1)
    return min(_MOST_ROWS, 2 * _MOST_VALUES // max(values, 1))


def check_outputs(
    batches: Sequence[CheckedBatch], names: Sequence[str], *, runtime_rounds: bool, forward: str
) -> float:
    """Judge each output on each batch, then each of its channels. Return the largest error.

    Args:
        batches: the traced example comes first.
        names: of the outputs.
        runtime_rounds: whether the runtime rounds activations on its own.
        forward: where the model's `forward` is, for the message of a `WrongOutputsError`.
    """
    limit = max(allowed_output_error(b.expected, b.unrounded, runtime_rounds) for b in batches)
    errors = _batch_errors(batches)
    for batch, error in zip(batches, errors, strict=True):
        if error <= limit:
            continue
        shapes = describe_shapes(batch.inputs)
        fix = "Make it free of random numbers, and the same under torch.export"
        if errors[0] <= limit:
            fix = "It is right on the traced example, so remove any Python branch or loop on a size"
        raise WrongOutputsError(
            f"{forward}: the file's outputs differ from the model's by {error:.2%} on a batch "
            f"({shapes}), and rounding explains at most {limit:.2%}. {fix}, or deploy the packed "
            "file."
        )

    repeats = _repeats(batches)
    for index, name in enumerate(names):
        channel = worst_channel(
            [batch.actual[index] for batch in batches],
            [batch.expected[index] for batch in batches],
            [(batch.unrounded or batch.expected)[index] for batch in batches],
            limit,
            repeats,
        )
        if channel is not None:
            raise WrongOutputsError(
                f'{forward}: channel {channel.index} on axis {channel.axis} of "{name}" '
                f"is off by {channel.error:.0%} in the file, and rounding explains at most "
                f"{channel.limit:.0%}. Give the layer that computes it float inputs, with a rule "
                "in optimization.module_name_configs."
            )
    return max(errors)


def _repeats(batches: Sequence[CheckedBatch]) -> int:
    """Count how often the batches hold each sample, as when all are made from one example."""
    samples = []
    for batch in batches:
        inputs = [x for x in tensors(batch.inputs) if x.ndim > 0]
        for rows in zip(*inputs, strict=False):
            samples.append(tuple(row.double().numpy(force=True).tobytes() for row in rows))
    if not samples:
        return 1
    return len(samples) // len(set(samples))


def _batch_errors(batches: Sequence[CheckedBatch]) -> list[float]:
    """Return `output_error` for each batch, without what a few samples add to it by chance."""
    count = len(batches[0].expected)
    errors = []
    for batch in batches:
        fits = [x.shape for x in batch.actual] == [x.shape for x in batch.expected]
        errors.append(0.0 if fits and len(batch.expected) == count else math.inf)
    if any(errors):
        return errors

    for index in range(count):
        sizes = [_size(batch.expected[index]) for batch in batches]
        for number, batch in enumerate(batches):
            error = _tensor_error(batch.actual[index], batch.expected[index])
            if math.isfinite(error) and sizes[number] < max(sizes):
                error *= max(sizes[number], 1e-12) / max(sizes)
            errors[number] = max(errors[number], error)
    return errors


def _size(output: Tensor) -> float:
    """Return what an error is relative to: the root mean square, or for integers their number."""
    if not output.is_floating_point():
        return output.numel()
    finite = output.float().nan_to_num(nan=0, posinf=0, neginf=0)
    return float(finite.norm()) / math.sqrt(max(output.numel(), 1))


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
    is_16_bit = any(x.dtype in HALF_TYPES for x in expected)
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
