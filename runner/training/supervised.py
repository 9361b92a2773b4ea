"""The steps that a plain `nn.Module` is trained and evaluated with."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from runner.compression.tensor.calls import Inputs, call, main_output, tensors
from runner.config.targets import instantiate
from runner.workload.logits import warn_of_probabilities
from runner.workload.objective import has_target
from runner.workload.workload import Workload


class NetworkSteps(LightningModule):
    """A training step with no loss of its own, to which distillation adds one."""

    def __init__(self, network: nn.Module, workload: Workload) -> None:
        super().__init__()
        self.network = network

        # A closure, so that a callback's deep copy of this module does not copy the data.
        def split_batch(batch: Any) -> tuple[Inputs, Any]:
            return workload.layout.split(batch)

        self._split_batch = split_batch

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        self._outputs_and_targets(batch)
        return {"loss": torch.zeros((), device=self.device)}

    def _outputs_and_targets(self, batch: Any) -> tuple[Any, Any]:
        inputs, targets = self._split_batch(batch)
        return call(self.network, inputs), targets


class Supervised(NetworkSteps):
    """Logs `val_loss` and `val_<name>` for the objective's score and each of `objective.metrics`.

    Attributes:
        observer: is shown each evaluated batch's outputs, targets and terms of the score.
    """

    def __init__(self, network: nn.Module, workload: Workload) -> None:
        super().__init__(network, workload)
        settings = workload.objective
        self._objective = workload.task.objective

        self.loss: Any = None
        if settings.loss:
            self.loss = instantiate(settings.loss, "objective.loss")
        self.metrics: Any = nn.ModuleDict()
        for name, node in settings.metrics.items():
            self.metrics[name] = instantiate(node, f"objective.metrics.{name}")

        # With a loss of the user's own, the outputs need not be class logits or target values.
        metric = self._objective.metric
        self._uses_objective = metric is not None and (
            self.loss is None or settings.score == metric
        )
        self._sums: dict[str, float] = {}
        self._target_count = 0
        self._summed_terms: Tensor | None = None
        self.observer: Callable[[Any, Any, Tensor | None], None] | None = None

    def computes(self, score: str) -> bool:
        """Tell whether `score` is the objective's own, which comes in terms for each sample."""
        return (
            self._uses_objective and score == self._objective.metric and score not in self.metrics
        )

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        outputs, targets = self._outputs_and_targets(batch)
        return _for_progress(self._batch_means(main_output(outputs), targets))

    def validation_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        all_outputs, targets = self._outputs_and_targets(batch)
        outputs = main_output(all_outputs)
        means = self._batch_means(outputs, targets)
        terms = None
        if self._uses_objective:
            terms = self._objective.score_terms(outputs, targets).cpu()
        self._add_up(means, terms, targets)
        if self.observer is not None:
            self.observer(all_outputs, targets, terms)
        if batch_idx == 0 and "accuracy" in means and self._objective.form.kind == "logits":
            warn_of_probabilities(outputs)

        if isinstance(targets, Tensor) and outputs.numel() == targets.numel():
            outputs = outputs.reshape(targets.shape)
        for metric in self.metrics.values():
            metric.update(outputs, targets)
        return _for_progress(means)

    def on_validation_epoch_start(self) -> None:
        self._sums = {}
        self._target_count = 0
        self._summed_terms = None
        for metric in self.metrics.values():
            metric.reset()

    def on_validation_epoch_end(self) -> None:
        self._log_means("val")

    test_step = validation_step
    on_test_epoch_start = on_validation_epoch_start

    def on_test_epoch_end(self) -> None:
        self._log_means("test")

    def _batch_means(self, outputs: Tensor, targets: Any) -> dict[str, Tensor]:
        """Compute the loss and, for a classifier, the accuracy."""
        means = {}
        if self._uses_objective:
            means = self._objective.batch_means(outputs, targets)
        if self.loss is not None:
            # [batch] against [batch, 1] would broadcast to a square.
            if isinstance(targets, Tensor) and targets.numel() == outputs.numel():
                targets = targets.reshape(outputs.shape).to(outputs.dtype)
            means["loss"] = self.loss(outputs, targets)
        return means

    def _add_up(self, means: dict[str, Tensor], terms: Tensor | None, targets: Any) -> None:
        target_count = int(has_target(tensors(targets)[0]).sum())
        if target_count == 0:
            return
        self._target_count += target_count
        for name, mean in means.items():
            self._sums[name] = self._sums.get(name, 0.0) + float(mean) * target_count
        if terms is not None:
            earlier = 0 if self._summed_terms is None else self._summed_terms
            self._summed_terms = terms.double().sum(dim=0) + earlier

    def _log_means(self, split: str) -> None:
        # Under DDP every process evaluates the whole split, so there is nothing to reduce.
        means = {name: total / self._target_count for name, total in self._sums.items()}
        if self._summed_terms is not None:
            means[str(self._objective.metric)] = float(self._objective.score(self._summed_terms))
        for name, metric in self.metrics.items():
            means[name] = float(metric.compute().float().mean())
        self.log_dict({f"{split}_{name}": value for name, value in means.items()}, batch_size=1)


class Predictor(LightningModule):
    """Hands each batch's inputs to `answer`, on the device that the Trainer puts `network` on."""

    def __init__(
        self, network: nn.Module, workload: Workload, answer: Callable[[Inputs], Any]
    ) -> None:
        super().__init__()
        self.network = network
        self._inputs = workload.layout.inputs
        self._answer = answer

    def predict_step(self, batch: Any, batch_idx: int) -> Any:
        return self._answer(self._inputs(batch, self.device))


def _for_progress(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """Choose what a step returns. The progress lines show it."""
    shown = {"loss": values["loss"]}
    if "accuracy" in values:
        shown["acc"] = values["accuracy"]
    return shown
