"""Compressing a model: attach, calibrate, train or not, finalize."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import attrs
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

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
from runner.compression.attached.weights import AttachedWeight, attached, freeze
from runner.compression.calibration import Calibrator, Loss
from runner.compression.methods import CalibrationStats
from runner.compression.recipe.config import OptimizationConfig
from runner.compression.recipe.plan import Plan, make_plan
from runner.compression.runtime.convert import apply_current_mode, reset
from runner.compression.tensor.calls import Inputs
from runner.errors import UserError, refuse

M = TypeVar("M", bound=nn.Module)
log = logging.getLogger(__name__)
# Hessians are measured for this many bytes of them at a time.
_WAVE_BYTES = 64 * 2**20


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
            arguments. A list or a loader may be read several times.
        loss: a scalar from the model's outputs, for methods that weigh by sensitivity.
    """
    if not isinstance(config, OptimizationConfig):
        config = OptimizationConfig.from_dict(config)
    _compress(uncompiled(model), config, calibration, loss)
    return model


def _compress(
    model: nn.Module,
    config: OptimizationConfig,
    calibration: Iterable[Inputs] | None,
    loss: Loss | None,
) -> None:
    plan = make_plan(model, config, has_calibration=calibration is not None)
    if config.finetune.epochs or config.finetune.from_start:
        log.warning("compress does not train, so finetune is ignored. Use OptimizationCallback.")
    for row in plan.modules:
        own = model.get_submodule(row.name).parameters(recurse=False)
        if row.note:
            log.info("%s: %s.", row.name, row.note)
        elif row.skipped:
            # Normalisation layers stay float in every recipe; a matrix that does is news.
            asked = config.get_module_config(row.name, model.get_submodule(row.name))
            news = asked and any(parameter.dim() > 1 for parameter in own)
            level = logging.WARNING if news else logging.DEBUG
            log.log(level, "%s stays float: %s.", row.name or row.type, row.skipped)
    attach(model, plan)
    try:
        calibrate(model, calibration, loss=loss)
    except BaseException:
        if not any(weight.stack.fitted for weight in attached(model)):
            detach(model)
        raise
    finalize(model)
    apply_current_mode(model)


def attach(model: nn.Module, plan: Plan) -> None:
    """Add the plan's stacks. The model computes as before until it is calibrated."""
    for row in plan.modules:
        verdict = ModuleStatus(
            rule=row.rule, methods=row.methods, skipped=row.skipped, note=row.note
        )
        set_status(model.get_submodule(row.name), verdict)
    for target in plan.targets:
        first = target.sites[0]
        device = latent(model.get_submodule(first.module), first.parameter).device
        stack = Stack(first.layer, target.pruner, target.codec).to(device)
        for site in target.sites:
            module = model.get_submodule(site.module)
            set_stack(module, site.parameter, stack)
            transform = target.codec and target.codec.input_transform()
            if transform and not site.layer.hidden_input:
                if site.layer.kind != "convolution":
                    transform.fixed = attrs.evolve(transform.fixed, pad_value=0.0)
                set_transform(module, transform.to(device))
                stack.transforms.append(transform)


def detach(model: nn.Module) -> None:
    """Leave plain modules that hold the weights as they read now, with no input transforms."""
    reset(model)
    done: set[nn.Module] = set()
    for module in list(model.modules()):
        for name, stack in stacks_of(module).items():
            if stack not in done:
                done.add(stack)
                parameter = latent(module, name)
                with torch.no_grad():
                    parameter.data.copy_(stack.eval().weight(parameter))
        if stacks_of(module):
            unshadow(module)
        set_status(module, None)


