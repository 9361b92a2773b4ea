"""Keep a model's answers on a split, and say how sure a comparison of two models is."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from runner.compression.tensor.calls import Inputs, tensors
from runner.workload.objective import Agreement, Kept, Objective

# Answers are kept up to this many numbers, 128 MB of them. Agreement is then of the first batches.
_MOST_VALUES = 2**25


@attrs.define
class Answers:
    """What one model said, batch by batch.

    Attributes:
        samples: how many samples it has answered.
        kept: what the objective keeps of each batch.
        terms: the score in parts that add up: a row for each sample, or for each fold.
    """

    samples: int = 0
    kept: list[Kept] = attrs.field(factory=list)
    terms: list[Tensor] = attrs.field(factory=list)
    kept_values: int = 0

    def add(self, outputs: Any, objective: Objective, counted: Tensor | None) -> None:
        """Keep one batch's outputs. `counted` is false at padding."""
        kept = objective.keep(outputs, counted)
        self.samples += len(kept[0])
        if self.kept_values < _MOST_VALUES:
            self.kept.append(kept)
            self.kept_values += sum(part.numel() for part in kept)


def real_positions(inputs: Inputs) -> Tensor | None:
    """Return the mask that is false at the padding of a batch's outputs, if it has one."""
    if isinstance(inputs, Mapping):
        for key in ("decoder_attention_mask", "attention_mask"):
            if isinstance(inputs.get(key), Tensor):
                return tensors(inputs[key])[0].bool()
    return None


def compare(answers: Answers, reference: Answers, objective: Objective) -> Agreement | None:
    """Return the agreement of two models; None if they did not answer the same batches."""
    if not reference.kept or answers.samples != reference.samples:
        return None
    batches = min(len(answers.kept), len(reference.kept))
    try:
        return objective.agreement(answers.kept[:batches], reference.kept[:batches])
    except RuntimeError:  # Their outputs have other shapes.
        return None


def least_disagreement(agreement: Agreement) -> float:
    """Return how much two models surely disagree, given how few answers may have been compared.

    For a share this is the lower end of Wilson's 95% interval.
    """
    share = 1 - agreement.mean
    count = float(agreement.terms[:, 1].sum())
    if not agreement.is_share or count == 0:
        return share
    z = 1.96
    centre = share + z**2 / (2 * count)
    margin = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    return max((centre - margin) / (1 + z**2 / count), 0.0)


def paired_error(
    answers: Answers, reference: Answers, score: Callable[[Tensor], Tensor]
) -> float | None:
    """Return the standard error of the difference between two models' scores.

    It is the jackknife's: each row of terms is left out in turn, on both sides. The positions of
    one sample are not independent, so a row counts as one observation.
    """
    if not answers.terms or not reference.terms:
        return None
    ours = torch.cat(answers.terms).double()
    theirs = torch.cat(reference.terms).double()
    if ours.shape != theirs.shape:
        return None
    usable = (ours - theirs).isfinite().all(dim=1)
    ours = ours[usable]
    theirs = theirs[usable]
    rows = len(ours)
    if rows < 2:
        return None
    differences = score(ours.sum(dim=0) - ours) - score(theirs.sum(dim=0) - theirs)
    error = math.sqrt((rows - 1) * float(differences.var(correction=0)))
    return error if math.isfinite(error) else None
