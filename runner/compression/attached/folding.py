"""Fold `weight_norm` and its like: a tensor that is computed from others becomes a parameter."""

from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from runner.compression.attached.edits import Edit
from runner.compression.tensor.batches import evaluating

# Torch's older tools compute a tensor in a pre-hook, from those that have these suffixes.
_HOOK_SUFFIXES: dict[type, tuple[str, ...]] = {
    WeightNorm: ("_v", "_g"),
    SpectralNorm: ("_orig", "_u", "_v"),
    BasePruningMethod: ("_orig", "_mask"),
}
# The modules of torch whose state dict hooks look for the tensors that folding removes.
_STATE_HOOK_SOURCES = ("torch.nn.utils.parametrizations", "torch.nn.utils.spectral_norm")


@attrs.frozen
class Fold(Edit):
    """Replace each computed tensor of a module by a parameter with its value in eval mode.

    Torch's own `remove_*` functions write into the tensors, and into a class that the module's
    deep copies share.
    """

    name = "fold"

    def apply(self, module: nn.Module) -> None:
        if parametrize.is_parametrized(module):
            _fold_parametrizations(module)
        for key, hook in _computing_hooks(module).items():
            del module._forward_pre_hooks[key]
            _fold_hook(module, hook)
        for hooks in (module._load_state_dict_pre_hooks, module._state_dict_hooks):
            _remove_state_hooks(hooks)

    def note(self) -> str:
        return "its parametrization is folded into a plain weight"


def can_fold(module: nn.Module) -> bool:
    """Tell whether any of the module's tensors is computed in a way that `Fold` knows."""
    return parametrize.is_parametrized(module) or bool(_computing_hooks(module))


def _fold_parametrizations(module: Any) -> None:
    parametrizations = module.parametrizations
    with evaluating(parametrizations), torch.no_grad():
        values = {name: compute() for name, compute in parametrizations.items()}
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, value in values.items():
        sources = parametrizations[name]
        if sources._parameters:
            _set_parameter(module, name, value, list(sources.parameters()))
        else:
            module.register_buffer(name, value)


def _computing_hooks(module: nn.Module) -> dict[int, Any]:
    hooks = module._forward_pre_hooks.items()
    return {key: hook for key, hook in hooks if isinstance(hook, tuple(_HOOK_SUFFIXES))}


@torch.no_grad()
def _fold_hook(module: nn.Module, hook: Any) -> None:
    if isinstance(hook, BasePruningMethod):
        name = hook._tensor_name
        value = hook.apply_mask(module)
    elif isinstance(hook, SpectralNorm):
        name = hook.name
        value = hook.compute_weight(module, do_power_iteration=False)
    else:
        name = hook.name
        value = hook.compute_weight(module)

    suffixes = next(found for cls, found in _HOOK_SUFFIXES.items() if isinstance(hook, cls))
    sources = [getattr(module, name + suffix) for suffix in suffixes]
    for suffix in ("", *suffixes):
        delattr(module, name + suffix)
    _set_parameter(module, name, value, sources)


def _set_parameter(module: nn.Module, name: str, value: Tensor, sources: list[Tensor]) -> None:
    """Give the module a copy of `value`, which is trained if any of its `sources` was."""
    own_copy = value.detach().clone(memory_format=torch.contiguous_format)
    is_trained = any(source.requires_grad for source in sources)
    setattr(module, name, nn.Parameter(own_copy, requires_grad=is_trained))


def _remove_state_hooks(hooks: dict[int, Any]) -> None:
    for key, hook in list(hooks.items()):
        function = getattr(hook, "hook", hook)  # Torch wraps the pre-hooks of load_state_dict.
        if getattr(function, "__module__", None) in _STATE_HOOK_SOURCES:
            del hooks[key]