def calibrate(
    model: nn.Module,
    batches: Iterable[Inputs] | None,
    *,
    training: bool = False,
    loss: Loss | None = None,
) -> None:
    """Fit every stack that is not fitted yet: for good, or as the start of `training`."""
    weights = [weight for weight in attached(model) if not weight.stack.fitted]
    _refuse_non_finite(weights)
    progress = 0.0 if training else 1.0
    sparsities = due_sparsities([(w.stack, w.parameter) for w in weights], progress)
    calibration = None if batches is None else Calibrator(model, batches, loss)
    waves = _waves(weights, split=calibration is not None and calibration.repeatable)
    if calibration and any(w.stack.needs() or w.stack.transforms for w in weights):
        calibration.survey(weights, [w for w in waves[0] if "hessian" in w.stack.needs()])
    for number, wave in enumerate(waves):
        if calibration and number:
            calibration.measure(wave)
        for weight in wave:
            evidence = calibration.take(weight) if calibration else CalibrationStats()
            for need in sorted(weight.stack.needs() - {"inputs"}):
                if getattr(evidence, need) is None:
                    weight.note(f"fitted from its weights alone: calibration gave it no {need}")
            with torch.autocast(weight.parameter.device.type, enabled=False):
                sparsity = sparsities.get(weight.stack, 0.0)
                weight.stack.fit(weight.parameter, progress, sparsity, evidence)
                del evidence
                if not training:
                    freeze(weight)


def _waves(weights: list[AttachedWeight], *, split: bool) -> list[list[AttachedWeight]]:
    """The first wave also has all weights that need no Hessian."""
    waves: list[list[AttachedWeight]] = [[w for w in weights if "hessian" not in w.stack.needs()]]
    held = 0
    for weight in weights:
        if "hessian" in weight.stack.needs():
            size = 4 * weight.stack.layer.columns**2 * getattr(weight.sites[0][1], "groups", 1)
            if split and held and held + size > _WAVE_BYTES:
                waves.append([])
                held = 0
            waves[-1].append(weight)
            held += size
    return waves


def _refuse_non_finite(weights: list[AttachedWeight]) -> None:
    refuse(
        f'"{name}.{parameter}" holds NaN or infinity, so it can\'t be compressed.'
        for weight in weights
        if not torch.stack(weight.parameter.detach().aminmax()).isfinite().all()
        for name, _, parameter in weight.sites[:1]
    )


def set_step(model: nn.Module, step: int, total_steps: int) -> None:
    """Bring all schedules to optimizer step `step`, counted from 0. Call it before the forward."""
    if step < 0 or total_steps < 1:
        raise UserError(f"Step {step} of {total_steps} is not a point in a training run.")
    weights = _fitted(model)
    progress = min(step / total_steps, 1.0)
    _advance([w for w in weights if w.stack.progress != progress], progress, last=False)
    if _batch_norm_frozen(weights):
        _set_batch_norm(model, training=False)


def finalize(model: nn.Module) -> None:
    """End training: reach the target sparsity, stop the observers, and pack the weights."""
    weights = _fitted(model)
    _refuse_non_finite(weights)
    if _batch_norm_frozen(weights):
        _set_batch_norm(model, training=model.training)
    _advance(weights, 1.0, last=True)
    for weight in weights:
        freeze(weight)


def _fitted(model: nn.Module) -> list[AttachedWeight]:
    weights = attached(model)
    if not all(weight.stack.fitted for weight in weights):
        calibrate(model, None, training=True)
    return weights


def _advance(weights: list[AttachedWeight], progress: float, *, last: bool) -> None:
    sparsities = due_sparsities([(w.stack, w.parameter) for w in weights], progress)
    for weight in weights:
        with torch.autocast(weight.parameter.device.type, enabled=False):
            sparsity = sparsities.get(weight.stack)
            weight.stack.advance(weight.parameter, progress, sparsity, last=last)


def _batch_norm_frozen(weights: list[AttachedWeight]) -> bool:
    stacks = [weight.stack for weight in weights]
    return any(stack.codec and stack.codec.freezes_batch_norm(stack.progress) for stack in stacks)


def _set_batch_norm(model: nn.Module, *, training: bool) -> None:
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.train(training)
