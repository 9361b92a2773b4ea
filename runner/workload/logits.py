"""Read a classifier's outputs as logits, whichever form the model gives them in."""

import warnings
from collections.abc import Sequence
from typing import Literal

import attrs
import torch
from torch import Tensor

from runner.compression.tensor.packed import clip

# With fewer outputs than this, logits may all lie in [0, 1] by chance.
_ENOUGH_OUTPUTS = 16


@attrs.frozen
class OutputFormat:
    """What a model's main output holds, and on which axis its classes or channels lie."""

    kind: Literal["logits", "probabilities", "values"]
    axis: int


def class_axis(logits: Tensor, target_shape: Sequence[int] = ()) -> int:
    """Find the axis of the classes: the one that a sample's targets, if known, do not have."""
    if tuple(logits.shape[1:-1]) == tuple(target_shape):
        return -1
    if tuple(logits.shape[2:]) == tuple(target_shape):
        return 1
    # By custom, sequences have their classes last and images second.
    if logits.ndim <= 3:
        return -1
    return 1


def by_channel(outputs: Tensor, axis: int) -> Tensor:
    """View outputs as [positions, channels], given the axis of their classes or channels."""
    if outputs.ndim == 1:
        return outputs[:, None]
    return outputs.movedim(axis, -1).flatten(0, -2)


def as_logits(probabilities: Tensor) -> Tensor:
    """Undo a sigmoid, if there is one output for each sample, or else a softmax."""
    if _is_binary(probabilities):
        return probabilities.logit(1e-7)
    return clip(probabilities, 1e-12).log()


def one_per_class(logits: Tensor) -> Tensor:
    """Turn the single logit of a binary classifier into [samples, 2]. Leave others as they are."""
    if not _is_binary(logits):
        return logits
    positive = logits.flatten()
    return torch.stack([torch.zeros_like(positive), positive], dim=1)


def warn_of_probabilities(outputs: Tensor) -> None:
    """Warn if these look like a sigmoid's outputs. As logits, they would all mean class 1."""
    if outputs.numel() != len(outputs) or len(outputs) < _ENOUGH_OUTPUTS:
        return
    if ((outputs >= 0) & (outputs <= 1)).all():
        warnings.warn(
            "The model's outputs all lie in [0, 1], but are read as logits. If it ends in a "
            "sigmoid, set objective.outputs=probabilities.",
            stacklevel=1,
        )


def _is_binary(outputs: Tensor) -> bool:
    return outputs.ndim == 1 or outputs.shape[1:] == (1,)
