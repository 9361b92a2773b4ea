"""Describe one call of `Trainer.fit`: a pretraining stage, the main training, or fine-tuning."""

from collections.abc import Sized
from pathlib import Path
from typing import Literal

import attrs
import torch
from torch import nn

from runner.compression.fitting import calibrate
from runner.compression.lifecycle import attach
from runner.compression.recipe.config import OptimizationConfig
from runner.compression.recipe.plan import make_plan
from runner.config.settings import ENDLESS, Node, Settings
from runner.data.batches import Batches
from runner.runs.checkpoints import files
from runner.runs.checkpoints.decision import CheckpointInfo, StartPoint
from runner.training.scoring import Score
from runner.workload.models import load_checkpoint_state
from runner.workload.workload import Workload


@attrs.frozen(kw_only=True)
class Fit:
    """All that a process needs, beside the config, to take part in a fit.

    Attributes:
        folder: where its checkpoints go.
        rewinds: how often the run has been sent back to an earlier position.
        pretrain: the pretraining stage, from 1; 0 for the whole network.
        model: that stage's overrides of the model's arguments.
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
    """Count an epoch's batches under the Trainer's limits.

    A loader without a length is read through once, unless another limit ends the training.
    """
    limit = trainer.get("fast_dev_run") or trainer.get("overfit_batches")
    if not limit:
        limit = trainer.get("limit_train_batches")
    has_length = isinstance(batches, Sized)

    if isinstance(limit, int):
        if has_length:
            return min(limit, batches.count)
        return limit
    if not has_length and step_limit(trainer) is not None:
        return ENDLESS
    if limit is None:
        return batches.count
    return int(batches.count * limit)


def step_limit(trainer: Node) -> int | None:
    """Return `trainer.max_steps`, or None if it sets no limit."""
    max_steps: int | None = trainer.get("max_steps")
    if max_steps == -1:
        return None
    return max_steps


def recipe_model(
    workload: Workload, fit: Fit, checkpoint: CheckpointInfo | None, device: torch.device
) -> nn.Module:
    """Build the model on `device`, with the recipe: as a checkpoint has it, else calibrated."""
    recipe = OptimizationConfig.from_dict(fit.recipe or {})
    if recipe.finetune.from_start:
        model = workload.models.load(None)
    else:
        model = workload.models.load(fit.baseline)
    state = None
    if checkpoint is not None:
        state = files.read(checkpoint.path)["state_dict"]
    examples = [workload.samples.example(2)]
    plan = make_plan(model, recipe, has_calibration=True, batches=examples, saved_keys=state)
    refit = attach(model.to(device), plan)

    if checkpoint is None:
        calibration = workload.samples.calibration(device)
        if refit:
            refit.run(refit.measure(calibration or ()))
        calibrate(model, calibration, training=True)
    else:
        assert state is not None
        load_checkpoint_state(model, state, checkpoint)
    return model


def optimizer_nodes(settings: Settings, recipe: OptimizationConfig | None) -> tuple[Node, Node]:
    """Return the configs of the optimizer and the scheduler; with a recipe, for fine-tuning.

    Fine-tuning has its own, or else the main optimizer at a tenth of its rate.
    """
    if recipe is None:
        return settings.optimizer, settings.scheduler
    finetune = recipe.finetune
    own_optimizer = finetune.optimizer or {}
    optimizer = _overlaid(settings.optimizer, own_optimizer)
    scheduler = _overlaid(settings.scheduler, finetune.scheduler or {})

    inherits_rate = "lr" in optimizer and "lr" not in own_optimizer
    if finetune.lr is not None:
        optimizer["lr"] = finetune.lr
    elif inherits_rate and not finetune.from_start:
        optimizer["lr"] /= 10
    return optimizer, scheduler


def _overlaid(main: Node, own: Node) -> Node:
    """Lay fine-tuning's keys over the main ones, unless they name a class of their own."""
    if "_target_" in own:
        return dict(own)
    return {**main, **own}
