"""The steps, loss and score for a plain `nn.Module`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F

from runner.compression.tensor.calls import Inputs, call, main_output, tensors
from runner.config.targets import instantiate
from runner.errors import UserError
from runner.workload.batch_layout import BatchLayout
from runner.workload.logits import as_logits, warn_of_probabilities
from runner.workload.workload import Workload

# The score of each kind of data.
BUILT_IN_SCORES = {
    "classification": "accuracy",
    "regression": "mse",
    "language_model": "perplexity",
}
IGNORED = -100
# Its exponential, the perplexity, still fits in a float32.
_LARGEST_MEAN_LOSS = 80


def has_target(targets: Tensor) -> Tensor:
    """Return a mask that is false where a class target says to skip the position."""
    if targets.is_floating_point():
        return torch.ones_like(targets, dtype=torch.bool)
    return targets != IGNORED


def _class_axis_first(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Shape logits as [samples, classes, ...], whether the classes come last or second."""
    if outputs.ndim > 2 and outputs.shape[:-1] == targets.shape:
        return outputs.flatten(0, -2), targets.flatten()
    return outputs, targets.reshape(outputs.shape[:1] + outputs.shape[2:])


def _loss_and_hits(kind: str, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the mean loss, and for a classifier a mask of the targets that it got right."""
    if kind == "regression":
        values = targets.reshape(outputs.shape).to(outputs.dtype)
        return F.mse_loss(outputs, values), None
    if outputs.numel() == targets.numel():
        return _binary_loss_and_hits(outputs, targets)

    logits, classes = _class_axis_first(outputs, targets.long())
    loss = F.cross_entropy(logits, classes, ignore_index=IGNORED)
    if kind == "language_model":
        return loss, None
    return loss, logits.argmax(1) == classes


def _binary_loss_and_hits(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logits = outputs.flatten()
    classes = targets.flatten().to(outputs.dtype)
    if classes.max() > 1:
        raise UserError(
            f"model: it has one output, but the targets are classes up to {int(classes.max())}. "
            "Give it an output for each class, or save the targets as floats for regression."
        )
    loss = F.binary_cross_entropy_with_logits(logits, classes)
    hits = (logits > 0) == (classes > 0)
    return loss, hits


def _count_targets(targets: Any) -> Tensor:
    return has_target(tensors(targets)[0]).sum()


def _for_progress(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """Choose what a step returns. The progress lines show it."""
    shown = {"loss": values["loss"]}
    if "accuracy" in values:
        shown["acc"] = values["accuracy"]
    return shown


class Supervised(LightningModule):
    """Logs `val_loss` and `val_<name>` for the score and each of `objective.metrics`.

    Attributes:
        observer: is shown the outputs and the targets of each batch that is evaluated.
    """

    def __init__(self, network: nn.Module, workload: Workload) -> None:
        super().__init__()
        objective = workload.objective
        self.network = network

        # A closure, so that a callback's deep copy of this module does not copy the data.
        def split_batch(batch: Any) -> tuple[Inputs, Any]:
            return workload.layout.split(batch)

        self._split_batch = split_batch
        self._kind = workload.data.info.kind
        self._gives_probabilities = objective.outputs == "probabilities"

        self.loss: Any = None
        if objective.loss:
            self.loss = instantiate(objective.loss, "objective.loss")
        self.metrics: Any = nn.ModuleDict()
        for name, node in objective.metrics.items():
            self.metrics[name] = instantiate(node, f"objective.metrics.{name}")

        # With a loss of the user's own, the outputs need not be class logits or target values.
        self._built_in_score = BUILT_IN_SCORES[self._kind]
        self._uses_built_in = self.loss is None or objective.score == self._built_in_score
        self._sums: dict[str, float] = {}
        self._target_count = 0
        self.observer: Callable[[Tensor, Any], None] | None = None

    def computes(self, score: str) -> bool:
        """Tell whether `score` is the built-in one, which `score_terms` can take apart."""
        return self._uses_built_in and score == self._built_in_score and score not in self.metrics

    def score_terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return [samples, 2]: each sample's sum of hits or losses, and its number of targets."""
        if self._gives_probabilities:
            outputs = as_logits(outputs)
        if self._kind == "language_model":
            logits, flat_targets = _class_axis_first(outputs, targets.long())
            terms = F.cross_entropy(logits, flat_targets, ignore_index=IGNORED, reduction="none")
        elif self._kind == "regression":
            terms = (outputs.float() - targets.reshape(outputs.shape)).square()
        else:
            _, hits = _loss_and_hits(self._kind, outputs, targets)
            assert hits is not None
            terms = hits
        samples = len(targets)
        sums = terms.reshape(samples, -1).float().sum(dim=1)
        counts = has_target(targets).reshape(samples, -1).sum(dim=1)
        return torch.stack([sums, counts.float()], dim=1).cpu()

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        outputs, targets = self._outputs_and_targets(batch)
        return _for_progress(self._batch_means(outputs, targets))

    def validation_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        outputs, targets = self._outputs_and_targets(batch)
        means = self._batch_means(outputs, targets)
        if self.observer is not None:
            self.observer(outputs, targets)
        if batch_idx == 0 and "accuracy" in means and not self._gives_probabilities:
            warn_of_probabilities(outputs)

        self._add_to_sums(means, int(_count_targets(targets)))
        if isinstance(targets, Tensor) and outputs.numel() == targets.numel():
            outputs = outputs.reshape(targets.shape)
        for metric in self.metrics.values():
            metric.update(outputs, targets)
        return _for_progress(means)

    def on_validation_epoch_start(self) -> None:
        self._sums = {}
        self._target_count = 0
        for metric in self.metrics.values():
            metric.reset()

    def on_validation_epoch_end(self) -> None:
        self._log_means("val")

    test_step = validation_step
    on_test_epoch_start = on_validation_epoch_start

    def on_test_epoch_end(self) -> None:
        self._log_means("test")

    def _outputs_and_targets(self, batch: Any) -> tuple[Tensor, Any]:
        inputs, targets = self._split_batch(batch)
        return main_output(call(self.network, inputs)), targets

    def _batch_means(self, outputs: Tensor, targets: Any) -> dict[str, Tensor]:
        """Compute the loss and, where it applies, the built-in score."""
        means = {}
        if self._uses_built_in:
            means = self._built_in_means(outputs, targets)
        if self.loss is not None:
            # [batch] against [batch, 1] would broadcast to a square.
            if isinstance(targets, Tensor) and targets.numel() == outputs.numel():
                targets = targets.reshape(outputs.shape).to(outputs.dtype)
            means["loss"] = self.loss(outputs, targets)
        return means

    def _built_in_means(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        if self._gives_probabilities:
            outputs = as_logits(outputs)
        loss, hits = _loss_and_hits(self._kind, outputs, targets)
        if hits is None:
            return {"loss": loss, self._built_in_score: loss.detach()}
        return {"loss": loss, "accuracy": hits.sum() / _count_targets(targets)}

    def _add_to_sums(self, means: dict[str, Tensor], target_count: int) -> None:
        if target_count == 0:
            return
        self._target_count += target_count
        for name, mean in means.items():
            self._sums[name] = self._sums.get(name, 0.0) + float(mean) * target_count

    def _log_means(self, split: str) -> None:
        # Under DDP every process evaluates the whole split, so there is nothing to reduce.
        means = {name: total / self._target_count for name, total in self._sums.items()}
        if "perplexity" in means:
            means["perplexity"] = math.exp(min(means["perplexity"], _LARGEST_MEAN_LOSS))
        for name, metric in self.metrics.items():
            means[name] = float(metric.compute().float().mean())
        self.log_dict({f"{split}_{name}": value for name, value in means.items()}, batch_size=1)


class Predictor(LightningModule):
    """Gives a network's main output for each batch; for a language model, its next tokens."""

    def __init__(self, network: nn.Module, layout: BatchLayout, *, tokens: bool) -> None:
        super().__init__()
        self.network = network
        self._inputs = layout.inputs
        self._tokens = tokens

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        outputs = main_output(call(self.network, self._inputs(batch, self.device)))
        if self._tokens:
            return outputs.argmax(-1)
        return outputs
