"""Keep a model's answers on a split in little memory, and compare those of two models."""

import math

import attrs
import torch
from torch import Tensor

from runner.workload.logits import OutputFormat, as_logits, by_channel, one_per_class

# Outputs that are not classes are kept whole, but only for the first batches: 128 MB of them.
_MOST_VALUES = 2**25


@attrs.define
class Answers:
    """What one model said, batch by batch.

    Attributes:
        samples: how many samples it has answered.
        outputs: for each batch, the top classes [positions], or the values [positions, channels].
        terms: the score in parts that add up, as rows of (sum, count): one for each sample, or
            for each fold of the split.
    """

    samples: int = 0
    outputs: list[Tensor] = attrs.field(factory=list)
    terms: list[Tensor] = attrs.field(factory=list)

    def add(self, outputs: Tensor, form: OutputFormat, counted: Tensor | None = None) -> None:
        """Keep one batch's main output. `counted` is false at positions that have no target."""
        outputs = torch.atleast_1d(outputs.detach())
        self.samples += len(outputs)
        if form.kind == "values":
            if sum(kept.numel() for kept in self.outputs) < _MOST_VALUES:
                self.outputs.append(by_channel(outputs, form.axis).float().cpu().clone())
            return

        scores = by_channel(outputs, form.axis)
        if form.kind == "probabilities":
            scores = as_logits(scores)
        top = one_per_class(scores).argmax(dim=1)
        if counted is not None and counted.numel() == top.numel():
            top = top[counted.flatten()]
        self.outputs.append(top.int().cpu())

    @property
    def has_classes(self) -> bool:
        return not any(kept.is_floating_point() for kept in self.outputs)


def agreement(answers: Answers, reference: Answers) -> float | None:
    """Return the share of equal top classes, or 1 minus the worst channel's relative error.

    It is None if the two did not answer the same batches.
    """
    shapes = [kept.shape for kept in reference.outputs]
    if not shapes or shapes != [kept.shape for kept in answers.outputs]:
        return None
    if reference.has_classes:
        return float((torch.cat(answers.outputs) == torch.cat(reference.outputs)).double().mean())

    actual = _joined(answers.outputs)
    expected = _joined(reference.outputs)
    # Equal infinities, as at masked positions, are no error.
    errors = torch.where(actual == expected, 0.0, actual - expected).norm(dim=0)
    sizes = expected.nan_to_num(0, 0, 0).norm(dim=0)
    # A channel that is always zero has no size to be relative to.
    floor = max(1e-3 * float(sizes.max()), 1e-30)
    worst = float((errors / sizes.clamp(min=floor)).max())
    if not worst < 1:
        return 0.0
    return 1 - worst


def least_disagreement(answers: Answers, reference: Answers) -> float:
    """Return how much two models surely disagree, given how few answers may have been compared.

    For classes this is the lower end of Wilson's 95% interval.
    """
    agreed = agreement(answers, reference)
    if agreed is None:
        return 1.0
    share = 1 - agreed
    if not reference.has_classes:
        return share
    count = sum(len(kept) for kept in reference.outputs)
    z = 1.96
    centre = share + z**2 / (2 * count)
    margin = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    return max((centre - margin) / (1 + z**2 / count), 0.0)


def paired_error(answers: Answers, reference: Answers) -> float | None:
    """Return the standard error of the difference between the means of two models' `terms`.

    The positions of one sample are not independent, so each row counts as one observation.
    """
    if not answers.terms or not reference.terms:
        return None
    ours = torch.cat(answers.terms).double()
    theirs = torch.cat(reference.terms).double()
    if ours.shape != theirs.shape:
        return None
    differences = ours[:, 0] - theirs[:, 0]
    usable = differences.isfinite() & (theirs[:, 1] > 0)
    differences = differences[usable]
    counts = theirs[usable, 1]
    rows = len(differences)
    if rows < 2:
        return None
    residuals = differences - counts * differences.sum() / counts.sum()
    return math.sqrt(rows / (rows - 1) * float(residuals.square().sum())) / float(counts.sum())


def _joined(batches: list[Tensor]) -> Tensor:
    """Join batches as [positions, channels]. An axis that varies in size holds no channels."""
    if len({batch.shape[1] for batch in batches}) > 1:
        batches = [batch.reshape(-1, 1) for batch in batches]
    return torch.cat(batches)
