"""Train the float model: the pretraining stages, then the whole network."""

import logging
from pathlib import Path

import attrs

from runner.runs.baselines import shared_training
from runner.runs.checkpoints import start
from runner.runs.checkpoints.decision import CheckpointInfo, StartPoint, final_epoch
from runner.runs.directory import RunDirectory
from runner.runs.result import Outcome
from runner.training.fit import Fit, batches_per_epoch
from runner.training.fitter import Fitter

log = logging.getLogger(__name__)


def train(run: RunDirectory, fitter: Fitter) -> tuple[CheckpointInfo | None, Outcome]:
    """Return the float model's last checkpoint, or None if there was nothing to train."""
    settings = fitter.settings
    last_epoch = final_epoch(settings.resume, settings.max_epochs)
    batches = fitter.workload.data.loaders.train
    epoch_length = 0
    if settings.resume.start_batch is not None and batches is not None:
        epoch_length = batches_per_epoch(batches, settings.trainer)

    with shared_training(run, Path(settings.output_root)):
        position = start.for_training(run, settings, epoch_length)
        continues = position.source == "own"
        if _is_over(position, last_epoch, pretrain=0):
            log.info("Nothing to train%s%s", _weights_from(position), start.ignoring(position))
            return position.checkpoint, "reused" if continues else "ran"

        log.info(
            "Training from %s at epoch %d, batch %d%s",
            "the model's initial weights" if position.source == "scratch" else position,
            position.epoch,
            position.batch,
            start.ignoring(position),
        )
        # If its checkpoints were lost, what was made from the earlier float model no longer fits.
        run.archive(run.products(), run.next_archive())
        run.update(packed=None)
        for fit in _fits(run, fitter, position, last_epoch):
            if _is_over(position, fit.last_epoch, fit.pretrain):
                position = attrs.evolve(position, epoch=max(position.epoch, fit.last_epoch + 1))
            else:
                checkpoint = fitter.run_fit(attrs.evolve(fit, start=position))
                position = StartPoint("own", checkpoint, fit.last_epoch + 1)
    return position.checkpoint, "resumed" if continues else "ran"


def _weights_from(position: StartPoint) -> str:
    """A model's class may load pretrained weights, so none are said to be from scratch."""
    if position.source == "scratch":
        return ""
    return f": the weights are from {position}"


def _is_over(position: StartPoint, last_epoch: int, pretrain: int) -> bool:
    """Whether the stage that ends with `last_epoch` is complete, or was stopped early."""
    if position.epoch > last_epoch:
        return True
    checkpoint = position.checkpoint
    if position.source != "own" or checkpoint is None or not checkpoint.stopped:
        return False
    return checkpoint.pretrain == pretrain and position.epoch == checkpoint.epoch + 1


def _fits(run: RunDirectory, fitter: Fitter, position: StartPoint, last_epoch: int) -> list[Fit]:
    """List a fit for each pretraining stage, and the main one."""
    main = Fit(
        stage="train",
        start=position,
        last_epoch=last_epoch,
        folder=run.checkpoints,
        score=fitter.score,
        rewinds=run.rewinds(),
    )
    fits = []
    epochs = 0
    for number, stage in enumerate(fitter.settings.pretrain, start=1):
        epochs += stage.epochs
        fits.append(
            attrs.evolve(
                main, stage="pretrain", last_epoch=epochs, pretrain=number, model=stage.model
            )
        )
    return [*fits, main]
