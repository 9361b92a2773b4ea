"""Refuse, before any training, what would otherwise fail during it or after it."""

import logging
from collections.abc import Mapping

from torch import nn

from runner.compression.recipe.config import OptimizationConfig
from runner.config.settings import Node, Settings
from runner.errors import UserError, suggest
from runner.pipeline import unused_keys
from runner.pipeline.stages.search import RecipeSearch
from runner.training import optimizers
from runner.training.fit import optimizer_nodes
from runner.training.fitter import Fitter
from runner.workload.models import is_lightning
from runner.workload.origin import weights_origin

log = logging.getLogger(__name__)


def check_run(
    model: nn.Module, fitter: Fitter, recipe: OptimizationConfig, search: RecipeSearch | None
) -> None:
    """Try out the Trainer, each stage's network, the optimizers and the monitored metrics."""
    settings = fitter.settings
    workload = fitter.workload
    fitter.trainers.processes()
    if search:
        search.check(model)
    for stage in settings.pretrain:
        workload.models.new_model(stage.model)

    _check_weights(fitter.settings, recipe, model)
    _check_labels(fitter, recipe)
    _check_fits(fitter, recipe, model)
    if recipe.finetune.distillation:
        workload.layout.require_forward("distillation")
    if is_lightning(model):
        log.info("%s brings its own loss, optimizers and schedulers", type(model).__name__)
    unused_keys.warn_of_optimizer(model, recipe)
    unused_keys.warn_of_objective(model, workload)
    if settings.max_epochs:
        _check_monitors(fitter, is_lightning(model))


def _check_weights(settings: Settings, recipe: OptimizationConfig, model: nn.Module) -> None:
    """Say where pretrained weights are from, and refuse those that need a training which is off."""
    origin = weights_origin(model)
    if origin is None or settings.weights or settings.resume.load:
        return
    trains = settings.max_epochs or recipe.finetune.epochs
    if origin.needs_training and not trains:
        raise UserError(
            f"model: {origin.source} can't be used as it is: {origin.needs_training}. "
            "To train it for this data, raise trainer.max_epochs."
        )
    log.info("The pretrained weights are from %s", origin.source)


def _check_labels(fitter: Fitter, recipe: OptimizationConfig) -> None:
    """Without labels a model can be fine-tuned toward the float one, but not trained."""
    task = fitter.workload.task
    if task.learns_from_labels:
        return
    why = "the data has no labels"
    if fitter.workload.data.info.kind == "transcripts":
        why = "transcripts serve only for scoring"
    elif fitter.workload.data.info.kind != "unlabelled":
        why = f'the objective "{task.kind}" learns from no labels'
    elif isinstance(fitter.workload.data.first_batch, Mapping):
        why += " (objective.target names their key, if a batch has them)"
    if fitter.settings.max_epochs or recipe.finetune.from_start:
        raise UserError(
            f"trainer.max_epochs: {why}, so the float model can't be trained. Set "
            "trainer.max_epochs=0 and give its weights. Fine-tuning needs no labels."
        )
    if not task.is_scored_by_transcripts:
        log.info("The score is agreement with the float model, because %s", why)


def _check_fits(fitter: Fitter, recipe: OptimizationConfig, model: nn.Module) -> None:
    settings = fitter.settings
    finetune = recipe.finetune
    if (settings.max_epochs or finetune.trains) and fitter.workload.data.loaders.train is None:
        raise UserError("data: it has no train_dataloader. Set trainer.max_epochs=0.")
    if finetune.from_start and not (finetune.epochs or settings.max_epochs):
        raise UserError(
            "optimization.finetune.from_start: the recipe trains from the first step, but "
            "trainer.max_epochs is 0. Set optimization.finetune.epochs, or from_start=false."
        )

    if settings.max_epochs and not is_lightning(model):
        optimizers.configure(model.parameters(), *optimizer_nodes(settings, None), 10)
    if finetune.trains:
        optimizers.configure(model.parameters(), *optimizer_nodes(settings, recipe), 10)


def _check_monitors(fitter: Fitter, has_own_steps: bool) -> None:
    settings = fitter.settings
    nodes: dict[str, Node] = {
        f"callbacks.{name}": node for name, node in settings.callbacks.items() if node
    }
    if not has_own_steps:
        nodes["scheduler"] = settings.scheduler
    logged: tuple[str, ...] = ()
    if fitter.workload.data.loaders.val is not None:
        logged = fitter.score.monitors

    for path, node in nodes.items():
        name = node.get("monitor")
        if not isinstance(name, str) or name in logged:
            continue
        if has_own_steps and not name.startswith("val"):
            continue  # What a LightningModule logs in training is not known yet.
        if not logged:
            raise UserError(f'{path}.monitor: "{name}" needs validation data.')
        raise UserError(f'{path}.monitor: "{name}" is not logged.{suggest(name, logged)}')
