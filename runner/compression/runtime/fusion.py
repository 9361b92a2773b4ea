"""Modules that hold several layers, and must know of their kernels."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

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
from runner.compression.runtime.kernels import Kernel, KernelChoice, overrides
from runner.compression.runtime.modes import RuntimeMode


def adapt_blocks(module: nn.Module, mode: RuntimeMode, inside_sequence: bool = False) -> None:
    """Fuse sequences, and make encoder layers call their kernels, from `module` down."""
    sequence = _is_sequence(module)
    if isinstance(module, nn.TransformerEncoderLayer):
        _adapt_encoder_layer(module, mode)
    elif sequence and not inside_sequence and any(map(_fusing_kernels, _walk(module))):
        install(module, ModuleRuntime(), FusedSequence(module, mode).forward)
    for child in module.children():
        if runtime_of(child) is None:
            adapt_blocks(child, mode, sequence)


def _adapt_encoder_layer(block: nn.TransformerEncoderLayer, mode: RuntimeMode) -> None:
    served = {
        module: runtime
        for module in (block.linear1, block.linear2)
        if (runtime := runtime_of(module)) and runtime.replaced_forward
    }
    has_fast_path = not has_own_forward(block) and not any(map(transform_of, served))
    if served and mode == RuntimeMode.INFERENCE_AUTO and has_fast_path:
        fused, unfused = copy.copy(block), copy.copy(block)
        fused.training = False
        unfused.activation_relu_or_gelu = 0  # only the test for the fast path reads this
        race = Race({REFERENCE: fused.forward, "layers": unfused.forward})
        install(block, ModuleRuntime(), partial(_run_encoder_layer, block, unfused, race))
        lost = KernelChoice(None, "no kernel was clearly faster than torch's fused encoder layer")
        for runtime in served.values():
            runtime.outer = race, {REFERENCE: lost}
    else:
        for module in served:
            module.register_forward_pre_hook(keep_unfused)


def _run_encoder_layer(
    block: nn.TransformerEncoderLayer, unfused: nn.Module, race: Race, *args: Any, **kwargs: Any
) -> Any:
    # Without the fast path both candidates call the layers, and there is nothing to choose.
    slow = block.training or torch.is_grad_enabled() or not block.self_attn.batch_first
    return (unfused if slow else race).forward(*args, **kwargs)


class FusedSequence:
    """An `nn.Sequential`'s forward, with the runs of modules that kernels can fuse."""

    def __init__(self, sequence: nn.Module, mode: RuntimeMode) -> None:
        self.sequence, self.mode = sequence, mode
        self._plan: tuple[list[Any], list[Forward]] = [], []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plan": ([], [])}

    def forward(self, input: Any) -> Any:
        # Fusions hold values derived from batch norms, which may have changed since.
        modules = list(_walk(self.sequence))
        stamp = [_stamp(module) for module in modules]
        if stamp != self._plan[0]:
            self._plan = stamp, list(self._steps(modules))
        for step in self._plan[1]:
            input = step(input)
        return input

    def _steps(self, modules: list[nn.Module]) -> Iterator[Forward]:
        while modules:
            # A fusion would skip hooks, and the updates of training mode.
            stop = next((i for i, m in enumerate(modules) if m.training or _hooked(m)), None)
            length, step = self._fuse(modules[:stop]) or (1, modules[0])
            yield step
            modules = modules[length:]

    def _fuse(self, modules: list[nn.Module]) -> tuple[int, Forward] | None:
        by_name: dict[str, dict[nn.Module, Kernel]] = {}
        for module in modules:
            for name, kernel in _fusing_kernels(module).items():
                by_name.setdefault(name, {})[module] = kernel
        for name, kernels in by_name.items():
            if fusion := next(iter(kernels.values())).fuse(modules, kernels):
                replaced = modules[: fusion.length]
                call = KernelCall(fusion.forward, [p for m in replaced for p in m.parameters()])
                step = partial(_run_fused, call, fusion.dim, replaced)
                if self.mode != RuntimeMode.INFERENCE_AUTO:
                    return fusion.length, step
                race = Race({REFERENCE: partial(_run_each, replaced), name: step})
                for module in kernels.keys() & replaced:
                    if runtime := runtime_of(module):
                        runtime.outer = race, {name: KernelChoice(name)}
                return fusion.length, race.forward
        return None


def _run_each(modules: Sequence[nn.Module], x: Tensor) -> Tensor:
    for module in modules:
        x = module(x)
    return x


def _run_fused(call: KernelCall, dim: int, modules: Sequence[nn.Module], x: Tensor) -> Tensor:
    return call.forward(x) if x.dim() == dim else _run_each(modules, x)


def _is_sequence(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) and not has_own_forward(module)


def _walk(sequence: nn.Module) -> Iterator[nn.Module]:
    """A sequence's modules in the order of their calls, with nested sequences opened."""
    for module in sequence._modules.values():
        assert module is not None
        if isinstance(module, nn.Sequential) and _is_sequence(module) and not _hooked(module):
            yield from _walk(module)
        else:
            yield module


def _fusing_kernels(module: nn.Module) -> dict[str, Kernel]:
    runtime = runtime_of(module)
    kernels = runtime.kernels if runtime else {}
    return {name: kernel for name, kernel in kernels.items() if overrides(kernel, "fuse")}


def _hooked(module: nn.Module) -> bool:
    transform = transform_of(module)
    ours = int(transform is not None and transform.bypassed)
    return len(module._forward_pre_hooks) + len(module._forward_hooks) > ours


def _stamp(module: nn.Module) -> list[Any]:
    tensors = (*module._parameters.values(), *module._buffers.values())
    versions = [(t.data_ptr(), t.is_inference() or t._version) for t in tensors if t is not None]
    return [module, module.training, _hooked(module), versions]
