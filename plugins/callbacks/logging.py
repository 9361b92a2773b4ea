"""Plain progress lines, for logs and for consoles that are not terminals."""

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
class _Window:
    """Sums since the last line, and a clock for the work that this process has done.

    The sums stay on their device until a line is printed.
    """

    sums: dict[str, Any] = attrs.field(factory=dict)
    counts: dict[str, int] = attrs.field(factory=dict)
    started: float = attrs.field(factory=lambda: time.perf_counter())
    ticks: int = 0
    position: int = 0
    printed: int = 0

    def add(self, metrics: Mapping[str, Any], weight: int = 1) -> None:
        for name, value in metrics.items():
            if isinstance(value, Tensor) and value.numel() == 1:
                value = value.detach().float().reshape(())
            elif not isinstance(value, int | float):
                continue
            self.sums[name] = self.sums.get(name, 0.0) + value * weight
            self.counts[name] = self.counts.get(name, 0) + weight

    def line(self, label: str, total: float) -> tuple[str, dict[str, float]]:
        means = {name: float(value) / self.counts[name] for name, value in self.sums.items()}
        self.sums, self.counts, self.printed = {}, {}, self.position
        rate = self.ticks / max(time.perf_counter() - self.started, 1e-9)
        parts = [f"{label}: {self.position}"]
        if 0 <= total < math.inf:
            left = timedelta(seconds=round(max(total - self.position, 0) / rate))
            parts = [f"{parts[0]}/{int(total)}", f"ETA: {left}"]
        parts += [f"{rate:.1f}it/s", *(f"{name}: {mean:.4f}" for name, mean in means.items())]
        return ", ".join(parts), means


class LoggingCallback(Callback):
    """Prints `Epoch 2: 50/430, ETA: 0:00:12, 31.4it/s, loss: 0.4121, acc: 0.8530` on rank zero.

    The metrics are means, since the last line, of what the steps return and log.

    Args:
        refresh_rate: batches between lines; optimizer steps if not `epoch_based`.
        epoch_based: count batches within each epoch, rather than steps across epochs.
    """

    def __init__(self, refresh_rate: int = 50, epoch_based: bool = True) -> None:
        self._every: int = structure(refresh_rate, Positive, "callbacks.logging.refresh_rate")
        self._epoch_based = structure(epoch_based, bool, "callbacks.logging.epoch_based")
        self._train, self._evaluation = _Window(), _Window()
        self._loader: int | None = None
        self._paused_at = 0.0

    def state_dict(self) -> dict[str, Any]:
        sums = {name: float(value) for name, value in self._train.sums.items()}
        return {"sums": sums, "counts": dict(self._train.counts)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._train.sums, self._train.counts = dict(state_dict["sums"]), dict(state_dict["counts"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restart(0 if self._epoch_based else trainer.global_step)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._epoch_based:
            self._restart(0)

    def _restart(self, position: int) -> None:
        old = self._train
        self._train = _Window(old.sums, old.counts, position=position, printed=position)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        metrics = _metrics(trainer, outputs)
        if pl_module.automatic_optimization and isinstance(outputs, Mapping) and "loss" in outputs:
            # Lightning hands over the loss divided for accumulation.
            metrics["loss"] = outputs["loss"] * trainer.accumulate_grad_batches
        window = self._train
        window.add(metrics)
        position = batch_idx + 1 if self._epoch_based else trainer.global_step
        if position == window.position:
            return
        window.ticks += 1 if self._epoch_based else position - window.position
        due = (
            position // self._every
            > (position - 1 if self._epoch_based else window.position) // self._every
        )
        window.position = position
        if due or trainer.is_last_batch or trainer.global_step == trainer.max_steps:
            self._print_training(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._train.position != self._train.printed:
            self._print_training(trainer)

    def _print_training(self, trainer: Trainer) -> None:
        if self._epoch_based:
            label, total = f"Epoch {trainer.current_epoch + 1}", trainer.num_training_batches
        else:
            label, total = "Iter", _last_step(trainer)
        line, means = self._train.line(label, total)
        _show(trainer, line)
        if trainer.is_global_zero:
            for logger in trainer.loggers:
                logger.log_metrics(means, step=trainer.global_step)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._loader, self._paused_at = None, time.perf_counter()

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx != self._loader:
            self._print_evaluation(trainer)
            self._loader, self._evaluation = dataloader_idx, _Window()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        window = self._evaluation
        # By samples, so that a short last batch does not pull the line away from the real score.
        samples = next((len(tensor) for tensor in tensors(batch) if tensor.ndim), 1)
        window.add(_metrics(trainer, outputs), max(samples, 1))
        window.ticks = window.position = batch_idx + 1
        if window.position % self._every == 0:
            self._print_evaluation(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._print_evaluation(trainer)
        self._loader = None
        self._train.started += time.perf_counter() - self._paused_at

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def _print_evaluation(self, trainer: Trainer) -> None:
        window = self._evaluation
        if self._loader is None or window.position == window.printed or trainer.sanity_checking:
            return
        totals = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        label = "Testing" if trainer.testing else "Validating"
        _show(trainer, window.line(label, totals[self._loader])[0])


def _metrics(trainer: Trainer, outputs: Any) -> dict[str, Any]:
    """What the step returned, and what it gave to `self.log` for this step."""
    results = trainer._results
    logged = {
        result.meta.name: result._forward_cache
        for result in (results.values() if results else ())
        if result.meta.on_step and not result.has_reset
    }
    return {**logged, **(outputs if isinstance(outputs, Mapping) else {"loss": outputs})}


def _last_step(trainer: Trainer) -> float:
    """The step at which this fit ends, also if it began at a later one than zero."""
    last: float = math.inf if trainer.max_steps == -1 else trainer.max_steps
    if trainer.max_epochs in (None, -1) or trainer.num_training_batches == math.inf:
        return last
    per_step, batches = trainer.accumulate_grad_batches, trainer.num_training_batches
    epochs_left = (trainer.max_epochs or 0) - trainer.current_epoch - 1
    left = math.ceil((batches - trainer.fit_loop.batch_idx - 1) / per_step)
    return min(last, trainer.global_step + left + epochs_left * math.ceil(batches / per_step))


def _show(trainer: Trainer, line: str) -> None:
    if not trainer.is_global_zero:
        return
    bar_shows = getattr(trainer.progress_bar_callback, "is_enabled", False)
    if log.isEnabledFor(logging.INFO) and log.hasHandlers():
        log.info(line, extra=FILE_ONLY if bar_shows else None)
    elif not bar_shows:
        print(line)
