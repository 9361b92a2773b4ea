"""Switching a compressed model between runtime modes, in place."""

import copy
import logging
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from runner import registry
from runner.compression.attached.shadow import stacks_of
from runner.compression.attached.weights import (
    CompressedWeight,
    compressed_weights,
    release,
    restore,
)
from runner.compression.runtime.autotune import REFERENCE, Race
from runner.compression.runtime.dispatch import (
    KernelCall,
    ModuleRuntime,
    has_own_forward,
    install,
    reference_forward,
    runtime_of,
    uninstall,
)
from runner.compression.runtime.fusion import adapt_blocks
from runner.compression.runtime.kernels import Kernel, KernelChoice, KernelLayer, overrides
from runner.compression.runtime.modes import RuntimeMode, current_mode, single_mode
from runner.compression.tensor.calls import Inputs, call
from runner.compression.tensor.layers import layers_of
from runner.errors import UserError

M = TypeVar("M", bound=nn.Module)
log = logging.getLogger(__name__)
_RAW = "it is in raw mode, which can't be switched"


def convert(model: M, mode: RuntimeMode | str, *, example: Inputs | None = None) -> M:
    """Put a compressed model in `mode`, in place, and return it.

    CPU and GPU mode move it to that device, and drop the float weights of layers with a kernel.

    Args:
        example: a batch on which INFERENCE_AUTO times its candidates now, not in the first call.
    """
    mode = single_mode(mode)
    layers = [module for module in model.modules() if stacks_of(module)]
    if mode != RuntimeMode.RAW and layers and all(map(_is_raw, layers)):
        raise UserError(
            f"The model can't be converted to {mode}: {_RAW}. "
            "Compress or load it outside pause_wrapping()."
        )
    device = _gpu(model) if mode == RuntimeMode.GPU else None
    kernels = _kernels_for(mode)
    reset(model)
    if mode == RuntimeMode.RAW:
        for module in layers:
            for stack in stacks_of(module).values():
                stack.raw = True  # on the stack, so that it ends with the compression
    elif mode != RuntimeMode.DEFAULT:
        try:
            _serve(model.cpu() if mode == RuntimeMode.CPU else model, mode, kernels, device)
        except BaseException:
            reset(model)
            raise
        if example is not None and mode == RuntimeMode.INFERENCE_AUTO:
            _run_once(model, example)
    return model


def reset(model: nn.Module) -> None:
    """Take all kernels out, and bring the float weights back."""
    for module in model.modules():
        for parameter, stack in stacks_of(module).items():
            # Also without a kernel here: a tied layer outside `model` may have taken the floats.
            if getattr(stack, "released", False):
                restore(module, parameter)
        if runtime_of(module):
            uninstall(module)


def apply_current_mode(model: nn.Module) -> None:
    """Put a model that was just compressed or loaded in the mode of `change_mode`."""
    if current_mode() != RuntimeMode.DEFAULT:
        convert(model, current_mode())


def kernel_report(model: nn.Module) -> dict[str, KernelChoice]:
    """Each compressed module's kernel, or why it has none. A race reports on its first input."""
    default = ModuleRuntime(reason="default mode uses the reference implementation")
    return {
        name: KernelChoice(None, _RAW)
        if _is_raw(module)
        else (runtime_of(module) or default).choice()
        for name, module in model.named_modules()
        if stacks_of(module)
    }


def _is_raw(module: nn.Module) -> bool:
    return any(getattr(stack, "raw", False) for stack in stacks_of(module).values())


def _gpu(model: nn.Module) -> torch.device:
    if not torch.cuda.is_available():
        raise UserError(
            "Runtime mode gpu needs a CUDA device, and torch finds none. "
            "Use cpu or inference_auto, or install a build of torch with CUDA."
        )
    return next((p.device for p in model.parameters() if p.is_cuda), torch.device("cuda"))


def _kernels_for(mode: RuntimeMode) -> dict[str, type[Kernel]]:
    """The registered kernels that serve `mode`, highest priority first."""
    if mode in (RuntimeMode.RAW, RuntimeMode.DEFAULT):
        return {}
    found = {name: registry.kernels.get(name) for name in registry.kernels.names()}
    for name, cls in found.items():
        if not issubclass(cls, Kernel) or name == REFERENCE:
            raise UserError(
                f'Kernel "{name}" must subclass runner.Kernel, and not be "{REFERENCE}".'
            )
        if not RuntimeMode.is_combined_mode(cls.modes) or cls.modes == RuntimeMode.RAW:
            raise UserError(
                f'Kernel "{name}" has modes = {cls.modes}. Give a mask such as RuntimeMode.CPU; '
                "no kernel serves raw."
            )
    ranked = sorted(found, key=lambda name: -found[name].priority)
    return {name: found[name] for name in ranked if mode.is_supported_by(found[name].modes)}


