"""The callback that makes a fit exactly resumable: it seeds, saves, restores and stops."""

import logging
import math
import time
from pathlib import Path
from typing import Any

import attrs
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from runner.config.settings import CheckpointSettings
from runner.data.batches import Batches, IndexedBatches, seed_everything, seed_from
from runner.errors import UserError
from runner.runs.checkpoints import files
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.runs.checkpoints.retention import expendable
from runner.system import signals
from runner.training import epoch_metrics, optimizers, position
from runner.training.metrics_file import CsvLogger
from runner.training.scoring import Score

log = logging.getLogger(__name__)
_OURS = "network."
_LOSSES_PER_CHECK = 50
# Timed saves take at most this share of the time, however large the model.
_SAVING_SHARE = 0.02


class NotFinite(ArithmeticError):
    """The loss is NaN or infinite."""


@attrs.define(kw_only=True)
class ScheduleProgress:
    """How far an optimizer is on its schedule, in steps, and the last epoch that this assumes."""

    done: int
    total: int
    last_epoch: int


@attrs.define(kw_only=True, slots=False, eq=False)
class Resumable(Callback):
    """It must be the first callback.

    It saves when the next batch or epoch begins. By then the step before is over in every
    respect: its schedulers have stepped, and its validation and logging are done.

    Attributes:
        here: where the fit stands, as the header of a checkpoint.
        content: the checkpoint to go on from, if optimizer and callback state carry over.
        replay: the schedule differs from the saved one, and is stepped forward to its place.
    """

    network: nn.Module
    batches: Batches
    stage: str
    folder: Path
    rules: CheckpointSettings
    score: Score
    here: CheckpointInfo
    course: ScheduleProgress
    content: dict[str, Any] | None
    replay: bool
    signal: int = attrs.field(init=False, default=0)
    _on_disk: list[CheckpointInfo] = attrs.field(init=False, factory=list)
    _csv: CsvLogger | None = attrs.field(init=False, default=None)
    _losses: list[tuple[int, Tensor]] = attrs.field(init=False, factory=list)
    _earlier: dict[str, Any] | None = attrs.field(init=False, default=None)
    _unsaved: bool = attrs.field(init=False, default=False)
    _due_at: float = attrs.field(init=False, default=0.0)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signals.listen(self._on_signal)
        self._due_at = time.monotonic() + self.rules.every_seconds
        if trainer.is_global_zero:
            self._on_disk = files.scan(self.folder)
            self._csv = next((x for x in trainer.loggers if isinstance(x, CsvLogger)), None)
            if self._csv:
                self._csv.cut(self.here.step)
        self._restore(trainer, pl_module)
        if not self.here.batch:
            self.content = None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._unsaved:
            self._save(trainer, None)
            self.here = attrs.evolve(self.here, epoch=trainer.current_epoch + 1, batch=0)
        if stop := self._agree(trainer, False)[1]:
            raise signals.Stopped(stop)
        self.batches.epoch, self.batches.first = self.here.epoch, self.here.batch or 0
        if self.stage == "pretrain":
            log.info("pretrain epoch %d", self.here.epoch)
        self._begin(trainer, "epoch")

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self.content is not None:
            # The hooks of the epoch's start ran before the checkpoint too; undo their second run.
            self._restore(trainer, pl_module)
            if earlier := self.content.get("epoch_metrics"):
                epoch_metrics.restore_metrics(pl_module, earlier)
            self.content, self._earlier = None, earlier
        else:
            self._add_earlier(trainer)
        if self._unsaved and batch_idx % trainer.accumulate_grad_batches == 0:
            steps = self.rules.every_n_steps
            due = self.course.done % steps == 0 if steps else time.monotonic() >= self._due_at
            due, stop = self._agree(trainer, due)
            if (due or stop) and isinstance(self.batches, IndexedBatches):
                self._save(trainer, batch_idx)
            if stop:
                raise signals.Stopped(stop)
        self._begin(trainer, batch_idx)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._unsaved = True
        stepped = (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
        self.course.done += stepped
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
        if isinstance(loss, Tensor):
            self._losses.append((trainer.global_step + (not stepped), loss.detach().sum()))
        if len(self._losses) >= _LOSSES_PER_CHECK:
            self._check_losses()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._add_earlier(trainer)

    def _add_earlier(self, trainer: Trainer) -> None:
        if self._earlier:
            epoch_metrics.add_logged(trainer, self._earlier)
            self._earlier = None

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Later than `on_train_end`, in which others may still change the weights."""
        if not self._unsaved:
            return
        cut_short = self.here.epoch < self.course.last_epoch or not trainer.is_last_batch
        self.here = attrs.evolve(self.here, stopped=cut_short)
        self._save(trainer, None)

    def _begin(self, trainer: Trainer, moment: object) -> None:
        if self._csv:
            self._csv.begin(trainer.global_step + 1, self.stage, self.here.epoch)
        place = (self.stage, self.here.epoch, moment, trainer.global_rank)
        seed_everything(seed_from(self.batches.seed, *place))

    def _on_signal(self, number: int) -> None:
        if self.signal == number == signals.SIGNALS[0]:
            raise signals.Stopped(number)
        self.signal = number

    def _agree(self, trainer: Trainer, due: bool) -> tuple[bool, int]:
        """Whether to save, and which signal to stop for, the same in all processes."""
        if trainer.world_size == 1:
            return due, self.signal
        votes = torch.tensor([due, self.signal], device=trainer.strategy.root_device)
        torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MAX)
        return bool(votes[0]), int(votes[1])

    def _check_losses(self) -> None:
        """Looks at many at once, so that the device is not awaited on every step."""
        losses, self._losses = self._losses, []
        values = torch.stack([loss for _, loss in losses]).tolist() if losses else []
        for (step, _), value in zip(losses, values, strict=True):
            if not math.isfinite(value):
                raise NotFinite(
                    f"The loss is {'NaN' if math.isnan(value) else 'infinite'} at step {step} "
                    f"({self.stage}, epoch {self.here.epoch}). Lower optimizer.lr, set "
                    "trainer.gradient_clip_val, or check the data."
                )

    def _save(self, trainer: Trainer, batch: int | None) -> None:
        self._check_losses()
        self._unsaved = batch is not None
        if not trainer.is_global_zero:
            return
        started = time.monotonic()
        if self._csv:
            self._csv.end(durably=True)
        score = self.score.pick(trainer.callback_metrics) if batch is None else None
        saved = attrs.evolve(
            self.here,
            path=self.folder / files.file_name(self.here.epoch, batch, self.stage == "pretrain"),
            batch=batch,
            step=trainer.global_step,
            merit=None if score is None or math.isnan(score) else self.score.signed(score),
        )
        module, content = trainer.lightning_module, position.dump(trainer)
        if module is not self.network:
            # The user's own keys, so that the checkpoint loads into their model as it is.
            state = content["state_dict"]
            content["objective"] = {k: state.pop(k) for k in list(state) if not k.startswith(_OURS)}
            consume_prefix_in_state_dict_if_present(state, _OURS)
        content |= {
            "epoch": saved.epoch - 1,
            "course": attrs.asdict(self.course),
            "metrics": dict(trainer.callback_metrics),
            "should_stop": trainer.should_stop,
        }
        if batch is not None:
            content["epoch_metrics"] = epoch_metrics.dump(trainer)
        if not module.automatic_optimization:
            # Such a module may be in the middle of accumulating.
            content["gradients"] = [parameter.grad for parameter in module.parameters()]
        files.write(saved, content)
        self._on_disk = [other for other in self._on_disk if other.path != saved.path] + [saved]
        for old in expendable(self._on_disk, self.rules):
            old.path.unlink(missing_ok=True)
            self._on_disk.remove(old)
        now = time.monotonic()
        self._due_at = now + max(self.rules.every_seconds, (now - started) / _SAVING_SHARE)

    def _restore(self, trainer: Trainer, module: LightningModule) -> None:
        if (content := self.content) is None:
            return
        module.on_load_checkpoint(content)
        if files.KEY in content:
            self.network.load_state_dict(content["state_dict"])
        if "objective" in content:
            module.load_state_dict(content["objective"], strict=False)
            whole = {_OURS + key: value for key, value in content["state_dict"].items()}
            content = {**content, "state_dict": whole | content["objective"]}
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        try:
            optimizers.restore(trainer.optimizers, schedulers, content, replay=self.replay)
        except (KeyError, ValueError) as error:
            raise UserError(
                f"resume.load: the checkpoint's optimizer does not fit this run's: {error}. "
                "To take only its weights, add resume.start_epoch=1."
            ) from error
        for owner in (trainer.precision_plugin, trainer.datamodule):  # type: ignore[attr-defined]
            if owner is not None and (state := content.get(type(owner).__qualname__)):
                owner.load_state_dict(state)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            callback.on_load_checkpoint(trainer, module, content)
            if state := content.get("callbacks", {}).get(callback.state_key):
                callback.load_state_dict(state)
        for parameter, gradient in zip(
            module.parameters(), content.get("gradients", ()), strict=False
        ):
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
        trainer.callback_metrics.update(content.get("metrics", {}))
        trainer.should_stop = content.get("should_stop", False) and not self.replay
