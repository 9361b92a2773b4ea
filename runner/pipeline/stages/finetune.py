"""Train a model with its recipe in place, going on from the checkpoints in a folder."""

import logging
from pathlib import Path

from torch import nn

from runner.compression.lifecycle import finalize
from runner.compression.recipe.config import OptimizationConfig
from runner.runs.checkpoints import files
from runner.runs.checkpoints.decision import CheckpointInfo, StartPoint, newest
from runner.runs.result import Outcome
from runner.training.fit import Fit, recipe_model
from runner.training.fitter import Fitter

log = logging.getLogger(__name__)


def is_finetuned(recipe: OptimizationConfig) -> bool:
    return recipe.finetune.trains


def finetune(
    folder: Path, baseline: CheckpointInfo | None, recipe: OptimizationConfig, fitter: Fitter
) -> tuple[nn.Module, Outcome]:
    """The model is read back from the last checkpoint, so a restart can't change it."""
    last = newest(files.scan(folder))
    outcome: Outcome = "ran"
    position = StartPoint("scratch")
    if last is not None:
        outcome = "resumed"
        position = StartPoint("own", last, *last.next)
    fit = Fit(
        stage="finetune",
        start=position,
        last_epoch=recipe.finetune.epochs or fitter.settings.max_epochs,
        folder=folder,
        score=fitter.score,
        recipe=recipe.as_dict(),
        baseline=baseline,
    )

    if last is None or not (last.stopped or position.epoch > fit.last_epoch):
        log.info("Fine-tuning at epoch %d, batch %d", position.epoch, position.batch)
        last = fitter.run_fit(fit)
    model = recipe_model(fitter.workload, fit, last, fitter.trainers.device())
    finalize(model.eval())
    return model, outcome
