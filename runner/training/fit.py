"""One call of `Trainer.fit`: a pretraining stage, the main training, or fine-tuning."""

import logging
import math
from collections.abc import Sized
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import attrs
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule
from torch import nn

from runner.compression.lifecycle import attach, calibrate
from runner.compression.recipe.config import OptimizationConfig
from runner.compression.recipe.plan import make_plan
from runner.config.settings import ENDLESS, Node, Settings
from runner.data.batches import Batches, IndexedBatches
from runner.errors import UserError
from runner.runs.checkpoints import files
from runner.runs.checkpoints.decision import CheckpointInfo, StartPoint
from runner.system import signals
from runner.training import optimizers, position
from runner.training.distillation import distilled
from runner.training.optimization_callback import RecipeSteps
from runner.training.resumable import Resumable, ScheduleProgress
from runner.training.scoring import Score, as_lightning
from runner.training.trainers import Trainers
from runner.workload.lightning.hooks import in_trainer, join, replaced
from runner.workload.models import load_checkpoint_state
from runner.workload.workload import Workload

log = logging.getLogger(__name__)


@attrs.frozen(kw_only=True)
class Fit:
    """All that a process needs, beside the config, to take part in a fit.

    Attributes:
        pretrain, model: the pretraining stage, from 1, and its overrides of the model's arguments.
        recipe: the optimization config to fine-tune with.
        baseline: for fine-tuning, the float model's checkpoint, if it was trained.
    """

    stage: Literal["pretrain", "train", "finetune"]
    start: StartPoint
    last_epoch: int
    folder: Path
    score: Score
    rewinds: int = 0
    pretrain: int = 0
    model: Node = attrs.field(factory=dict)
    recipe: Node | None = None
    baseline: CheckpointInfo | None = None


def batches_per_epoch(batches: Batches, trainer: Node) -> int:
    limit = trainer.get("fast_dev_run") or trainer.get("overfit_batches")
    limit = limit or trainer.get("limit_train_batches")
    if isinstance(limit, int):
        return min(limit, batches.count) if isinstance(batches, Sized) else limit
    if not isinstance(batches, Sized) and trainer.get("max_steps", -1) not in (None, -1):
        return ENDLESS
    return batches.count if limit is None else int(batches.count * limit)


def recipe_model(workload: Workload, fit: Fit, checkpoint: CheckpointInfo | None) -> nn.Module:
    """The model with the recipe attached: as a checkpoint has it, else ready to begin."""
    recipe = OptimizationConfig.from_dict(fit.recipe or {})
    model = workload.models.load(None if recipe.finetune.from_start else fit.baseline)
    attach(model, make_plan(model, recipe, has_calibration=True))
    if checkpoint is None:
        calibrate(model, workload.samples.calibration(), training=True)
    else:
        load_checkpoint_state(model, files.read(checkpoint.path)["state_dict"], checkpoint)
    return model


def optimizer_nodes(settings: Settings, recipe: OptimizationConfig | None) -> tuple[Node, Node]:
    """Fine-tuning has its own, or else the main optimizer at a tenth of its rate."""
    if recipe is None:
        return settings.optimizer, settings.scheduler
    finetune = recipe.finetune
    optimizer = dict(finetune.optimizer or {})
    if "_target_" not in optimizer:
        optimizer = {**settings.optimizer, **optimizer}
        if "lr" in optimizer and "lr" not in (finetune.optimizer or {}) and not finetune.from_start:
            optimizer["lr"] /= 10
    if finetune.lr is not None:
        optimizer["lr"] = finetune.lr
    scheduler = dict(finetune.scheduler or {})
    return optimizer, scheduler if "_target_" in scheduler else {**settings.scheduler, **scheduler}


