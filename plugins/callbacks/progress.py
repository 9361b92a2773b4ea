"""A progress bar that costs a training step next to nothing."""

import math
import sys
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich.progress import MofNCompleteColumn, Progress


class TerminalBar(ProgressBar):
    """Shows only on a terminal. It redraws four times a second, and prints one line an epoch."""

    def __init__(self) -> None:
        super().__init__()
        self.is_enabled = sys.stdout.isatty()
        self._bar: Progress | None = None

    def disable(self) -> None:
        self.is_enabled = False

    def enable(self) -> None:
        self.is_enabled = sys.stdout.isatty()

    def print(self, *args: Any, **kwargs: Any) -> None:
        print(*args, **kwargs)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        label = f"Epoch {trainer.current_epoch + 1}"
        self._show(label, batch_idx + 1, trainer.num_training_batches)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()
        if self.is_enabled:
            metrics = [f"{name}: {float(x):.4f}" for name, x in trainer.callback_metrics.items()]
            print(", ".join([f"Epoch {trainer.current_epoch + 1}", *metrics]))

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if trainer.testing:
            self._show("Testing", batch_idx + 1, trainer.num_test_batches[dataloader_idx])
        elif not trainer.sanity_checking:
            self._show("Validating", batch_idx + 1, trainer.num_val_batches[dataloader_idx])

    on_test_batch_end = on_validation_batch_end

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, error: Any) -> None:
        self._close()

    def _show(self, label: str, done: int, total: float) -> None:
        """Move the bar to `done`. Start it first if needed, and reset it if the label is new."""
        if not self.is_enabled:
            return
        if self._bar is None:
            columns = (*Progress.get_default_columns(), MofNCompleteColumn())
            self._bar = Progress(*columns, transient=True, refresh_per_second=4)
            self._bar.add_task(label)
            self._bar.start()
        task = self._bar.tasks[0]
        if task.description != label or not task.completed:
            self._bar.reset(task.id, completed=done, description=label)
            task.total = None if total == math.inf else total
        self._bar.update(task.id, completed=done)

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
