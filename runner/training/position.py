"""Put a Trainer at a given epoch, batch and step, by setting Lightning's loop counters.

Lightning's own restart skips hooks, validation and plateau steps, depending on where the
checkpoint was taken. With the counters set by hand, its loops take their ordinary path.
"""

from typing import Any

from lightning.pytorch import Trainer


def place(trainer: Trainer, epoch: int, batch: int, step: int, batches_per_epoch: int) -> None:
    """Set the counters; call this before `fit`. Epochs count from 1 and batches from 0."""
    loop: Any = trainer.fit_loop.epoch_loop
    epochs = trainer.fit_loop.epoch_progress
    _set_counts(epochs.total, epoch - 1)
    _set_counts(epochs.current, epoch - 1)
    _set_counts(loop.batch_progress.total, (epoch - 1) * batches_per_epoch + batch)
    _set_counts(loop.automatic_optimization.optim_progress.optimizer.step.total, step)
    _set_counts(loop.manual_optimization.optim_step_progress.total, step)
    loop._batches_that_stepped = step

    # The loop zeroes its batch count when an epoch starts. Undo that for the first one.
    def reset_once() -> None:
        del loop.reset
        loop.reset()
        _set_counts(loop.batch_progress.current, batch)

    loop.reset = reset_once


def dump(trainer: Trainer) -> dict[str, Any]:
    """Return Lightning's checkpoint, without the loop state: `place` sets that."""
    content = trainer._checkpoint_connector.dump_checkpoint()
    del content["loops"]
    return content


def _set_counts(tracker: Any, count: int) -> None:
    for name in ("ready", "started", "processed", "completed"):
        if hasattr(tracker, name):
            setattr(tracker, name, count)
