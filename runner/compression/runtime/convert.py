"""Switch a compressed model between runtime modes, in place."""

import copy
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from runner import registry
from runner.compression.attached.shadow import stacks_of
from runner.compression.attached.weights import (
    CompressedWeight,
    release,
    restore,
    tied_weights,
)
from runner.compression.runtime.autotune import REFERENCE, Forward, Race
from runner.compression.runtime.dispatch import (
    KernelCall,
    ModuleRuntime,
    has_own_forward,
    in_float32,
    install,
    reference_forward,
    runtime_of,
    uninstall,
)
from runner.compression.runtime.fusion import adapt_blocks
from runner.compression.runtime.kernels import (
    NO_KERNEL_REASONS,
    Kernel,
    KernelChoice,
    KernelLayer,
    overrides,
)
from runner.compression.runtime.modes import RuntimeMode, current_mode, single_mode
from runner.compression.tensor.calls import Inputs, call
from runner.compression.tensor.layers import Kind, kind_of
from runner.compression.tensor.packed import PackedWeight
from runner.compression.tensor.precision import HALF_TYPES
from runner.errors import UserError

M = TypeVar("M", bound=nn.Module)
log = logging.getLogger(__name__)
_RAW_REASON = "it is in raw mode, which can't be switched"
# By registered name, highest priority first.
_KernelClasses = dict[str, type[Kernel]]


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
            f"The model can't be converted to {mode}: {_RAW_REASON}. "
            "Compress or load it outside pause_wrapping()."
        )
    gpu = None
    if mode == RuntimeMode.GPU:
        gpu = _find_gpu(model)
    kernels = _kernels_for(mode)

    if mode in (RuntimeMode.DEFAULT, RuntimeMode.RAW):
        reset_runtime(model)
        if mode == RuntimeMode.RAW:
            _mark_raw(layers)
        return model

    # Floats that were dropped come back only for the layers that get no kernel.
    _remove_kernels(model)
    try:
        _install_kernels(model, mode, kernels, gpu)
    except BaseException:
        reset_runtime(model)
        raise
    if example is not None and mode == RuntimeMode.INFERENCE_AUTO:
        _run_once(model, example)
    return model


def reset_runtime(model: nn.Module) -> None:
    """Take all kernels out, and bring the float weights back."""
    for module in model.modules():
        for parameter, stack in stacks_of(module).items():
            # Also without a kernel here: a tied layer outside `model` may have taken the floats.
            if getattr(stack, "released", False):
                restore(module, parameter)
    _remove_kernels(model)


def _remove_kernels(model: nn.Module) -> None:
    for module in model.modules():
        if runtime_of(module):
            uninstall(module)


def apply_current_mode(model: nn.Module) -> None:
    """Put a model that was just compressed or loaded in the mode of `change_mode`."""
    if current_mode() != RuntimeMode.DEFAULT:
        convert(model, current_mode())


def kernel_report(model: nn.Module) -> dict[str, KernelChoice]:
    """Return each compressed module's kernel, or why it has none, by module name.

    Under INFERENCE_AUTO this is the winner on the module's first input.
    """
    return {
        name: _kernel_choice(module) for name, module in model.named_modules() if stacks_of(module)
    }


def _kernel_choice(module: nn.Module) -> KernelChoice:
    if _is_raw(module):
        return KernelChoice(None, _RAW_REASON)
    runtime = runtime_of(module)
    if runtime is None:
        return KernelChoice(None, "default mode uses the reference implementation")
    return runtime.choice()


def _mark_raw(layers: list[nn.Module]) -> None:
    # The mark is on the stack, so that it ends when the compression is taken off.
    for module in layers:
        for stack in stacks_of(module).values():
            stack.raw = True


def _is_raw(module: nn.Module) -> bool:
    return any(getattr(stack, "raw", False) for stack in stacks_of(module).values())


def _find_gpu(model: nn.Module) -> torch.device:
    """Return the CUDA device that the model is on, or else the current one."""
    if not torch.cuda.is_available():
        raise UserError(
            "Runtime mode gpu needs a CUDA device, and torch finds none. "
            "Use cpu or inference_auto, or install a build of torch with CUDA."
        )
    return next((p.device for p in model.parameters() if p.is_cuda), torch.device("cuda"))


def _kernels_for(mode: RuntimeMode) -> _KernelClasses:
    """Return the registered kernels that support `mode`, highest priority first."""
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


def _install_kernels(
    model: nn.Module, mode: RuntimeMode, kernels: _KernelClasses, gpu: torch.device | None
) -> None:
    """Give each compressed layer its kernel, and move the model to the device of `mode`."""
    if mode == RuntimeMode.CPU:
        model.cpu()
    kinds = _kinds_of_layers(model)
    if not kinds:
        log.info("The model has no compressed layers, so %s mode changes nothing.", mode)

    # One weight at a time, so that its codes are freed as soon as they have been repacked.
    for weights in tied_weights(model):
        _install_for_weight(weights, kinds, mode, kernels, gpu)
    if gpu is not None:
        model.to(gpu)
    adapt_blocks(model, mode)

    if mode != RuntimeMode.INFERENCE_AUTO:
        _log_missing_kernels(model, mode)


def _log_missing_kernels(model: nn.Module, mode: RuntimeMode) -> None:
    """Name each layer without a kernel. Warn if no layer computes on one, since none is faster."""
    choices = kernel_report(model)
    reasons = {name or "The model": c.reason for name, c in choices.items() if c.reason}
    for name, reason in reasons.items():
        log.info("%s has no %s kernel: %s.", name, mode, reason)
    layers = [model.get_submodule(name) for name in choices]
    computes_on_kernels = any(
        "forward" in vars(layer) for layer in layers if not isinstance(layer, nn.Embedding)
    )
    if reasons and not computes_on_kernels:
        name, reason = next(iter(reasons.items()))
        log.warning(
            "No layer runs on a %s kernel, so the model is no faster. %s: %s.", mode, name, reason
        )


