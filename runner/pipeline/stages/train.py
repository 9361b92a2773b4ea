"""Training the float model: pretraining stages, then the whole network."""

import logging
from pathlib import Path
from typing import Literal

import attrs

from runner.compression.recipe.config import OptimizationConfig
from runner.errors import UserError, suggest
from runner.pipeline.context import Context
from runner.pipeline.stages import search
from runner.runs.baselines import shared_training
from runner.runs.checkpoints import files, start
from runner.runs.checkpoints.decision import CheckpointInfo, StartPoint, final_epoch
from runner.training import distributed, optimizers
from runner.training import fit as fitting
from runner.workload.workload import is_lightning

log = logging.getLogger(__name__)
Outcome = Literal["ran", "resumed", "reused"]


def check(context: Context) -> None:
    """Refuse now what would otherwise fail during or after the training."""
    settings, workload = context.settings, context.workload
    context.trainers.processes()
    log.debug("The score is %s", context.score)
    model = workload.blank()
    if context.search:
        search.check(context, model)
    for stage in settings.pretrain:
        workload.blank(stage.model)
    finetune = context.recipe.finetune
    recipes: list[OptimizationConfig | None] = [None] if settings.max_epochs else []
    if finetune.epochs or finetune.from_start:
        recipes.append(context.recipe)
    if recipes and workload.data.train is None:
        raise UserError("data: it has no train_dataloader. Set trainer.max_epochs=0.")
    if finetune.from_start and not (finetune.epochs or settings.max_epochs):
        raise UserError(
            "optimization.finetune.from_start: the recipe trains from the first step, but "
            "trainer.max_epochs is 0. Set optimization.finetune.epochs, or from_start=false."
        )
    for recipe in recipes:
        if recipe or not is_lightning(model):
            optimizers.configure(model.parameters(), *fitting.optimizer_nodes(settings, recipe), 10)
    if finetune.distillation:
        workload.require_forward("distillation")
    if is_lightning(model):
        log.info("%s brings its own loss, optimizers and schedulers", type(model).__name__)
    if settings.max_epochs:
        _check_monitors(context)


def _check_monitors(context: Context) -> None:
    nodes = {f"callbacks.{name}": node for name, node in context.settings.callbacks.items()}
    known = () if context.workload.data.val is None else context.score.monitors
    if plain := context.workload.feed is None:
        nodes["scheduler"] = context.settings.scheduler
    for path, node in nodes.items():
        name = (node or {}).get("monitor")
        # What a LightningModule logs in training is not known yet.
        if isinstance(name, str) and name not in known and (plain or name.startswith("val")):
            cause = f"is not logged.{suggest(name, known)}" if known else "needs validation data."
            raise UserError(f'{path}.monitor: "{name}" {cause}')


def train(context: Context) -> tuple[CheckpointInfo | None, Outcome]:
    """The float model's checkpoint, None if its first weights are its last, and how it came."""
    settings, run, data = context.settings, context.run, context.workload.data
    last_epoch = final_epoch(settings.resume, settings.max_epochs)
    context.has_trained, per_epoch = True, 0
    if settings.resume.start_batch is not None and data.train is not None:
        per_epoch = fitting.batches_per_epoch(data.train, settings.trainer)
    with shared_training(run, Path(settings.output_root)):
        at = start.for_training(run, settings, per_epoch)
        outcome: Outcome = "resumed" if at.source == "own" else "ran"
        if _is_over(at, last_epoch, 0):
            log.info("Nothing to train: the weights are from %s%s", at, start.ignoring(at))
            return at.checkpoint, "reused" if at.source == "own" else "ran"
        log.info(
            "Training from %s at epoch %d, batch %d%s", at, at.epoch, at.batch, start.ignoring(at)
        )
        # If its checkpoints were lost, what was made from the earlier float model no longer fits.
        run.archive(run.products(), run.next_archive())
        run.update(packed=None)
        for fit in _fits(context, at, last_epoch):
            if _is_over(at, fit.last_epoch, fit.pretrain):
                at = attrs.evolve(at, epoch=max(at.epoch, fit.last_epoch + 1))
                continue
            saved = run_fit(context, attrs.evolve(fit, start=at))
            at = StartPoint("own", saved, fit.last_epoch + 1)
    return at.checkpoint, outcome


def _is_over(at: StartPoint, last_epoch: int, pretrain: int) -> bool:
    saved = at.checkpoint if at.source == "own" else None
    stopped = saved and saved.stopped and saved.pretrain == pretrain and at.epoch == saved.epoch + 1
    return at.epoch > last_epoch or bool(stopped)


def _fits(context: Context, at: StartPoint, last_epoch: int) -> list[fitting.Fit]:
    main = fitting.Fit(
        stage="train",
        start=at,
        last_epoch=last_epoch,
        folder=context.run.checkpoints,
        score=context.score,
        rewinds=context.run.rewinds(),
    )
    fits, epochs = [], 0
    for number, stage in enumerate(context.settings.pretrain, start=1):
        epochs += stage.epochs
        fits.append(
            attrs.evolve(
                main, stage="pretrain", last_epoch=epochs, pretrain=number, model=stage.model
            )
        )
    return [*fits, main]


def run_fit(context: Context, fit: fitting.Fit) -> CheckpointInfo:
    """Run a fit, here or in one process per device, and return its last checkpoint."""
    nodes, devices = context.trainers.processes()
    if nodes * devices > 1 or context.trainers.wants_ddp():
        distributed.launch(context.settings, context.run.path, context.objects, fit, nodes, devices)
    else:
        fitting.run(context.workload, context.trainers, fit)
    own = [saved for saved in files.scan(fit.folder) if saved.epoch <= fit.last_epoch]
    newest = max(own, key=lambda saved: saved.next, default=None)
    if newest is None or newest.batch is not None or newest.pretrain != fit.pretrain:
        raise UserError(
            f"trainer: its limits left no step for the {fit.stage} stage. "
            "Raise trainer.max_steps or trainer.limit_train_batches."
        )
    return newest
