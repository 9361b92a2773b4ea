"""Print plain progress lines, for logs and for consoles that are not terminals."""

import logging
import math
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import attrs
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from runner.plugin_api import FILE_ONLY, Positive, structure, tensors

log = logging.getLogger(__name__)


@attrs.define
class _Meter:
    """Sums metrics since the last line, and times the work that this process has done.

    Attributes:
        sums: they stay on their device until a line is printed.
        timed_steps: the batches or optimizer steps since `started`, which give the rate.
        position: the batch or optimizer step that was reached.
        printed_position: the position of the last line.
    """

    sums: dict[str, Any] = attrs.field(factory=dict)
    counts: dict[str, int] = attrs.field(factory=dict)
    started: float = attrs.field(factory=lambda: time.perf_counter())
    timed_steps: int = 0
    position: int = 0
    printed_position: int = 0

    @property
    def has_unprinted_steps(self) -> bool:
        return self.position != self.printed_position

    def add(self, metrics: Mapping[str, Any], weight: int = 1) -> None:
        """Add the metrics that are single numbers to the sums, and skip the others."""
        for name, value in metrics.items():
            if isinstance(value, Tensor) and value.numel() == 1:
                value = value.detach().float().reshape(())
            elif not isinstance(value, int | float):
                continue
            self.sums[name] = self.sums.get(name, 0.0) + value * weight
            self.counts[name] = self.counts.get(name, 0) + weight

    def take_means(self) -> dict[str, float]:
        """Return the means since the last line, clear the sums, and count this line as printed."""
        means = {name: float(value) / self.counts[name] for name, value in self.sums.items()}
        self.sums = {}
        self.counts = {}
        self.printed_position = self.position
        return means

    def format_line(self, label: str, total: float, means: Mapping[str, float]) -> str:
        """Write the position, the time left if `total` is known, the rate and the means."""
        elapsed = max(time.perf_counter() - self.started, 1e-9)
        rate = self.timed_steps / elapsed
        if 0 <= total < math.inf:
            steps_left = max(total - self.position, 0)
            time_left = timedelta(seconds=round(steps_left / rate))
            parts = [f"{label}: {self.position}/{int(total)}", f"ETA: {time_left}"]
        else:
            parts = [f"{label}: {self.position}"]
        parts.append(f"{rate:.1f}it/s")
        parts.extend(f"{name}: {mean:.4f}" for name, mean in means.items())
        return ", ".join(parts)


