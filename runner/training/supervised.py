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

# The score of each kind of data, and which way is better.
SCORES = {
    "classification": ("accuracy", "max"),
    "regression": ("mse", "min"),
    "language_model": ("perplexity", "min"),
}
IGNORED = -100


def has_target(targets: Tensor) -> Tensor:
    """Return a mask that is false where a class target says to skip the position."""
    if targets.is_floating_point():
        return torch.ones_like(targets, dtype=torch.bool)
    return targets != IGNORED


def _class_axis_first(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Logits as [samples, classes, ...], whether the model puts the classes last or second."""
    if outputs.ndim > 2 and outputs.shape[:-1] == targets.shape:
        return outputs.flatten(0, -2), targets.flatten()
    return outputs, targets.reshape(outputs.shape[:1] + outputs.shape[2:])


def _loss_and_hits(kind: str, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | None]:
    """The mean loss, and for classes which targets were hit."""
    if kind == "regression":
        return F.mse_loss(outputs, targets.reshape(outputs.shape).to(outputs.dtype)), None
    if outputs.numel() == targets.numel():
        logits, truth = outputs.flatten(), targets.flatten().to(outputs.dtype)
        if truth.max() > 1:
            raise UserError(
                f"model: it has one output, but the targets are classes up to {int(truth.max())}. "
                "Give it an output for each class, or save the targets as floats for regression."
            )
        return F.binary_cross_entropy_with_logits(logits, truth), (logits > 0) == (truth > 0)
    outputs, targets = _class_axis_first(outputs, targets.long())
    loss = F.cross_entropy(outputs, targets, ignore_index=IGNORED)
    return loss, None if kind == "language_model" else outputs.argmax(1) == targets


def _shown(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """What a step returns, for the progress lines."""
    return {"loss": values["loss"]} | ({"acc": values["accuracy"]} if "accuracy" in values else {})


class Supervised(LightningModule):
    """Logs `val_loss` and `val_<name>` for the score and each of `objective.metrics`.

    Attributes:
        observer: is shown the outputs and the targets of each batch that is evaluated.
    """

    def __init__(self, network: nn.Module, workload: Workload) -> None:
        super().__init__()
        self.network = network
        # A closure, so that a callback's deep copy of this module does not copy the data.
        self._split: Callable[[Any], tuple[Inputs, Any]] = lambda batch: workload.layout.split(
            batch
        )
        self._kind = workload.data.info.kind
        self._probabilities = workload.objective.outputs == "probabilities"
        objective = workload.objective
        self.loss = instantiate(objective.loss, "objective.loss") if objective.loss else None
        self.metrics = nn.ModuleDict(
            {
                name: instantiate(node, f"objective.metrics.{name}")
                for name, node in objective.metrics.items()
            }
        )
        # With a loss of the user's own, the outputs need not be class logits or target values.
        own_score = SCORES[workload.data.info.kind][0]
        self._judges = self.loss is None or objective.score == own_score
        self._sums: dict[str, float] = {}
        self._count = 0
        self.observer: Callable[[Tensor, Any], None] | None = None

    def computes(self, score: str) -> bool:
        """Whether `score` is the built-in one, which `score_terms` can take apart."""
        return self._judges and score == SCORES[self._kind][0] and score not in self.metrics

    def score_terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return [samples, 2]: each sample's sum of hits or losses, and its number of targets."""
        if self._probabilities:
            outputs = as_logits(outputs)
        if self._kind == "language_model":
            logits, flat_targets = _class_axis_first(outputs, targets.long())
            terms = F.cross_entropy(logits, flat_targets, ignore_index=IGNORED, reduction="none")
        elif self._kind == "regression":
            terms = (outputs.float() - targets.reshape(outputs.shape)).square()
        else:
            hits = _loss_and_hits(self._kind, outputs, targets)[1]
            assert hits is not None
            terms = hits
        samples = len(targets)
        sums = terms.reshape(samples, -1).float().sum(dim=1)
        counts = has_target(targets).reshape(samples, -1).sum(dim=1)
        return torch.stack([sums, counts.float()], dim=1).cpu()

    def step(self, batch: Any) -> tuple[dict[str, Tensor], Tensor, Any]:
        inputs, targets = self._split(batch)
        outputs = main_output(call(self.network, inputs))
        values = {}
        if self._judges:
            kind, logits = self._kind, as_logits(outputs) if self._probabilities else outputs
            values["loss"], hits = _loss_and_hits(kind, logits, targets)
            if hits is None:
                values[SCORES[kind][0]] = values["loss"].detach()
            else:
                values["accuracy"] = hits.sum() / self._weight(targets)
        if self.loss is not None:
            # [batch] against [batch, 1] would broadcast to a square.
            alike = isinstance(targets, Tensor) and targets.numel() == outputs.numel()
            truth = targets.reshape(outputs.shape).to(outputs.dtype) if alike else targets
            values["loss"] = self.loss(outputs, truth)
        return values, outputs, targets

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        values = self.step(batch)[0]
        return _shown(values)

    def validation_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        values, outputs, targets = self.step(batch)
        weight = int(self._weight(targets))
        if self.observer is not None:
            self.observer(outputs, targets)
        if batch_idx == 0 and "accuracy" in values and not self._probabilities:
            warn_of_probabilities(outputs)
        self._count += weight
        for name, value in values.items() if weight else ():
            self._sums[name] = self._sums.get(name, 0.0) + float(value) * weight
        if isinstance(targets, Tensor) and outputs.numel() == targets.numel():
            outputs = outputs.reshape(targets.shape)
        for metric in self.metrics.values():
            metric.update(outputs, targets)  # type: ignore[operator]
        return _shown(values)

    def on_validation_epoch_start(self) -> None:
        self._sums, self._count = {}, 0
        for metric in self.metrics.values():
            metric.reset()  # type: ignore[operator]

    def on_validation_epoch_end(self) -> None:
        self._log_means("val")

    test_step = validation_step
    on_test_epoch_start = on_validation_epoch_start

    def on_test_epoch_end(self) -> None:
        self._log_means("test")

    def _log_means(self, split: str) -> None:
        # Under DDP every process evaluates the whole split, so there is nothing to reduce.
        means = {name: total / self._count for name, total in self._sums.items()}
        if "perplexity" in means:
            means["perplexity"] = math.exp(min(means["perplexity"], 80))
        for name, metric in self.metrics.items():
            means[name] = float(metric.compute().float().mean())  # type: ignore[operator]
        self.log_dict({f"{split}_{name}": value for name, value in means.items()}, batch_size=1)

    @staticmethod
    def _weight(targets: Any) -> Tensor:
        return has_target(tensors(targets)[0]).sum()


class Predictor(LightningModule):
    """Gives a network's main output for each batch; for a language model, its next tokens."""

    def __init__(self, network: nn.Module, layout: BatchLayout, *, tokens: bool) -> None:
        super().__init__()
        self.network = network
        self._inputs = layout.inputs
        self._tokens = tokens

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        outputs = main_output(call(self.network, self._inputs(batch)))
        return outputs.argmax(-1) if self._tokens else outputs
