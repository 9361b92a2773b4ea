"""Adapt blocks of several layers to their kernels: sequences, and transformer encoder layers."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from runner.compression.attached.frozen import change_count
from runner.compression.attached.shadow import transform_of
from runner.compression.runtime.autotune import REFERENCE, Forward, Race
from runner.compression.runtime.dispatch import (
    KernelCall,
    ModuleRuntime,
    has_own_forward,
    install,
    keep_unfused,
    runtime_of,
)
from runner.compression.runtime.kernels import Fusion, Kernel, KernelChoice, overrides
from runner.compression.runtime.modes import RuntimeMode
from runner.compression.tensor.precision import half_type


def adapt_blocks(module: nn.Module, mode: RuntimeMode, inside_sequence: bool = False) -> None:
    """Fuse sequences, and make encoder layers call their kernels, from `module` down."""
    is_sequence = _is_sequence(module)
    is_outer_sequence = is_sequence and not inside_sequence
    if isinstance(module, nn.TransformerEncoderLayer):
        _adapt_encoder_layer(module, mode)
    elif is_outer_sequence and any(map(_fusing_kernels, _flatten(module))):
        install(module, ModuleRuntime(), FusedSequence(module, mode).forward)
    for child in module.children():
        if runtime_of(child) is None:
            adapt_blocks(child, mode, is_sequence)


def _adapt_encoder_layer(block: nn.TransformerEncoderLayer, mode: RuntimeMode) -> None:
    """Turn off torch's fused fast path, which skips kernels. INFERENCE_AUTO races it instead."""
    runtimes = {}
    for module in (block.linear1, block.linear2):
        runtime = runtime_of(module)
        if runtime is not None and runtime.replaced_forward:
            runtimes[module] = runtime
    if not runtimes:
        return

    has_fast_path = not has_own_forward(block) and not any(map(transform_of, runtimes))
    if mode != RuntimeMode.INFERENCE_AUTO or not has_fast_path:
        for module in runtimes:
            module.register_forward_pre_hook(keep_unfused)
        return

    fused = copy.copy(block)
    fused.training = False
    unfused = copy.copy(block)
    unfused.activation_relu_or_gelu = 0  # only the test for the fast path reads this
    race = Race({REFERENCE: fused.forward, "layers": unfused.forward})
    install(block, ModuleRuntime(), partial(_run_encoder_layer, block, unfused, race))
    lost = KernelChoice(None, "no kernel was clearly faster than torch's fused encoder layer")
    for runtime in runtimes.values():
        runtime.outer = (race, {REFERENCE: lost})


def _run_encoder_layer(
    block: nn.TransformerEncoderLayer, unfused: nn.Module, race: Race, *args: Any, **kwargs: Any
) -> Any:
    # Without the fast path both candidates call the layers, and there is nothing to choose.
    if block.training or torch.is_grad_enabled() or not block.self_attn.batch_first:
        return unfused.forward(*args, **kwargs)
    return race.forward(*args, **kwargs)