def _serve(
    model: nn.Module,
    mode: RuntimeMode,
    kernels: dict[str, type[Kernel]],
    device: torch.device | None,
) -> None:
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    kinds = {m: layers_of(m, parents.get(m)) for m in model.modules() if stacks_of(m)}
    tied: dict[nn.Module, list[CompressedWeight]] = {}
    for weight in compressed_weights(model):
        tied.setdefault(stacks_of(weight.module)[weight.parameter], []).append(weight)
    if not tied:
        log.info("The model has no compressed layers, so %s mode changes nothing.", mode)
    while tied:  # popped, so that each weight's codes are freed as soon as it has been repacked
        weights = tied.pop(next(iter(tied)))
        packed = weights[0].packed.to(device) if device else weights[0].packed
        shared: dict[Any, Any] = {}
        built: list[dict[str, Kernel]] = []
        for weight in weights:
            kind = kinds[weight.module][weight.parameter].kind
            layer = KernelLayer(weight.module, kind, packed, weight.input, shared)
            built.append({} if _is_raw(weight.module) else _serve_layer(layer, mode, kernels))
        if mode != RuntimeMode.INFERENCE_AUTO and all(built):
            able = (k.packed for b in built for k in b.values() if overrides(k, "packed"))
            source = next(able, partial(copy.copy, packed))
            for weight in weights:
                release(weight.module, weight.parameter, source)
    if device:
        model.to(device)
    adapt_blocks(model, mode)
    if mode != RuntimeMode.INFERENCE_AUTO:
        for name, choice in kernel_report(model).items():
            if choice.reason:
                log.info("%s has no %s kernel: %s.", name or "The model", mode, choice.reason)


def _serve_layer(
    layer: KernelLayer, mode: RuntimeMode, kernels: dict[str, type[Kernel]]
) -> dict[str, Kernel]:
    runtime = ModuleRuntime()
    refusals: dict[str, list[str]] = {}
    for name, cls in kernels.items():
        if why := _misfit(cls, layer, mode) or cls.refusal(layer):
            refusals.setdefault(why, []).append(name)
            continue
        runtime.kernels[name] = cls(layer)
        if mode != RuntimeMode.INFERENCE_AUTO:
            break
    own = list(layer.module.parameters())
    calls = {
        name: KernelCall(
            kernel.forward, own, None if kernel.transforms_input else layer.input
        ).forward
        for name, kernel in runtime.kernels.items()
        if kernel.computes
    }
    forward = next(iter(calls.values()), None)
    if not runtime.kernels:
        reasons = [f"{', '.join(names)}: {why}" for why, names in refusals.items()]
        runtime.reason = next(iter(refusals)) if len(reasons) == 1 else "; ".join(reasons)
        runtime.reason = runtime.reason or f"no kernel is registered for {mode} mode"
    elif mode == RuntimeMode.INFERENCE_AUTO:
        runtime.race = Race({REFERENCE: reference_forward(layer.module), **calls})
        forward = runtime.race.forward
    install(layer.module, runtime, forward)
    return runtime.kernels


def _misfit(cls: type[Kernel], layer: KernelLayer, mode: RuntimeMode) -> str | None:
    """Why a kernel can't stand in for this layer, whatever its weight."""
    if not cls.computes:
        return "it only stores weights" if mode == RuntimeMode.INFERENCE_AUTO else None
    if layer.kind == "attention":
        return "attention reads this weight itself, and calls no layer"
    if layer.kind == "transposed convolution" or isinstance(layer.module, nn.EmbeddingBag):
        return f"kernels do not compute {type(layer.module).__name__}"
    if has_own_forward(layer.module):
        return "the module has a forward of its own"
    on_gpu = next(layer.module.parameters()).device.type != "cpu"
    if on_gpu and not cls.modes & RuntimeMode.GPU:
        return "the layer is not on the CPU"
    return None


def _run_once(model: nn.Module, example: Inputs) -> None:
    training = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            call(model.eval(), example)
    finally:
        for module, was_training in training.items():
            module.training = was_training