def _kinds_of_layers(model: nn.Module) -> dict[nn.Module, Kind]:
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    compressed = [module for module in model.modules() if stacks_of(module)]
    return {module: kind_of(module, parents.get(module)) for module in compressed}


def _install_for_weight(
    weights: list[CompressedWeight],
    kinds: dict[nn.Module, Kind],
    mode: RuntimeMode,
    kernels: _KernelClasses,
    gpu: torch.device | None,
) -> None:
    """Give a kernel to each layer that shares one weight. Drop the floats if none needs them."""
    first = weights[0]
    packed = first.packed
    if gpu is not None:
        packed = packed.to(gpu)

    shared: dict[Any, Any] = {}
    built: list[Kernel] = []
    needs_floats = mode == RuntimeMode.INFERENCE_AUTO
    if needs_floats:
        restore(first.module, first.parameter)  # The reference of each race reads them.
    for weight in weights:
        if _is_raw(weight.module):
            needs_floats = True
            continue
        layer = KernelLayer(weight.module, kinds[weight.module], packed, weight.input, shared)
        runtime = _install_for_layer(layer, mode, kernels)
        built.extend(runtime.kernels.values())
        if not runtime.kernels:
            needs_floats = True

    if needs_floats:
        restore(first.module, first.parameter)
        return
    source = _packed_source(built, packed)
    for weight in weights:
        release(weight.module, weight.parameter, source)


def _packed_source(built: list[Kernel], packed: PackedWeight) -> Callable[[], PackedWeight]:
    """Return a function that rebuilds `packed`. It keeps the original only if no kernel can."""
    for kernel in built:
        if overrides(kernel, "packed"):
            return kernel.packed
    return partial(copy.copy, packed)


def _install_for_layer(
    layer: KernelLayer, mode: RuntimeMode, kernels: _KernelClasses
) -> ModuleRuntime:
    """Replace the layer's forward by its kernel or, under INFERENCE_AUTO, by a race of them."""
    runtime = _build_kernels(layer, mode, kernels)
    forwards = {
        name: _kernel_forward(kernel, layer)
        for name, kernel in runtime.kernels.items()
        if kernel.computes
    }
    forward = next(iter(forwards.values()), None)
    if runtime.kernels and mode == RuntimeMode.INFERENCE_AUTO:
        runtime.race = Race({REFERENCE: reference_forward(layer.module), **forwards})
        forward = runtime.race.forward
    install(layer.module, runtime, forward)
    return runtime


def _build_kernels(layer: KernelLayer, mode: RuntimeMode, kernels: _KernelClasses) -> ModuleRuntime:
    """Build the first kernel that accepts the layer or, under INFERENCE_AUTO, all that do."""
    runtime = ModuleRuntime()
    names_by_reason: dict[str, list[str]] = {}
    for name, cls in kernels.items():
        reason = _unsupported_reason(cls, layer, mode) or cls.refusal(layer)
        if reason:
            names_by_reason.setdefault(reason, []).append(name)
            continue
        runtime.kernels[name] = cls(layer)
        if mode != RuntimeMode.INFERENCE_AUTO:
            break
    if not runtime.kernels:
        runtime.reason = _join_reasons(names_by_reason, mode)
    return runtime


def _join_reasons(names_by_reason: dict[str, list[str]], mode: RuntimeMode) -> str:
    """Say why no kernel took a layer. Kernels are named only if their reasons differ."""
    if not names_by_reason:
        return f"no kernel is registered for {mode} mode"
    if len(names_by_reason) == 1:
        return next(iter(names_by_reason))
    return "; ".join(f"{', '.join(names)}: {reason}" for reason, names in names_by_reason.items())


def _kernel_forward(kernel: Kernel, layer: KernelLayer) -> Forward:
    parameters = list(layer.module.parameters())
    run: Forward = kernel.forward
    if kernel.float32_only and layer.packed.dtype in HALF_TYPES:
        run = partial(in_float32, kernel.forward, layer.packed.dtype)
    if kernel.transforms_input:
        return KernelCall(run, parameters).forward
    return KernelCall(run, parameters, layer.input).forward


def _unsupported_reason(cls: type[Kernel], layer: KernelLayer, mode: RuntimeMode) -> str | None:
    """Say why a kernel can't stand in for this layer, whatever its weight. None if it can."""
    if layer.packed.column_scale is not None and not cls.smooths:
        return "the weight is smoothed"
    if not cls.computes:
        if mode == RuntimeMode.INFERENCE_AUTO:
            return "it only stores weights"
        return None
    if layer.kind in NO_KERNEL_REASONS:
        return NO_KERNEL_REASONS[layer.kind]
    if layer.kind == "transposed convolution" or isinstance(layer.module, nn.EmbeddingBag):
        return f"kernels do not compute {type(layer.module).__name__}"
    if has_own_forward(layer.module):
        return "the module has a forward of its own"
    on_gpu = next(layer.module.parameters()).device.type != "cpu"
    if on_gpu and not cls.modes & RuntimeMode.GPU:
        return "the layer is not on the CPU"
    return None


def _run_once(model: nn.Module, example: Inputs) -> None:
    """Call the model in eval mode, then give each module its training flag back."""
    training = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            call(model.eval(), example)
    finally:
        for module, was_training in training.items():
            module.training = was_training
