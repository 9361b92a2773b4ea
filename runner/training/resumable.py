"""The callback that makes a fit exactly resumable: it seeds, saves, restores and stops."""

import logging
import math
import time
from pathlib import Path
from signal import SIGINT
from typing import Any

import attrs
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from runner.config.settings import CheckpointSettings
from runner.data.batches import Batches, IndexedBatches, seed_everything, seed_from
from runner.runs.checkpoints import files
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.runs.checkpoints.retention import expendable
from runner.system import signals
from runner.training import epoch_metrics, training_state
from runner.training.metrics_file import CsvLogger
from runner.training.scoring import Score
from runner.training.step_plan import ScheduleProgress

log = logging.getLogger(__name__)
_LOSSES_PER_CHECK = 50
# Timed saves take at most this share of the time, however large the model.
_SAVING_SHARE = 0.02


class NotFinite(ArithmeticError):
    """The loss is NaN or infinite."""


@attrs.define(kw_only=True, slots=False, eq=False)
class Resumable(Callback):
    """It must be the first callback.

    It saves when the next batch or epoch begins. By then the step before is over in every
    respect: its schedulers have stepped, and its validation and logging are done.

    Attributes:
        current: where the fit stands, as the header of a checkpoint.
        saved_state: the checkpoint to go on from, if optimizer and callback state carry over.
        schedule_changed: the schedule differs from the saved one, and is stepped to its place.
        stop_signal: the number of the signal that asked the fit to stop; 0 if none has.
    """

    network: nn.Module
    batches: Batches
    stage: str
    folder: Path
    rules: CheckpointSettings
    score: Score
    current: CheckpointInfo
    schedule: ScheduleProgress
    saved_state: dict[str, Any] | None
    schedule_changed: bool
    stop_signal: int = attrs.field(init=False, default=0)
    _on_disk: list[CheckpointInfo] = attrs.field(init=False, factory=list)
    _csv: CsvLogger | None = attrs.field(init=False, default=None)
    _unchecked_losses: list[tuple[int, Tensor]] = attrs.field(init=False, factory=list)
    _saved_epoch_metrics: dict[str, Any] | None = attrs.field(init=False, default=None)
    _epoch_is_unsaved: bool = attrs.field(init=False, default=False)
    _next_save_time: float = attrs.field(init=False, default=0.0)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signals.listen(self._on_signal)
        self._next_save_time = time.monotonic() + self.rules.every_seconds
        if trainer.is_global_zero:
            self._on_disk = files.scan(self.folder)
            self._csv = _csv_logger(trainer)
        if self._csv is not None:
            self._csv.drop_rows_after(self.current.step)

        self._restore(trainer)
        # A start inside an epoch restores once more, at its first batch.
        if not self.current.batch:
            self.saved_state = None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._epoch_is_unsaved:
            self._save(trainer, batch=None)
            self.current = attrs.evolve(self.current, epoch=trainer.current_epoch + 1, batch=0)
        _, stop_signal = self._agree_across_ranks(trainer, save_is_due=False)
        if stop_signal:
            raise signals.Stopped(stop_signal)

        self.batches.epoch = self.current.epoch
        self.batches.first_batch = self.current.batch or 0
        if self.stage == "pretrain":
            log.info("pretrain epoch %d", self.current.epoch)
        self._begin_step(trainer, "epoch")

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self.saved_state is not None:
            self._restore_inside_epoch(trainer, self.saved_state)
        else:
            self._add_saved_sums(trainer)

        between_steps = batch_idx % trainer.accumulate_grad_batches == 0
        if self._epoch_is_unsaved and between_steps:
            self._save_or_stop_if_due(trainer, batch_idx)
        self._begin_step(trainer, batch_idx)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._epoch_is_unsaved = True
        step = trainer.global_step
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch:
            self.schedule.done += 1
        else:
            step += 1  # The batch belongs to a step that is still accumulating.

        loss = outputs
        if isinstance(outputs, dict):
            loss = outputs.get("loss")
        if isinstance(loss, Tensor):
            self._unchecked_losses.append((step, loss.detach().sum()))
        if len(self._unchecked_losses) >= _LOSSES_PER_CHECK:
            self._check_losses()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._add_saved_sums(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save the last epoch. In `on_train_end`, others may still change the weights."""
        if not self._epoch_is_unsaved:
            return
        cut_short = self.current.epoch < self.schedule.last_epoch or not trainer.is_last_batch
        self.current = attrs.evolve(self.current, stopped=cut_short)
        self._save(trainer, batch=None)

    def _begin_step(self, trainer: Trainer, batch: int | str) -> None:
        """Open the step's row in metrics.csv, and seed all generators from the position."""
        epoch = self.current.epoch
        if self._csv is not None:
            self._csv.begin_row(trainer.global_step + 1, self.stage, epoch)
        seed_everything(seed_from(self.batches.seed, self.stage, epoch, batch, trainer.global_rank))

    def _restore(self, trainer: Trainer) -> None:
        if self.saved_state is not None:
            training_state.restore(
                trainer, self.network, self.saved_state, schedule_changed=self.schedule_changed
            )

    def _restore_inside_epoch(self, trainer: Trainer, saved_state: dict[str, Any]) -> None:
        """Undo the hooks of the epoch's start, which ran before the checkpoint too."""
        self._restore(trainer)
        self.saved_state = None
        self._saved_epoch_metrics = saved_state.get("epoch_metrics")
        if self._saved_epoch_metrics:
            epoch_metrics.restore_torchmetrics(trainer.lightning_module, self._saved_epoch_metrics)

    def _add_saved_sums(self, trainer: Trainer) -> None:
        if self._saved_epoch_metrics:
            epoch_metrics.add_logged_sums(trainer, self._saved_epoch_metrics)
            self._saved_epoch_metrics = None

    def _on_signal(self, number: int) -> None:
        """Note the signal for the next optimizer step. A second Ctrl-C stops at once."""
        if number == SIGINT and self.stop_signal == SIGINT:
            raise signals.Stopped(number)
        self.stop_signal = number

    def _save_or_stop_if_due(self, trainer: Trainer, batch: int) -> None:
        if self.rules.every_n_steps:
            save_is_due = self.schedule.done % self.rules.every_n_steps == 0
        else:
            save_is_due = time.monotonic() >= self._next_save_time
        save_is_due, stop_signal = self._agree_across_ranks(trainer, save_is_due)

        can_resume_here = isinstance(self.batches, IndexedBatches)
        if can_resume_here and (save_is_due or stop_signal):
            self._save(trainer, batch)
        if stop_signal:
            raise signals.Stopped(stop_signal)

    def _agree_across_ranks(self, trainer: Trainer, save_is_due: bool) -> tuple[bool, int]:
        """Return whether to save, and which signal to stop for, the same in all processes."""
        if trainer.world_size == 1:
            return save_is_due, self.stop_signal
        votes = torch.tensor([save_is_due, self.stop_signal], device=trainer.strategy.root_device)
        torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MAX)
        return bool(votes[0]), int(votes[1])

    def _check_losses(self) -> None:
        """Raise `NotFinite`. It checks many at once, so the device is not awaited on every step."""
        if not self._unchecked_losses:
            return
        steps = [step for step, _ in self._unchecked_losses]
        values = torch.stack([loss for _, loss in self._unchecked_losses]).tolist()
        self._unchecked_losses = []

        for step, value in zip(steps, values, strict=True):
            if math.isfinite(value):
                continue
            kind = "NaN" if math.isnan(value) else "infinite"
            raise NotFinite(
                f"The loss is {kind} at step {step} ({self.stage}, epoch {self.current.epoch}). "
                "Lower optimizer.lr, set trainer.gradient_clip_val, or check the data."
            )

    def _save(self, trainer: Trainer, batch: int | None) -> None:
        """Write a checkpoint before `batch`, or with None after the epoch, and delete old ones."""
        self._check_losses()
        inside_epoch = batch is not None
        self._epoch_is_unsaved = inside_epoch
        if not trainer.is_global_zero:
            return

        started = time.monotonic()
        if self._csv is not None:
            self._csv.end_row(durably=True)
        header = self._header(trainer, batch)
        files.write(header, training_state.dump(trainer, self.network, header, self.schedule))
        self._delete_expendable(header)

        now = time.monotonic()
        shortest_pause = (now - started) / _SAVING_SHARE
        self._next_save_time = now + max(self.rules.every_seconds, shortest_pause)

    def _header(self, trainer: Trainer, batch: int | None) -> CheckpointInfo:
        signed_score = None
        if batch is None:
            score = self.score.pick(trainer.callback_metrics)
            if score is not None and not math.isnan(score):
                signed_score = self.score.signed(score)

        name = files.file_name(self.current.epoch, batch, self.stage == "pretrain")
        return attrs.evolve(
            self.current,
            path=self.folder / name,
            batch=batch,
            step=trainer.global_step,
            signed_score=signed_score,
        )

    def _delete_expendable(self, newest: CheckpointInfo) -> None:
        self._on_disk = [other for other in self._on_disk if other.path != newest.path]
        self._on_disk.append(newest)
        for old in expendable(self._on_disk, self.rules):
            old.path.unlink(missing_ok=True)
            self._on_disk.remove(old)


def _csv_logger(trainer: Trainer) -> CsvLogger | None:
    for logger in trainer.loggers:
        if isinstance(logger, CsvLogger):
            return logger
    return None
