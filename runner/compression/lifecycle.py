"""Compress a model in steps: attach the methods, calibrate, train if asked, and finalize."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import attrs
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from runner.compression.attached.edits import Snapshot, apply_edits
from runner.compression.attached.report import ModuleStatus, set_status
from runner.compression.attached.shadow import (
    latent,
    set_stack,
    set_transform,
    stacks_of,
    uncompiled,
    unshadow,
)
from runner.compression.attached.stack import Stack, due_sparsities
from runner.compression.attached.weights import AttachedWeight, attached_weights, freeze
from runner.compression.calibration import Loss
from runner.compression.fitting import BlockStore, calibrate, refuse_non_finite, without_autocast
from runner.compression.methods import Codec
from runner.compression.recipe.config import OptimizationConfig
from runner.compression.recipe.plan import Plan, make_plan
from runner.compression.recipe.ties import Site
from runner.compression.recipe.widths import untraced_notes
from runner.compression.runtime.convert import apply_current_mode, reset_runtime
from runner.compression.slimming.refit import Refit
from runner.compression.slimming.statistics import ChannelStats
from runner.compression.tensor.activations import InputTransform
from runner.compression.tensor.batches import peek
from runner.compression.tensor.calls import Inputs
from runner.compression.tensor.on_demand import OnDemand
from runner.errors import UserError

M = TypeVar("M", bound=nn.Module)
log = logging.getLogger(__name__)


def compress(
    model: M,
    config: OptimizationConfig | Mapping[str, Any],
    calibration: Iterable[Inputs] | None = None,
    *,
    loss: Loss | None = None,
) -> M:
    """Compress `model` in place, without training, and return it.

    Args:
        calibration: batches of inputs: tensors, tuples of arguments, or dicts of keyword
            arguments. A list or a loader may be read several times. The first batch also shows
            which raw parameters the model uses as weights, and which channels are coupled.
        loss: a scalar from the model's outputs, for methods that weigh by sensitivity.
    """
    if not isinstance(config, OptimizationConfig):
        config = OptimizationConfig.from_dict(config)
    compress_measured(uncompiled(model), config, calibration, loss=loss)
    return model


def compress_measured(
    model: nn.Module,
    config: OptimizationConfig,
    calibration: Iterable[Inputs] | None,
    stats: ChannelStats | None = None,
    *,
    example: Inputs | None = None,
    loss: Loss | None = None,
    store: BlockStore | None = None,
) -> None:
    """Do what `compress` does, with what the caller has already.

    Args:
        stats: of this float model on these batches, for all the groups that the config slims.
        example: inputs to plan with, in place of the first batch.
        store: has the blocks that an earlier call finished, and gets the others.
    """
    watched = calibration
    if example is not None:
        watched = [example]
    elif isinstance(calibration, Iterator):
        watched, calibration = peek(calibration)
    plan = make_plan(model, config, has_calibration=calibration is not None, batches=watched)
    if config.finetune.trains:
        log.warning("compress does not train, so finetune is ignored. Use OptimizationCallback.")
    _log_notes(model, config, plan)
    float_model = Snapshot(model)
    try:
        refit = attach(model, plan)
        if refit and calibration is not None:
            if isinstance(calibration, Iterator):
                calibration = list(calibration)  # Calibration reads them a second time.
            refit.run(stats or refit.measure(calibration))
        del refit
        calibrate(model, calibration, loss=loss, store=store)
    except BaseException:
        # As long as no weight has changed, the caller gets the float model back.
        if not any(weight.stack.fitted for weight in attached_weights(model)):
            float_model.restore()
        raise
    del float_model  # It holds the tensors that edits have replaced.
    finalize(model)
    apply_current_mode(model)
    for note in untraced_notes(model):
        log.warning("%s", note)


def _log_notes(model: nn.Module, config: OptimizationConfig, plan: Plan) -> None:
    """Log each module that gets something other than its rule, or stays float."""
    for row in plan.modules:
        if row.note:
            log.info("%s: %s.", row.name, row.note)
        elif row.skipped:
            module = model.get_submodule(row.name)
            has_rule = config.get_module_config(row.name, module) is not None
            has_matrix = any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))
            # Normalisation layers stay float in every recipe, so only a matrix gets a warning.
            level = logging.WARNING if has_rule and has_matrix else logging.DEBUG
            log.log(level, "%s stays float: %s.", row.name or row.type, row.skipped)


def attach(model: nn.Module, plan: Plan) -> Refit | None:
    """Make the plan's edits, and add its stacks. They change nothing until they are calibrated.

    If the plan slims the model, its tensors get their new shapes here. Run the returned refit
    before `calibrate` to give them their values, or load a checkpoint.
    """
    apply_edits(model, plan.edits)
    refit = Refit(model, plan.slimming) if plan.slimming else None
    for row in plan.modules:
        status = ModuleStatus(
            rule=row.rule,
            methods=row.methods,
            skipped=row.skipped,
            note=row.note,
            widths=row.widths,
        )
        set_status(model.get_submodule(row.name), status)
    for target in plan.targets:
        first = target.sites[0]
        parameter = latent(model.get_submodule(first.module), first.parameter)
        device = parameter.device
        is_on_disk = isinstance(parameter, OnDemand)
        stack = Stack(first.layer, target.pruner, target.codec, deferred=is_on_disk).to(device)
        for site in target.sites:
            module = model.get_submodule(site.module)
            set_stack(module, site.parameter, stack)
            transform = _input_transform(target.codec, site)
            if transform:
                set_transform(module, transform.to(device))
                stack.transforms.append(transform)
                transform.bind(stack)
    return refit


def _input_transform(codec: Codec | None, site: Site) -> InputTransform | None:
    """Build the codec's transform for this site's input, if it has one and the input is visible."""
    if codec is None:
        return None
    transform = codec.input_transform()
    if not transform or site.layer.hidden_input:
        return None
    if site.layer.kind != "convolution":
        transform.fixed = attrs.evolve(transform.fixed, pad_value=0.0)
    return transform


def detach(model: nn.Module) -> None:
    """Leave plain modules that hold the weights as they read now, with no input transforms.

    Edits stay.
    """
    reset_runtime(model)
    done: set[nn.Module] = set()
    for module in list(model.modules()):
        for name, stack in stacks_of(module).items():
            if stack not in done:
                done.add(stack)
                parameter = latent(module, name)
                with torch.no_grad():
                    weight = stack.eval().weight(parameter)
                    if weight is not parameter:
                        parameter.data.copy_(weight)
        if stacks_of(module):
            unshadow(module)
        set_status(module, None)


def set_step(model: nn.Module, step: int, total_steps: int) -> None:
    """Bring all schedules to optimizer step `step`, counted from 0. Call it before the forward."""
    if step < 0 or total_steps < 1:
        raise UserError(f"Step {step} of {total_steps} is not a point in a training run.")
    weights = _fitted_weights(model)
    progress = min(step / total_steps, 1.0)
    outdated = [weight for weight in weights if weight.stack.progress != progress]
    _advance(outdated, progress, last=False)
    if _batch_norm_frozen(weights):
        _set_batch_norm(model, training=False)


def finalize(model: nn.Module) -> None:
    """End training: reach the target sparsity, stop the observers, and pack the weights."""
    weights = _fitted_weights(model)
    refuse_non_finite(weights)
    if _batch_norm_frozen(weights):
        _set_batch_norm(model, training=model.training)
    _advance(weights, 1.0, last=True)
    for weight in weights:
        freeze(weight)


def _fitted_weights(model: nn.Module) -> list[AttachedWeight]:
    """Return the attached weights, after fitting without data any that were not calibrated."""
    weights = attached_weights(model)
    if not all(weight.stack.fitted for weight in weights):
        calibrate(model, None, training=True)
    return weights


def _advance(weights: list[AttachedWeight], progress: float, *, last: bool) -> None:
    sparsities = _due_sparsities(weights, progress)
    for weight in weights:
        with without_autocast(weight):
            sparsity = sparsities.get(weight.stack)
            weight.stack.advance(weight.parameter, progress, sparsity, last=last)


def _due_sparsities(weights: list[AttachedWeight], progress: float) -> Mapping[Stack, float]:
    return due_sparsities([(weight.stack, weight.parameter) for weight in weights], progress)


def _batch_norm_frozen(weights: list[AttachedWeight]) -> bool:
    stacks = [weight.stack for weight in weights]
    return any(stack.codec and stack.codec.freezes_batch_norm(stack.progress) for stack in stacks)


def _set_batch_norm(model: nn.Module, *, training: bool) -> None:
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.train(training)
