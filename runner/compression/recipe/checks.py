"""Find what is wrong with a model, or with rules that match nothing useful in it."""

from collections.abc import Iterator, Mapping

from torch import nn
from torch.nn.parameter import is_lazy

from runner.compression.recipe import rules
from runner.compression.recipe.config import OptimizationConfig
from runner.compression.tensor.layers import SUPPORTED_NAMES, raw_candidates, unsupported_reason
from runner.errors import suggest


def model_problems(model: nn.Module) -> Iterator[str]:
    """Yield the reasons why no config could compress this model."""
    for name, parameter in model.named_parameters():
        if is_lazy(parameter):
            yield f'"{name}" is lazy and has no shape yet. Run the model on one batch first.'
        elif type(parameter).__name__ == "DTensor":
            yield "The model is sharded (FSDP), which compression can't follow. Use DDP."


def unmatched_rules(model: nn.Module, config: OptimizationConfig) -> Iterator[str]:
    """Yield an error for each rule that matches no module, or none that can be compressed."""
    modules = dict(model.named_modules(remove_duplicate=False))
    yield from _unmatched_names(modules, config)
    yield from _unmatched_types(modules, config)


def _unmatched_names(modules: Mapping[str, nn.Module], config: OptimizationConfig) -> Iterator[str]:
    for pattern, rule in config.module_name_configs.items():
        path = f'{config.path}.module_name_configs: "{pattern}"'
        found = [
            module
            for name, module in modules.items()
            if rules.match_distance(pattern, name) is not None
        ]
        if not found:
            known = [name for name in modules if name]
            yield f"{path} matches no module.{suggest(pattern, known)}"
        elif rule and all(unsupported_reason(module) for module in found):
            yield (
                f"{path} matches no module that can be compressed: {_reason(found[0])}. "
                "Remove the rule, or set it to null."
            )


def _unmatched_types(modules: Mapping[str, nn.Module], config: OptimizationConfig) -> Iterator[str]:
    classes = {cls for module in modules.values() for cls in type(module).__mro__[:-1]}
    for key, rule in config.module_type_configs.items():
        path = f"{config.path}.module_type_configs.{rules.short_name(key)}"
        named_classes = tuple(cls for cls in classes if rules.names_class(key, cls))
        found = [module for module in modules.values() if isinstance(module, named_classes)]
        if not found and not rules.is_known_type(key):
            known = sorted({*SUPPORTED_NAMES, *(cls.__name__ for cls in classes)})
            yield f"{path}: no module is of this type.{suggest(key, known)}"
        elif found and rule and all(unsupported_reason(module) for module in found):
            yield f"{path}: {_reason(found[0])}. Remove the rule, or set it to null."


def _reason(module: nn.Module) -> str:
    reason = str(unsupported_reason(module))
    if raw_candidates(module):
        return f"{reason}, and no calibration batch showed a matrix of its own in use as a weight"
    return reason
