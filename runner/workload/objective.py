"""The contract of an objective: how one kind of model is trained, judged and read."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

import attrs
import torch
from torch import Tensor

from runner.compression.tensor.calls import main_output
from runner.workload.logits import OutputFormat

# A class target with this value says to skip its position.
IGNORED = -100

# What an objective keeps of one batch's outputs, on the CPU.
Kept = list[Tensor]


@attrs.frozen(kw_only=True)
class Agreement:
    """How alike two models' answers are. 1 means the same.

    Attributes:
        worst: the lowest agreement of any sample; for a classifier, of any class.
        terms: [samples, 2]: how much of each sample agrees, and how much there is of it.
        is_share: `mean` is a share of answers that are either equal or not.
    """

    mean: float
    worst: float
    terms: Tensor
    is_share: bool = True

    @classmethod
    def of_counts(cls, agreed: Tensor, counts: Tensor) -> "Agreement":
        """Pool each sample's number of equal answers, out of its `counts`."""
        terms = torch.stack([agreed, counts], dim=1).double()
        answered = terms[terms[:, 1] > 0]
        if len(answered) == 0:
            return cls(mean=1.0, worst=1.0, terms=terms)
        mean = answered[:, 0].sum() / answered[:, 1].sum()
        worst = (answered[:, 0] / answered[:, 1]).min()
        return cls(mean=float(mean), worst=float(worst), terms=terms)


class Objective(ABC):
    """One kind of task. Register a subclass with `register_objective(name)`.

    Every objective compares a model with the float one, which needs no labels. One that has a
    `metric` also learns from labels. `outputs` is all that the model returns, and `logits` or
    `values` its main output. `counted` is false at padding, where the batch has any.

    Attributes:
        metric, mode: the name of its score with labels, and whether higher or lower is better.
        has_classes: the main output holds a score for each class.
        least_samples: with fewer test samples than this, its agreement says little.
        form: what the main output holds, and the axis of its classes or channels.
        labels: the name of each class, if known.
    """

    metric: ClassVar[str | None] = None
    mode: ClassVar[Literal["max", "min"]] = "max"
    has_classes: ClassVar[bool] = False
    least_samples: ClassVar[int] = 1

    def __init__(self, form: OutputFormat, labels: tuple[str, ...] | None) -> None:
        self.form = form
        self.labels = labels

    @classmethod
    def recognizes(cls, outputs: Any) -> bool:
        """Whether these outputs can only be of this kind."""
        return False

    # Against the float model

    @abstractmethod
    def keep(self, outputs: Any, counted: Tensor | None) -> Kept:
        """Reduce one batch's outputs to what `agreement` needs."""

    @abstractmethod
    def agreement(self, ours: list[Kept], theirs: list[Kept]) -> Agreement:
        """Compare what was kept of each batch with the float model's."""

    @abstractmethod
    def distance(
        self, outputs: Any, float_outputs: Any, counted: Tensor | None, temperature: float
    ) -> Tensor:
        """Return the differentiable loss that distillation lowers."""

    # With labels

    def batch_means(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return one batch's mean "loss", and its "accuracy" if it has one."""
        raise NotImplementedError

    def score_terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return [samples, terms]: numbers whose sums over the samples give the score."""
        raise NotImplementedError

    def score(self, sums: Tensor) -> Tensor:
        """Turn summed terms [..., terms] into scores [...]."""
        return ratio(sums)

    # For task=predict

    def prediction(self, outputs: Any) -> Tensor:
        """Reduce one batch's outputs to a tensor with a row for each sample."""
        return main_output(outputs)

    def columns(self, predictions: Tensor) -> dict[str, Any]:
        """Give the answers in the task's own terms, as arrays with a row for each sample.

        Rows of batches with other lengths are padded with NaN. Without columns, a CSV file gets
        the predictions themselves.
        """
        return {}


def ratio(sums: Tensor) -> Tensor:
    """Return the mean that terms of the form (sum, count) stand for."""
    return sums[..., 0] / sums[..., 1]


def has_target(targets: Tensor) -> Tensor:
    """Return a mask that is false where a class target says to skip the position."""
    if targets.is_floating_point():
        return torch.ones_like(targets, dtype=torch.bool)
    return targets != IGNORED


def sum_and_count(values: Tensor, targets: Tensor) -> Tensor:
    """Make `score_terms` from a value for each target: their sum and number in each sample."""
    samples = len(targets)
    sums = values.reshape(samples, -1).float().sum(dim=1)
    counts = has_target(targets).reshape(samples, -1).sum(dim=1)
    return torch.stack([sums, counts.float()], dim=1)
