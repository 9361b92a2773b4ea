"""Compress a model in steps: attach the methods, calibrate, train if asked, and finalize."""

import logging
import math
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
from runner.compression.calibration import Calibrator, Loss, layer_groups
from runner.compression.methods import CalibrationStats, Codec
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
from runner.compression.tuning import tune
from runner.errors import UserError, refuse

M = TypeVar("M", bound=nn.Module)
log = logging.getLogger(__name__)
# Hessians are measured for this many bytes of them at a time.
_LAYER_GROUP_BYTES = 64 * 2**20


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
) -> None:
    """Do what `compress` does, with what the caller has already.

    Args:
        stats: of this float model on these batches, for all the groups that the config slims.
        example: inputs to plan with, in place of the first batch.
    """
    watched = calibration
    if example is not None:
        watched = [example]
    elif isinstance(calibration, Iterator):
        watched, calibration = peek(calibration)
    plan = make_plan(model, config, has_calibration=calibration is not None, batches=watched)
    if config.finetune.epochs or config.finetune.from_start:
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
        calibrate(model, calibration, loss=loss)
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
        device = latent(model.get_submodule(first.module), first.parameter).device
        stack = Stack(first.layer, target.pruner, target.codec).to(device)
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
    weights = [weight for weight in attached_weights(model) if not weight.stack.fitted]
    _refuse_non_finite(weights)
    progress = 0.0 if training else 1.0
    sparsities = _due_sparsities(weights, progress)

    def fit(weight: AttachedWeight, stats: CalibrationStats) -> None:
        for need in sorted(weight.stack.needs() - {"inputs", "trial"}):
            if getattr(stats, need) is None:
                weight.note(f"fitted from its weights alone: calibration gave it no {need}")
        sparsity = sparsities.get(weight.stack, 0.0)
        with _without_autocast(weight):
            weight.stack.fit(weight.parameter, progress, sparsity, stats)
            del stats  # Frees the Hessian before packing takes memory.
            if not training:
                freeze(weight)

    if batches is None:
        for weight in _calibration_groups(weights, math.inf)[0]:
            fit(weight, CalibrationStats())
        return

    if isinstance(batches, Iterator) and any("trial" in one.stack.needs() for one in weights):
        batches = list(batches)  # Trials read them a second time.
    calibrator = Calibrator(model, batches, loss)
    # Batches that can be read only once must give all Hessians in the first pass.
    max_bytes = _LAYER_GROUP_BYTES if calibrator.repeatable else math.inf
    groups = _calibration_groups(weights, max_bytes)
    if any(weight.stack.needs() or weight.stack.transforms for weight in weights):
        calibrator.first_pass(weights, [weight for weight in groups[0] if _needs_hessian(weight)])
    tune(model, weights, batches)
    for number, layer_group in enumerate(groups):
        if number > 0:
            calibrator.measure_hessians(layer_group)
        for weight in layer_group:
            fit(weight, calibrator.pop_stats(weight))


def _calibration_groups(
    weights: list[AttachedWeight], max_bytes: float
) -> list[list[AttachedWeight]]:
    """Group the weights by pass over the data. Those that need no Hessian lead the first group."""
    with_hessian = [weight for weight in weights if _needs_hessian(weight)]
    without_hessian = [weight for weight in weights if not _needs_hessian(weight)]
    first_group, *later_groups = layer_groups(with_hessian, _hessian_bytes, max_bytes)
    return [without_hessian + first_group, *later_groups]


def _needs_hessian(weight: AttachedWeight) -> bool:
    return "hessian" in weight.stack.needs()


def _hessian_bytes(weight: AttachedWeight) -> int:
    _, module, _ = weight.sites[0]
    groups: int = getattr(module, "groups", 1)
    return 4 * weight.stack.layer.columns**2 * groups


def _refuse_non_finite(weights: list[AttachedWeight]) -> None:
    problems = []
    for weight in weights:
        extremes = torch.stack(weight.parameter.detach().aminmax())
        if not extremes.isfinite().all():
            module_name, _, parameter_name = weight.sites[0]
            name = f"{module_name}.{parameter_name}"
            problems.append(f'"{name}" holds NaN or infinity, so it can\'t be compressed.')
    refuse(problems)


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
    _refuse_non_finite(weights)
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
        with _without_autocast(weight):
            sparsity = sparsities.get(weight.stack)
            weight.stack.advance(weight.parameter, progress, sparsity, last=last)


def _due_sparsities(weights: list[AttachedWeight], progress: float) -> Mapping[Stack, float]:
    return due_sparsities([(weight.stack, weight.parameter) for weight in weights], progress)


def _without_autocast(weight: AttachedWeight) -> torch.autocast:
    return torch.autocast(weight.parameter.device.type, enabled=False)


def _batch_norm_frozen(weights: list[AttachedWeight]) -> bool:
    stacks = [weight.stack for weight in weights]
    return any(stack.codec and stack.codec.freezes_batch_norm(stack.progress) for stack in stacks)


def _set_batch_norm(model: nn.Module, *, training: bool) -> None:
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.train(training)
