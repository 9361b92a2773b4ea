"""Tasks whose answer is a class: for a sample, for each token, or for each pixel."""

from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from runner.plugin_api import (
    IGNORED,
    Agreement,
    Kept,
    Objective,
    UserError,
    as_logits,
    by_channel,
    has_target,
    main_output,
    one_per_class,
    sum_and_count,
)

# Its exponential, the perplexity, still fits in a float32.
_LARGEST_MEAN_LOSS = 80


class Tokens(Objective):
    """A class for each position. Agreement is the share of equal top classes."""

    metric = "accuracy"
    has_classes = True

    def keep(self, outputs: Any, counted: Tensor | None) -> Kept:
        """Keep the top classes as [samples, positions], with -1 at padding."""
        logits = torch.atleast_1d(main_output(outputs))
        top = one_per_class(self._logits(by_channel(logits, self.form.axis))).argmax(dim=1)
        if counted is not None and counted.numel() == top.numel():
            top = top.masked_fill(~counted.flatten(), -1)
        return [top.reshape(len(logits), -1).int().cpu()]

    def agreement(self, ours: list[Kept], theirs: list[Kept]) -> Agreement:
        agreed = []
        counts = []
        for (our_top,), (their_top,) in zip(ours, theirs, strict=True):
            counted = their_top >= 0
            agreed.append((counted & (our_top == their_top)).sum(dim=1))
            counts.append(counted.sum(dim=1))
        return Agreement.of_counts(torch.cat(agreed), torch.cat(counts))

    def distance(
        self, outputs: Any, float_outputs: Any, counted: Tensor | None, temperature: float
    ) -> Tensor:
        """Return the Kullback-Leibler divergence at `temperature` (Hinton et al., 2015)."""
        ours = main_output(outputs).float()
        theirs = main_output(float_outputs).float()
        axis = self.form.axis
        if ours.ndim == 1 or ours.shape[axis] == 1:
            return F.mse_loss(ours, theirs)
        our_log_probs = F.log_softmax(self._logits(ours) / temperature, axis)
        their_log_probs = F.log_softmax(self._logits(theirs) / temperature, axis)
        divergence = F.kl_div(our_log_probs, their_log_probs, reduction="none", log_target=True)
        divergence = divergence.sum(axis)
        if counted is not None and counted.shape == divergence.shape:
            divergence = divergence[counted]
        return divergence.mean() * temperature**2

    def batch_means(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        logits = self._logits(outputs)
        accuracy = _hits(logits, targets).sum() / has_target(targets).sum()
        return {"loss": _cross_entropy(logits, targets), "accuracy": accuracy}

    def score_terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return sum_and_count(_hits(self._logits(outputs), targets), targets)

    def columns(self, predictions: Tensor) -> dict[str, Any]:
        logits = one_per_class(self._logits(predictions)).float()
        confidence, index = logits.softmax(self.form.axis).max(self.form.axis)
        labels = index.numpy()
        if self.labels:
            # A model may have more outputs than the data has names.
            unnamed = range(len(self.labels), int(index.max()) + 1)
            labels = np.array([*self.labels, *map(str, unnamed)])[labels]
        padding = "" if self.labels else IGNORED
        labels = np.where(confidence.isnan().numpy(), padding, labels)
        return {"label": labels, "confidence": confidence.numpy()}

    def _logits(self, outputs: Tensor) -> Tensor:
        if self.form.kind == "probabilities":
            return as_logits(outputs)
        return outputs


class Classification(Tokens):
    """A class for each sample. One sample agrees or does not, so the worst case is a class."""

    def agreement(self, ours: list[Kept], theirs: list[Kept]) -> Agreement:
        agreement = super().agreement(ours, theirs)
        our_top = torch.cat([top.flatten() for (top,) in ours])
        their_top = torch.cat([top.flatten() for (top,) in theirs])
        classes = their_top[their_top >= 0]
        kept = their_top[(their_top >= 0) & (our_top == their_top)]
        counts = torch.bincount(classes)
        by_class = Agreement.of_counts(torch.bincount(kept, minlength=len(counts)), counts)
        return attrs.evolve(agreement, worst=by_class.worst)


class Segmentation(Tokens):
    """A class for each pixel. The score is the mean, over the classes that occur, of their IoU."""

    metric = "iou"

    def score_terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each sample's intersections for all classes, and then its unions."""
        logits = _resized_to(self._logits(outputs), targets, self.form.axis)
        scores = one_per_class(by_channel(logits, self.form.axis))
        classes = scores.shape[1]
        predicted = scores.argmax(dim=1).reshape(len(targets), -1)
        truth = targets.long().reshape(len(targets), -1)
        counted = has_target(truth)

        def count(labels: Tensor, where: Tensor) -> Tensor:
            counts = torch.zeros(len(labels), classes, device=labels.device)
            return counts.scatter_add_(1, labels * where, where.float())

        intersection = count(truth, counted & (predicted == truth))
        union = count(truth, counted) + count(predicted, counted) - intersection
        return torch.cat([intersection, union], dim=1)

    def score(self, sums: Tensor) -> Tensor:
        intersection, union = sums.chunk(2, dim=-1)
        return (intersection / union).nanmean(dim=-1)

    def batch_means(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return super().batch_means(_resized_to(outputs, targets, self.form.axis), targets)

    def columns(self, predictions: Tensor) -> dict[str, Any]:
        scores = one_per_class(self._logits(by_channel(predictions, self.form.axis)))
        shape = predictions.movedim(self.form.axis, -1).shape[:-1]
        return {"mask": scores.argmax(dim=1).reshape(shape).numpy()}


class Generation(Tokens):
    """The next token at each position, given the right ones before it."""

    metric = "perplexity"
    mode = "min"

    def batch_means(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"loss": _cross_entropy(self._logits(outputs), targets)}

    def score_terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits, tokens = _class_axis_first(self._logits(outputs), targets.long())
        losses = F.cross_entropy(logits, tokens, ignore_index=IGNORED, reduction="none")
        return sum_and_count(losses, targets)

    def score(self, sums: Tensor) -> Tensor:
        return super().score(sums).clamp(max=_LARGEST_MEAN_LOSS).exp()

    def prediction(self, outputs: Any) -> Tensor:
        return main_output(outputs).argmax(-1)

    def columns(self, predictions: Tensor) -> dict[str, Any]:
        return {}


def _class_axis_first(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Shape logits as [samples, classes, ...], whether the classes come last or second."""
    if logits.ndim > 2 and logits.shape[:-1] == targets.shape:
        return logits.flatten(0, -2), targets.flatten()
    return logits, targets.reshape(logits.shape[:1] + logits.shape[2:])


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    if logits.numel() != targets.numel():
        return F.cross_entropy(*_class_axis_first(logits, targets.long()), ignore_index=IGNORED)

    classes = targets.flatten().to(logits.dtype)
    if classes.max() > 1:
        raise UserError(
            f"model: it has one output, but the targets are classes up to {int(classes.max())}. "
            "Give it an output for each class, or save the targets as floats for regression."
        )
    counted = classes != IGNORED
    return F.binary_cross_entropy_with_logits(logits.flatten()[counted], classes[counted])


def _hits(logits: Tensor, targets: Tensor) -> Tensor:
    """Return a mask of the targets that the model got right."""
    if logits.numel() == targets.numel():
        is_right = (logits.flatten() > 0) == (targets.flatten() > 0)
        return is_right & has_target(targets).flatten()
    logits, classes = _class_axis_first(logits, targets.long())
    return logits.argmax(1) == classes


def _resized_to(logits: Tensor, masks: Tensor, axis: int) -> Tensor:
    """Bring logits to the masks' size. Many networks predict at a quarter of it."""
    if logits.ndim != 4 or axis != 1 or logits.shape[2:] == masks.shape[-2:]:
        return logits
    return F.interpolate(logits, masks.shape[-2:], mode="bilinear")