def run(
    settings: Settings,
    workload: Workload,
    trainers: Trainers,
    fit: Fit,
    rank: int = 0,
    ranks: int = 1,
) -> None:
    """Train to the end of `fit`. Its outcome is the newest checkpoint in its folder."""
    start, source = fit.start, fit.start.checkpoint
    assert workload.data.loaders.train is not None
    batches = attrs.evolve(workload.data.loaders.train, epoch=start.epoch, first=start.batch)
    if isinstance(batches, IndexedBatches):
        batches = attrs.evolve(batches, rank=rank, ranks=ranks)
    elif rank == 0:
        log.warning("The training loader can't be entered mid-epoch: a restart repeats its epoch.")
    recipe = None if fit.recipe is None else OptimizationConfig.from_dict(fit.recipe)
    network = (
        recipe_model(workload, fit, source) if recipe else workload.models.load(source, fit.model)
    )
    module = as_lightning(network, workload)

    per_epoch = batches_per_epoch(batches, settings.trainer)
    if per_epoch == 0:
        raise UserError(
            "data: an epoch has no training batch. Check data.batch_size and the limits."
        )
    accumulate = settings.trainer.get("accumulate_grad_batches") or 1
    steps_per_epoch = math.ceil(per_epoch / accumulate)
    # Fine-tuning counts its steps on from the float model's, so each is in metrics.csv once.
    origin = fit.baseline.step if fit.baseline else 0
    step = origin + (start.epoch - 1) * steps_per_epoch + start.batch // accumulate
    content = None
    if source and (start.keeps_state or source.stopped):
        step = source.step
        if start.keeps_state and source.pretrain == fit.pretrain:
            content = files.read(source.path)

    limits: dict[str, Any] = {"max_epochs": fit.last_epoch if fit.last_epoch < ENDLESS else -1}
    max_steps = settings.trainer.get("max_steps", -1)
    remaining = (fit.last_epoch - start.epoch + 1) * steps_per_epoch - start.batch // accumulate
    if recipe and not recipe.finetune.from_start:
        limits |= dict.fromkeys(("max_steps", "min_steps", "min_epochs", "max_time"))
    elif max_steps not in (None, -1):
        limits["max_steps"] = origin + max_steps
        remaining = min(remaining, limits["max_steps"] - step)
    course, replay = _course(content, fit, remaining)

    resumable = Resumable(
        network=network,
        batches=batches,
        stage=fit.stage,
        folder=fit.folder,
        rules=settings.checkpoint,
        score=fit.score,
        here=CheckpointInfo(
            path=fit.folder,
            epoch=start.epoch,
            batch=start.batch,
            step=step,
            pretrain=fit.pretrain,
            model=fit.model,
            rewinds=fit.rewinds,
        ),
        course=course,
        content=content,
        replay=replay,
    )
    own: list[Callback] = [resumable, optimizers.DropDenormals()]
    if recipe:
        own.append(RecipeSteps(network, lambda _: (course.done, course.total)))
    trainer = trainers.for_fit(own, finetune=recipe is not None, **limits)
    join(trainer, workload.data.loaders.module)
    position.place(trainer, start.epoch, start.batch, step, per_epoch)
    if settings.compile:
        network.compile()

    with ExitStack() as stack:
        stack.enter_context(signals.handled())
        for name, hook in _hooks(
            module, network, settings, workload, fit, recipe, course.total
        ).items():
            stack.enter_context(replaced(module, name, hook))
        stack.enter_context(in_trainer(module))
        validates = type(module).validation_step is not LightningModule.validation_step
        try:
            trainer.fit(module, batches, workload.data.loaders.val if validates else None)
        except MisconfigurationException as error:
            raise UserError(f"Lightning refused the setup: {error}") from error
        except Exception:
            # A signal to all of a job's processes also ends the loader's workers.
            if not resumable.signal:
                raise
    if resumable.signal:
        raise signals.Stopped(resumable.signal)


def _course(content: Node | None, fit: Fit, remaining: int) -> tuple[ScheduleProgress, bool]:
    """The schedule from here on, and whether it differs from the checkpoint's."""
    start = fit.start
    if content is None or start.checkpoint is None:
        return ScheduleProgress(done=0, total=remaining, last_epoch=fit.last_epoch), False
    old = ScheduleProgress(**content["course"]) if "course" in content else None
    natural = start.source == "own" and start.checkpoint.next == (start.epoch, start.batch)
    if old and natural and old.last_epoch == fit.last_epoch:
        return old, False
    done = old.done if old else start.checkpoint.step
    return ScheduleProgress(done=done, total=done + remaining, last_epoch=fit.last_epoch), True


def _hooks(
    module: LightningModule,
    network: nn.Module,
    settings: Settings,
    workload: Workload,
    fit: Fit,
    recipe: OptimizationConfig | None,
    total_steps: int,
) -> dict[str, Any]:
    """The methods that stand in for the module's own during this fit."""
    hooks: dict[str, Any] = {}
    finetune = recipe.finetune if recipe else None
    asked = finetune is not None and bool(finetune.optimizer or finetune.scheduler or finetune.lr)
    if module is not network or (asked and module.automatic_optimization):
        nodes = optimizer_nodes(settings, recipe)
        hooks["configure_optimizers"] = lambda: optimizers.configure(
            module.parameters(), *nodes, total_steps
        )
    if finetune and finetune.distillation:
        teacher = workload.models.load(fit.baseline)
        hooks["training_step"] = distilled(
            module.training_step,
            network,
            teacher,
            workload.layout.inputs,
            workload.output_format(teacher),
            weight=finetune.distillation,
            temperature=finetune.temperature,
        )
    return hooks
