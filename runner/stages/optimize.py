"""Compressing the float model, with or without fine-tuning, into the packed file."""

import logging

from torch import nn

from ..checkpoints import files
from ..checkpoints.decision import Saved, Start
from ..compression.config import OptimizationConfig
from ..compression.file import save
from ..compression.lifecycle import compress, finalize
from ..compression.modes import RuntimeMode, change_mode
from ..config import digests
from ..context import Context
from ..sweeps.search import stage as search
from ..training.fit import Fit, recipe_model
from .train import Outcome, carry_out

log = logging.getLogger(__name__)


def optimize(context: Context, baseline: Saved | None) -> Outcome:
    run = context.run
    if run.packed_is_whole() and (not context.search or search.is_recorded(context)):
        return "reused"
    if context.search:
        outcome = _searched(context, baseline)
    else:
        outcome = _pack(context, context.recipe, baseline)
    run.update(packed=digests.of_file(run.packed))
    return outcome


def _searched(context: Context, baseline: Saved | None) -> Outcome:
    outcome: Outcome = "resumed" if search.folder_of(context).exists() else "ran"
    finetune = context.recipe.finetune
    with search.searched(context, baseline) as found:
        if finetuned := bool(finetune.epochs or finetune.from_start):
            recipe = OptimizationConfig.from_dict(found.recipe.as_dict())
            recipe.finetune = finetune
            _pack(context, recipe, baseline)
        search.keep(context, found, finetuned=finetuned)
    return outcome


def _pack(context: Context, recipe: OptimizationConfig, baseline: Saved | None) -> Outcome:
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
    context: Context, recipe: OptimizationConfig, baseline: Saved | None
) -> tuple[nn.Module, Outcome]:
    """The model comes from the last checkpoint, so a restart can't change it."""
    saved = max(files.scan(context.run.finetune), key=lambda saved: saved.next, default=None)
    outcome: Outcome = "resumed" if saved else "ran"
    fit = Fit(
        stage="finetune",
        start=Start("own", saved, *saved.next) if saved else Start("scratch"),
        last_epoch=recipe.finetune.epochs or context.settings.max_epochs,
        folder=context.run.finetune,
        score=context.score,
        recipe=recipe.as_dict(),
        baseline=baseline,
    )
    if saved is None or not (saved.stopped or fit.start.epoch > fit.last_epoch):
        log.info("Fine-tuning at epoch %d, batch %d", fit.start.epoch, fit.start.batch)
        saved = carry_out(context, fit)
    model = recipe_model(context.workload, fit, saved)
    finalize(model.eval())
    return model, outcome
