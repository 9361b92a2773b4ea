"""Where a run starts: a pure function of the options and the valid checkpoints."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from attrs import field, frozen

from runner.config.settings import ResumeSettings
from runner.errors import UserError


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
        merit: the validation score, negated if lower is better.
        rewinds: how often its run had been rewound.
    """

    path: Path
    epoch: int
    batch: int | None = None
    step: int = 0
    pretrain: int = 0
    model: dict[str, Any] = field(factory=dict)
    stopped: bool = False
    merit: float | None = None
    rewinds: int = 0

    @property
    def next(self) -> tuple[int, int]:
        """The epoch and batch that follow it."""
        return (self.epoch + 1, 0) if self.batch is None else (self.epoch, self.batch)


@frozen
class StartPoint:
    """The weights to begin with, and the first epoch (from 1) and batch (from 0) to train."""

    source: Literal["scratch", "weights", "load", "own"]
    checkpoint: CheckpointInfo | None = None
    epoch: int = 1
    batch: int = 0
    ignored: tuple[str, ...] = ()

    @property
    def keeps_state(self) -> bool:
        """Whether the optimizer and schedule go on: in or right after the source's own epoch."""
        return self.checkpoint is not None and self.epoch - self.checkpoint.epoch in (0, 1)

    def __str__(self) -> str:
        saved = self.checkpoint
        return f"{saved.path} (epoch {saved.epoch})" if saved else self.source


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
    own = [saved for saved in on_disk if saved.epoch <= final_epoch(resume, max_epochs)]
    newest = max(own, key=lambda saved: saved.next, default=None)
    whole = {saved.epoch: saved for saved in own if saved.batch is None}

    def own_epoch(epoch: int, key: str) -> CheckpointInfo:
        if epoch not in whole:
            raise UserError(
                f"{key}: needs the checkpoint of epoch {epoch}. Epochs on disk: "
                f"{', '.join(map(str, sorted(whole))) or 'none'}. "
                "checkpoint.keep_epochs keeps chosen ones."
            )
        return whole[epoch]

    named = load
    if load is None and resume.load_epoch:
        named = own_epoch(resume.load_epoch, f"resume.load_epoch={resume.load_epoch}")

    if not training:
        chosen = named or newest
        if chosen is None and not has_weights:
            raise UserError(
                "There is no model to use: this run has no checkpoint. Train it first with the "
                "same overrides, or give run=DIRECTORY, resume.load=FILE or weights=FILE."
            )
    elif resume.start_epoch == "auto":
        chosen = newest or (None if has_weights else load)
    elif resume.start_epoch == 1:
        chosen = named
    else:
        key = f"resume.start_epoch={resume.start_epoch}"
        chosen = named or own_epoch(resume.start_epoch - 1, key)

    if resume.start_epoch != "auto":
        epoch, batch = resume.start_epoch, resume.start_batch or 0
    elif resume.start_batch is not None:
        epoch, batch = chosen.epoch if chosen else 1, resume.start_batch
    else:
        epoch, batch = chosen.next if chosen else (1, 0)

    unused = {
        "weights": has_weights and chosen is not None,
        "resume.load": load is not None and chosen is not load,
        "resume.load_epoch": bool(resume.load_epoch) and (load is not None or chosen is not named),
        "resume.start_epoch": not training and resume.start_epoch != "auto",
        "resume.start_batch": not training and resume.start_batch is not None,
    }
    ignored = tuple(key for key, is_unused in unused.items() if is_unused)
    if chosen is None:
        return StartPoint("weights" if has_weights else "scratch", None, epoch, batch, ignored)
    return StartPoint("load" if chosen is load else "own", chosen, epoch, batch, ignored)
