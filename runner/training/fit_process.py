"""Run one fit in this process, alone or as one rank among several."""

import logging
from contextlib import ExitStack
from typing import Any

import attrs
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from runner.compression.recipe.config import OptimizationConfig
from runner.config.settings import Node, Settings
from runner.data.batches import Batches, IndexedBatches
from runner.errors import UserError
from runner.runs.checkpoints import files
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.system import signals
from runner.training import optimizers, position
from runner.training.distillation import with_distillation
from runner.training.fit import Fit, batches_per_epoch, optimizer_nodes, recipe_model
from runner.training.optimization_callback import RecipeSteps
from runner.training.resumable import Resumable
from runner.training.scoring import as_lightning
from runner.training.step_plan import StepPlan, plan_schedule, plan_steps
from runner.training.trainers import Trainers
from runner.workload.lightning.hooks import connect_datamodule, in_trainer, replaced
from runner.workload.lightning.transfer import lent_transfer_hooks
from runner.workload.workload import Workload

log = logging.getLogger(__name__)


def run_fit(
    settings: Settings,
    workload: Workload,
    trainers: Trainers,
    fit: Fit,
    rank: int = 0,
    world_size: int = 1,
) -> None:
    """Train to the end of `fit`. Its outcome is the newest checkpoint in its folder."""
    start = fit.start

    # 1. Build the loader and the model as they are at the start point.
    batches = _training_batches(workload, fit, rank, world_size)
    if fit.recipe is None:
        recipe = None
        network = workload.models.load(start.checkpoint, fit.model)
    else:
        recipe = OptimizationConfig.from_dict(fit.recipe)
        network = recipe_model(workload, fit, start.checkpoint, trainers.device())
    module = as_lightning(network, workload)

    # 2. Count the steps. The Trainer's limits are for the first training, not for one after it.
    epoch_batches = batches_per_epoch(batches, settings.trainer)
    if epoch_batches == 0:
        raise UserError(
            "data: an epoch has no training batch. Check data.batch_size and the limits."
        )
    follows_training = recipe is not None and not recipe.finetune.from_start
    steps = plan_steps(fit, settings.trainer, epoch_batches, ignores_limits=follows_training)

    # 3. Build a Trainer with our callbacks, and put it at the start point.
    resumable = _resumable(settings, fit, network, batches, steps)
    schedule = resumable.schedule
    callbacks: list[Callback] = [resumable, optimizers.DropDenormals()]
    if recipe is not None:
        callbacks.append(RecipeSteps(network, lambda _: (schedule.done, schedule.total)))
    trainer = trainers.for_fit(callbacks, stage=fit.stage, **steps.limits)
    connect_datamodule(trainer, workload.data.loaders.module)
    position.place(trainer, start.epoch, start.batch, steps.first_step, epoch_batches)
    if settings.compile:
        network.compile()

    # 4. Train, with our optimizer and loss in place of the module's where the config asks.
    with ExitStack() as stack:
        stack.enter_context(signals.handled())
        stack.enter_context(trainers.loggers.in_fit(fit.stage))
        if module is not network or _replaces_optimizers(module, recipe):
            configure = _configure_optimizers(module, settings, recipe, schedule.total)
            stack.enter_context(replaced(module, "configure_optimizers", configure))
        if recipe is not None and _distillation_weight(workload, recipe):
            step = _distilling_step(module, network, workload, fit, recipe)
            stack.enter_context(replaced(module, "training_step", step))
        stack.enter_context(in_trainer(module))
        stack.enter_context(lent_transfer_hooks(module, workload.data.datamodule))
        _train(trainer, module, batches, workload.data.loaders.val, resumable)
    if resumable.stop_signal:
        raise signals.Stopped(resumable.stop_signal)


def _training_batches(workload: Workload, fit: Fit, rank: int, world_size: int) -> Batches:
    """Return this process's training batches, from the start point on."""
    loader = workload.data.loaders.train
    assert loader is not None
    batches = attrs.evolve(loader, epoch=fit.start.epoch, first_batch=fit.start.batch)
    if isinstance(batches, IndexedBatches):
        return attrs.evolve(batches, rank=rank, world_size=world_size)
    if rank == 0:
        log.warning("The training loader can't be entered mid-epoch: a restart repeats its epoch.")
    return batches


def _resumable(
    settings: Settings, fit: Fit, network: nn.Module, batches: Batches, steps: StepPlan
) -> Resumable:
    saved_state = _state_to_restore(fit)
    schedule, schedule_changed = plan_schedule(fit, saved_state, steps.remaining)
    current = CheckpointInfo(
        path=fit.folder,
        epoch=fit.start.epoch,
        batch=fit.start.batch,
        step=steps.first_step,
        pretrain=fit.pretrain,
        model=fit.model,
        rewinds=fit.rewinds,
    )
    return Resumable(
        network=network,
        batches=batches,
        stage=fit.stage,
        folder=fit.folder,
        rules=settings.checkpoint,
        score=fit.score,
        current=current,
        schedule=schedule,
        saved_state=saved_state,
        schedule_changed=schedule_changed,
    )


def _state_to_restore(fit: Fit) -> Node | None:
    """Read the start's checkpoint, if its optimizer and callback state carry over to this fit."""
    checkpoint = fit.start.checkpoint
    if checkpoint is None or not fit.start.keeps_state or checkpoint.pretrain != fit.pretrain:
        return None
    return files.read(checkpoint.path)


def _replaces_optimizers(module: LightningModule, recipe: OptimizationConfig | None) -> bool:
    """Tell whether fine-tuning asks for other optimizers than a LightningModule's own."""
    if recipe is None or not module.automatic_optimization:
        return False
    finetune = recipe.finetune
    return any([finetune.optimizer, finetune.scheduler, finetune.lr])


def _configure_optimizers(
    module: LightningModule, settings: Settings, recipe: OptimizationConfig | None, total_steps: int
) -> Any:
    optimizer, scheduler = optimizer_nodes(settings, recipe)
    return lambda: optimizers.configure(module.parameters(), optimizer, scheduler, total_steps)


def _distillation_weight(workload: Workload, recipe: OptimizationConfig) -> float:
    """Without labels, the float model is all that there is to learn from."""
    if not workload.task.learns_from_labels:
        return 1.0
    return recipe.finetune.distillation


def _distilling_step(
    module: LightningModule,
    network: nn.Module,
    workload: Workload,
    fit: Fit,
    recipe: OptimizationConfig,
) -> Any:
    teacher = workload.models.load(fit.baseline)
    return with_distillation(
        module.training_step,
        network,
        teacher,
        lambda batch: workload.layout.inputs(batch, module.device),
        workload.task.objective,
        weight=_distillation_weight(workload, recipe),
        temperature=recipe.finetune.temperature,
    )


def _train(
    trainer: Trainer,
    module: LightningModule,
    batches: Batches,
    val_batches: Batches | None,
    resumable: Resumable,
) -> None:
    if type(module).validation_step is LightningModule.validation_step:
        val_batches = None
    try:
        trainer.fit(module, batches, val_batches)
    except MisconfigurationException as error:
        raise UserError(f"Lightning refused the setup: {error}") from error
    except Exception:
        # A signal to all of a job's processes also ends the loader's workers.
        if not resumable.stop_signal:
            raise