class FusedSequence:
    """An `nn.Sequential`'s forward, in which kernels fuse neighbouring modules where they can."""

    def __init__(self, sequence: nn.Module, mode: RuntimeMode) -> None:
        self.sequence = sequence
        self.mode = mode
        # The snapshots of the modules when the plan was made, and the steps to run.
        self._plan: tuple[list[Any], list[Forward]] = ([], [])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plan": ([], [])}

    def forward(self, input: Any) -> Any:
        """Run the sequence. Plan its fusions again first if any of its modules has changed."""
        # Fusions hold values derived from batch norms, which may have changed since.
        modules = list(_flatten(self.sequence))
        snapshots = [_snapshot(module) for module in modules]
        planned_for, steps = self._plan
        if snapshots != planned_for:
            steps = list(self._steps(modules))
            self._plan = (snapshots, steps)
        for step in steps:
            input = step(input)
        return input

    def _steps(self, modules: list[nn.Module]) -> Iterator[Forward]:
        """Yield calls that together run `modules`: fusions, and the modules between them."""
        while modules:
            fusable = list(takewhile(_can_be_fused, modules))
            fused = self._fuse(fusable)
            if fused is None:
                yield modules[0]
                modules = modules[1:]
            else:
                length, step = fused
                yield step
                modules = modules[length:]

    def _fuse(self, modules: list[nn.Module]) -> tuple[int, Forward] | None:
        """Return how many of the first modules a kernel fuses, and the call that replaces them."""
        kernels_by_name: dict[str, dict[nn.Module, Kernel]] = {}
        for module in modules:
            for name, kernel in _fusing_kernels(module).items():
                kernels_by_name.setdefault(name, {})[module] = kernel

        for name, kernels in kernels_by_name.items():
            first_kernel = next(iter(kernels.values()))
            fusion = first_kernel.fuse(modules, kernels)
            if not fusion:
                continue
            replaced = modules[: fusion.length]
            step = _fused_step(fusion, replaced)
            if self.mode == RuntimeMode.INFERENCE_AUTO:
                step = _race_fusion(name, step, replaced, kernels)
            return fusion.length, step
        return None


def _fused_step(fusion: Fusion, replaced: list[nn.Module]) -> Forward:
    parameters = [parameter for module in replaced for parameter in module.parameters()]
    call = KernelCall(fusion.forward, parameters)
    return partial(_run_fused, call, fusion.dim, replaced)


def _race_fusion(
    name: str, step: Forward, replaced: list[nn.Module], kernels: dict[nn.Module, Kernel]
) -> Forward:
    """Race a fused step against the modules it replaces, and let their reports follow the race."""
    race = Race({REFERENCE: partial(_run_each, replaced), name: step})
    for module in replaced:
        runtime = runtime_of(module)
        if module in kernels and runtime is not None:
            runtime.outer = (race, {name: KernelChoice(name)})
    return race.forward


def _run_each(modules: Sequence[nn.Module], x: Tensor) -> Tensor:
    for module in modules:
        x = module(x)
    return x


def _run_fused(call: KernelCall, dim: int, modules: Sequence[nn.Module], x: Tensor) -> Tensor:
    if x.dim() == dim:
        return call.forward(x)
    return _run_each(modules, x)


def _is_sequence(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) and not has_own_forward(module)


def _flatten(sequence: nn.Module) -> Iterator[nn.Module]:
    """Yield a sequence's modules in the order of their calls, with nested sequences opened."""
    # Not `children()`, which lists a module only once however often it is called.
    for module in sequence._modules.values():
        assert module is not None
        if _is_sequence(module) and not _has_hooks(module):
            yield from _flatten(module)
        else:
            yield module


def _fusing_kernels(module: nn.Module) -> dict[str, Kernel]:
    """Return those of the module's kernels that define `fuse`, by name."""
    runtime = runtime_of(module)
    # A fusion takes float32, and would skip the rounding between 16-bit layers.
    if runtime is None or half_type(module):
        return {}
    return {name: kernel for name, kernel in runtime.kernels.items() if overrides(kernel, "fuse")}


def _can_be_fused(module: nn.Module) -> bool:
    # A fusion would skip hooks, and the updates of training mode.
    return not module.training and not _has_hooks(module)


def _has_hooks(module: nn.Module) -> bool:
    """Tell whether the module has forward hooks, besides that of a bypassed input transform."""
    count = len(module._forward_pre_hooks) + len(module._forward_hooks)
    transform = transform_of(module)
    if transform is not None and transform.bypassed:
        count -= 1
    return count > 0


def _snapshot(module: nn.Module) -> list[Any]:
    """Return a value that changes whenever a fusion of the module would be out of date."""
    versions = []
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        if tensor is not None:
            versions.append((tensor.data_ptr(), change_count(tensor)))
    return [module, module.training, _has_hooks(module), versions]
