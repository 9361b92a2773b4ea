"""Decide where a run starts, as a pure function of the options and the valid checkpoints."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from attrs import field, frozen

from runner.config.settings import ResumeSettings
from runner.errors import UserError

Source = Literal["scratch", "weights", "load", "own"]


@frozen(kw_only=True)
class CheckpointInfo:
    """What a checkpoint says about itself.

    Attributes:
        epoch: the epoch in or after which it was saved, from 1.
        batch: the batches of that epoch that are done; None when all are.
        step: the optimizer steps so far.
        pretrain: its pretraining stage, from 1; 0 for the whole network.
        model: that stage's overrides of the model's arguments.
        stopped: training ended here before its last epoch, by early stopping or a limit.
        signed_score: the validation score, negated if lower is better.
        rewinds: how often its run had been sent back to an earlier position.
    """

    path: Path
    epoch: int
    batch: int | None = None
    step: int = 0
    pretrain: int = 0
    model: dict[str, Any] = field(factory=dict)
    stopped: bool = False
    signed_score: float | None = None
    rewinds: int = 0

    @property
    def next(self) -> tuple[int, int]:
        """The epoch and batch that follow it."""
        if self.batch is None:
            return self.epoch + 1, 0
        return self.epoch, self.batch


@frozen
class StartPoint:
    """The weights to begin with, and the first epoch (from 1) and batch (from 0) to train.

    Attributes:
        ignored: the config keys that were set, but played no part in the choice.
    """

    source: Source
    checkpoint: CheckpointInfo | None = None
    epoch: int = 1
    batch: int = 0
    ignored: tuple[str, ...] = ()

    @property
    def keeps_state(self) -> bool:
        """Whether the optimizer and schedule go on: in or right after the source's own epoch."""
        return self.checkpoint is not None and self.epoch - self.checkpoint.epoch in (0, 1)

    def __str__(self) -> str:
        if self.checkpoint is None:
            return self.source
        return f"{self.checkpoint.path} (epoch {self.checkpoint.epoch})"


def newest(checkpoints: Iterable[CheckpointInfo]) -> CheckpointInfo | None:
    return max(checkpoints, key=lambda saved: saved.next, default=None)


def final_epoch(resume: ResumeSettings, max_epochs: int) -> int:
    return max(max_epochs, resume.load_epoch or 0)


def decide(
    *,
    training: bool,
    resume: ResumeSettings,
    max_epochs: int,
    on_disk: Sequence[CheckpointInfo],
    load: CheckpointInfo | None,
    has_weights: bool,
) -> StartPoint:
    """Apply the table in docs/resuming.md. `load` is the checkpoint that `resume.load` names."""
    last_epoch = final_epoch(resume, max_epochs)
    own = [saved for saved in on_disk if saved.epoch <= last_epoch]

    # 1. Find the checkpoint that the options ask for by name.
    requested = load
    if load is None and resume.load_epoch:
        requested = _own_epoch(own, resume.load_epoch, f"resume.load_epoch={resume.load_epoch}")

    # 2. Choose the checkpoint to start from, if any.
    if training:
        chosen = _choose_for_training(resume, own, requested, load, has_weights)
    else:
        chosen = _choose_for_evaluation(own, requested, has_weights)

    # 3. Say where it comes from, where training begins, and which options played no part.
    epoch, batch = _first_position(resume, chosen)
    was_ignored = {
        "weights": has_weights and chosen is not None,
        "resume.load": load is not None and chosen is not load,
        "resume.load_epoch": resume.load_epoch and (load is not None or chosen is not requested),
        "resume.start_epoch": not training and resume.start_epoch != "auto",
        "resume.start_batch": not training and resume.start_batch is not None,
    }
    ignored = tuple(key for key in was_ignored if was_ignored[key])
    return StartPoint(_source(chosen, load, has_weights), chosen, epoch, batch, ignored)


def _choose_for_training(
    resume: ResumeSettings,
    own: list[CheckpointInfo],
    requested: CheckpointInfo | None,
    load: CheckpointInfo | None,
    has_weights: bool,
) -> CheckpointInfo | None:
    if resume.start_epoch == "auto":
        if own:
            return newest(own)
        if has_weights:
            return None
        return load
    if requested is not None or resume.start_epoch == 1:
        return requested
    return _own_epoch(own, resume.start_epoch - 1, f"resume.start_epoch={resume.start_epoch}")


def _choose_for_evaluation(
    own: list[CheckpointInfo], requested: CheckpointInfo | None, has_weights: bool
) -> CheckpointInfo | None:
    if requested is not None:
        return requested
    if own:
        return newest(own)
    if has_weights:
        return None
    raise UserError(
        "There is no model to use: this run has no checkpoint. Train it first with the "
        "same overrides, or give run=DIRECTORY, resume.load=FILE or weights=FILE."
    )


def _own_epoch(own: list[CheckpointInfo], epoch: int, option: str) -> CheckpointInfo:
    """Return the checkpoint after `epoch`, or blame `option` for needing it."""
    by_epoch = {saved.epoch: saved for saved in own if saved.batch is None}
    if epoch in by_epoch:
        return by_epoch[epoch]
    epochs_on_disk = ", ".join(map(str, sorted(by_epoch))) or "none"
    raise UserError(
        f"{option}: needs the checkpoint of epoch {epoch}. Epochs on disk: {epochs_on_disk}. "
        "checkpoint.keep_epochs keeps chosen ones."
    )


def _first_position(resume: ResumeSettings, chosen: CheckpointInfo | None) -> tuple[int, int]:
    """Return the first epoch and batch to train."""
    start_batch = resume.start_batch or 0
    if resume.start_epoch != "auto":
        return resume.start_epoch, start_batch
    if chosen is None:
        return 1, start_batch
    if resume.start_batch is not None:
        return chosen.epoch, start_batch
    return chosen.next


def _source(
    chosen: CheckpointInfo | None, load: CheckpointInfo | None, has_weights: bool
) -> Source:
    if chosen is None:
        return "weights" if has_weights else "scratch"
    if chosen is load:
        return "load"
    return "own"
