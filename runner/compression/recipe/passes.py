"""The passes over a whole model that come before the plan. Each one decides on edits."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

import torch
from torch import nn

from runner.compression.attached.edits import Edit, Edits, apply_edits
from runner.compression.attached.folding import Fold, can_fold
from runner.compression.attached.raw_weights import find_raw_weights
from runner.compression.recipe.config import OptimizationConfig
from runner.compression.tensor.batches import first_batch
from runner.compression.tensor.calls import Inputs
from runner.compression.tensor.layers import is_layer_type, layers_of, raw_candidates
from runner.errors import UserError

# Takes the model, those of its modules that a rule compresses, and batches of inputs, if any.
Pass = Callable[[nn.Module, Mapping[str, nn.Module], Iterable[Inputs] | None], Edits]


def apply_passes(
    model: nn.Module,
    config: OptimizationConfig | None,
    batches: Iterable[Inputs] | None,
    *,
    keep_float: Iterable[str] = (),
) -> Edits:
    """Edit the modules that `config` compresses; without one, any. Return what was done.

    Each pass sees the edits of those before it. The modules in `keep_float` are left alone.
    """
    done: dict[str, list[Edit]] = {}
    for find_edits in _PASSES:
        modules = _compressed_modules(model, config)
        for name in keep_float:
            modules.pop(name, None)
        edits = find_edits(model, modules, batches)
        apply_edits(model, edits)
        for name, its_edits in edits.items():
            done.setdefault(name, []).extend(its_edits)
    return done


def _compressed_modules(
    model: nn.Module, config: OptimizationConfig | None
) -> dict[str, nn.Module]:
    modules = {}
    for name, module in model.named_modules():
        with suppress(UserError):  # The plan reports rules that tie.
            if config is None or config.get_module_config(name, module):
                modules[name] = module
    return modules


def _fold_parametrizations(
    model: nn.Module, modules: Mapping[str, nn.Module], batches: Iterable[Inputs] | None
) -> Edits:
    layers = {name: module for name, module in modules.items() if is_layer_type(type(module))}
    return {name: [Fold()] for name, module in layers.items() if can_fold(module)}


def _declare_raw_weights(
    model: nn.Module, modules: Mapping[str, nn.Module], batches: Iterable[Inputs] | None
) -> Edits:
    unknown = {
        name: module
        for name, module in modules.items()
        if raw_candidates(module) and not layers_of(module)
    }
    batch = first_batch(batches) if unknown else None
    if batch is None:
        return {}
    with torch.random.fork_rng(devices=[]):
        return find_raw_weights(model, unknown, batch)


_PASSES: tuple[Pass, ...] = (_fold_parametrizations, _declare_raw_weights)