class LoggingCallback(Callback):
    """Prints `Epoch 2: 50/430, ETA: 0:00:12, 31.4it/s, loss: 0.4121, acc: 0.8530` on rank zero.

    The metrics are means, since the last line, of what the steps return and log.

    Args:
        refresh_rate: batches between lines; optimizer steps if not `epoch_based`.
        epoch_based: count batches within each epoch, rather than steps across epochs.
    """

    def __init__(self, refresh_rate: int = 50, epoch_based: bool = True) -> None:
        self._refresh_rate: int = structure(
            refresh_rate, Positive, "callbacks.logging.refresh_rate"
        )
        self._epoch_based = structure(epoch_based, bool, "callbacks.logging.epoch_based")
        self._train = _Meter()
        self._evaluation = _Meter()
        self._dataloader_idx: int | None = None
        self._paused_at = 0.0

    def state_dict(self) -> dict[str, Any]:
        sums = {name: float(value) for name, value in self._train.sums.items()}
        return {"sums": sums, "counts": dict(self._train.counts)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._train.sums = dict(state_dict["sums"])
        self._train.counts = dict(state_dict["counts"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._epoch_based:
            self._restart_clock(0)
        else:
            self._restart_clock(trainer.global_step)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._epoch_based:
            self._restart_clock(0)

    def _restart_clock(self, position: int) -> None:
        """Count and time from `position`. The sums stay, since a checkpoint may have set them."""
        old = self._train
        self._train = _Meter(old.sums, old.counts, position=position, printed_position=position)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        metrics = _step_metrics(trainer, outputs)
        if pl_module.automatic_optimization and isinstance(outputs, Mapping) and "loss" in outputs:
            # Lightning hands over the loss divided for accumulation.
            metrics["loss"] = outputs["loss"] * trainer.accumulate_grad_batches
        meter = self._train
        meter.add(metrics)

        if self._epoch_based:
            position = batch_idx + 1
            previous = batch_idx
        else:
            position = trainer.global_step
            previous = meter.position
        if position == meter.position:  # Gradients are accumulating, and no step was taken.
            return
        meter.timed_steps += position - previous
        meter.position = position

        line_is_due = position // self._refresh_rate > previous // self._refresh_rate
        if line_is_due or trainer.is_last_batch or trainer.global_step == trainer.max_steps:
            self._print_training(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._train.has_unprinted_steps:
            self._print_training(trainer)

    def _print_training(self, trainer: Trainer) -> None:
        """Print a line, and send its means to the trainer's loggers."""
        if self._epoch_based:
            label = f"Epoch {trainer.current_epoch + 1}"
            total = trainer.num_training_batches
        else:
            label = "Iter"
            total = _last_step(trainer)
        means = self._train.take_means()
        _print_line(trainer, self._train.format_line(label, total, means))
        if trainer.is_global_zero:
            for logger in trainer.loggers:
                logger.log_metrics(means, step=trainer.global_step)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._dataloader_idx = None
        self._paused_at = time.perf_counter()

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx != self._dataloader_idx:
            self._print_evaluation(trainer)
            self._dataloader_idx = dataloader_idx
            self._evaluation = _Meter()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        meter = self._evaluation
        # By samples, so that a short last batch does not pull the line away from the real score.
        meter.add(_step_metrics(trainer, outputs), weight=_batch_size(batch))
        meter.position = batch_idx + 1
        meter.timed_steps = meter.position
        if meter.position % self._refresh_rate == 0:
            self._print_evaluation(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._print_evaluation(trainer)
        self._dataloader_idx = None
        # Time spent on evaluation does not count against the training rate.
        self._train.started += time.perf_counter() - self._paused_at

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def _print_evaluation(self, trainer: Trainer) -> None:
        meter = self._evaluation
        if self._dataloader_idx is None or not meter.has_unprinted_steps or trainer.sanity_checking:
            return
        if trainer.testing:
            label = "Testing"
            total = trainer.num_test_batches[self._dataloader_idx]
        else:
            label = "Validating"
            total = trainer.num_val_batches[self._dataloader_idx]
        means = meter.take_means()
        _print_line(trainer, meter.format_line(label, total, means))


def _batch_size(batch: Any) -> int:
    """Count the rows of the first tensor that has any axis. The result is at least 1."""
    for tensor in tensors(batch):
        if tensor.ndim > 0:
            return max(len(tensor), 1)
    return 1


def _step_metrics(trainer: Trainer, outputs: Any) -> dict[str, Any]:
    """Collect what the step gave to `self.log` for this step, and what it returned."""
    metrics: dict[str, Any] = {}
    results = trainer._results
    if results:
        for result in results.values():
            if result.meta.on_step and not result.has_reset:
                metrics[result.meta.name] = result._forward_cache
    if isinstance(outputs, Mapping):
        metrics.update(outputs)
    else:
        metrics["loss"] = outputs
    return metrics


def _last_step(trainer: Trainer) -> float:
    """Compute the step at which this fit ends, also if it began at a later one than zero."""
    step_limit: float = trainer.max_steps
    if step_limit == -1:
        step_limit = math.inf
    batches = trainer.num_training_batches
    if trainer.max_epochs is None or trainer.max_epochs == -1 or batches == math.inf:
        return step_limit

    batches_per_step = trainer.accumulate_grad_batches
    batches_left_in_epoch = batches - trainer.fit_loop.batch_idx - 1
    steps_left_in_epoch = math.ceil(batches_left_in_epoch / batches_per_step)
    later_epochs = trainer.max_epochs - trainer.current_epoch - 1
    steps_per_epoch = math.ceil(batches / batches_per_step)
    steps_left = steps_left_in_epoch + later_epochs * steps_per_epoch
    return min(step_limit, trainer.global_step + steps_left)


def _print_line(trainer: Trainer, line: str) -> None:
    """Log the line on rank zero, or print it if logging is off.

    While a progress bar is on, the line goes to the log file only.
    """
    if not trainer.is_global_zero:
        return
    bar_is_on = getattr(trainer.progress_bar_callback, "is_enabled", False)
    if log.isEnabledFor(logging.INFO) and log.hasHandlers():
        log.info(line, extra=FILE_ONLY if bar_is_on else None)
    elif not bar_is_on:
        print(line)
