"""Compressing the float model, with or without fine-tuning, into the packed file."""

import logging

from torch import nn

from runner.compression.format.file import save
from runner.compression.lifecycle import compress, finalize
from runner.compression.recipe.config import OptimizationConfig
from runner.compression.runtime.modes import RuntimeMode, change_mode
from runner.pipeline.context import Context
from runner.pipeline.stages import search
from runner.pipeline.stages.train import Outcome, run_fit
from runner.runs import digests
from runner.runs.checkpoints import files
from runner.runs.checkpoints.decision import CheckpointInfo, StartPoint
from runner.training.fit import Fit, recipe_model

log = logging.getLogger(__name__)


def optimize(context: Context, baseline: CheckpointInfo | None) -> Outcome:
    run = context.run
    if run.packed_is_whole() and (not context.search or search.is_recorded(context)):
        return "reused"
    if context.search:
        outcome = _searched(context, baseline)
    else:
        outcome = _pack(context, context.recipe, baseline)
    run.update(packed=digests.of_file(run.packed))
    return outcome


def _searched(context: Context, baseline: CheckpointInfo | None) -> Outcome:
    outcome: Outcome = "resumed" if search.folder_of(context).exists() else "ran"
    finetune = context.recipe.finetune
    with search.searched(context, baseline) as found:
        if finetuned := bool(finetune.epochs or finetune.from_start):
            recipe = OptimizationConfig.from_dict(found.recipe.as_dict())
            recipe.finetune = finetune
            _pack(context, recipe, baseline)
        search.keep(context, found, finetuned=finetuned)
    return outcome


def _pack(context: Context, recipe: OptimizationConfig, baseline: CheckpointInfo | None) -> Outcome:
    outcome: Outcome = "ran"
    if recipe.finetune.epochs or recipe.finetune.from_start:
        model, outcome = _finetuned(context, recipe, baseline)
    else:
        log.info("Compressing")
        with change_mode(RuntimeMode.DEFAULT):
            model = context.workload.model(baseline, {})
            compress(model.eval(), recipe, context.workload.calibration())
    save(model, context.run.packed, metadata=context.metadata())
    return outcome


def _finetuned(
    context: Context, recipe: OptimizationConfig, baseline: CheckpointInfo | None
) -> tuple[nn.Module, Outcome]:
    """The model comes from the last checkpoint, so a restart can't change it."""
    saved = max(files.scan(context.run.finetune), key=lambda saved: saved.next, default=None)
    outcome: Outcome = "resumed" if saved else "ran"
    fit = Fit(
        stage="finetune",
        start=StartPoint("own", saved, *saved.next) if saved else StartPoint("scratch"),
        last_epoch=recipe.finetune.epochs or context.settings.max_epochs,
        folder=context.run.finetune,
        score=context.score,
        recipe=recipe.as_dict(),
        baseline=baseline,
    )
    if saved is None or not (saved.stopped or fit.start.epoch > fit.last_epoch):
        log.info("Fine-tuning at epoch %d, batch %d", fit.start.epoch, fit.start.batch)
        saved = run_fit(context, fit)
    model = recipe_model(context.workload, fit, saved)
    finalize(model.eval())
    return model, outcome
