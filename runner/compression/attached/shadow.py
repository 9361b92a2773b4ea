"""How a module is made to read a compressed weight and a transformed input.

The `Parameter` keeps its name, so state dicts and optimizers do not change. A property on a
cached subclass shadows it, so code that reads `module.weight` directly, as attention does, gets
the compressed weight too.
"""

from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from runner.compression.tensor.activations import InputTransform, on_values
from runner.errors import UserError

STACK = "_stack"
TRANSFORM = "input_transform"


class _Shadow(nn.Module):
    _original: type[nn.Module]
    _shadowed: tuple[str, ...]

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _blank, (self._original, self._shadowed), self.__getstate__()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, stack in stacks_of(self).items():
            if getattr(stack, "released", False):
                destination[prefix + name] = getattr(self, name)


class _ShadowConvolution(_Shadow):
    def _conv_forward(self: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        transform = active_transform(self)
        if transform is None or transform.fixed.pad_value == 0 or self.padding_mode != "zeros":
            return self._original._conv_forward(self, x, weight, bias)  # type: ignore[no-any-return]
        padded = functional.pad(
            x, self._reversed_padding_repeated_twice, value=transform.fixed.pad_value
        )
        convolve = getattr(functional, f"conv{weight.dim() - 2}d")
        return convolve(padded, weight, bias, self.stride, 0, self.dilation, self.groups)  # type: ignore[no-any-return]


def _weight_property(name: str) -> property:
    key = name + STACK

    def read(module: Any) -> Any:
        try:
            return module._modules[key].weight(module._parameters[name])
        except AttributeError as error:
            # Python would fall back on Module.__getattr__, which returns the float parameter.
            raise RuntimeError(f"The compressed {name} could not be computed.") from error

    return property(read)


@cache
def _subclass(cls: Any, names: tuple[str, ...]) -> type[nn.Module]:
    base = _ShadowConvolution if issubclass(cls, nn.Conv1d | nn.Conv2d | nn.Conv3d) else _Shadow
    members = {"_original": cls, "_shadowed": names, "__module__": cls.__module__}
    return type(cls.__name__, (base, cls), members | {n: _weight_property(n) for n in names})


def _blank(cls: Any, names: tuple[str, ...]) -> nn.Module:
    return object.__new__(_subclass(cls, names))


def original_class(module: nn.Module) -> type[nn.Module]:
    return module._original if isinstance(module, _Shadow) else type(module)


def uncompiled(model: nn.Module) -> nn.Module:
    """The model inside a `torch.compile` wrapper, whose prefix is no part of any name."""
    if not isinstance(model, nn.Module):
        raise UserError(
            f"model: {model!r:.60} is not an instance of nn.Module. "
            "The calls are compress(model, config), save(model, path) and load(path, model)."
        )
    return model._modules.get("_orig_mod") or model


def stacks_of(module: nn.Module) -> dict[str, Any]:
    """What computes each compressed weight of this one module, by parameter name."""
    names = module._shadowed if isinstance(module, _Shadow) else ()
    return {name: module._modules[name + STACK] for name in names}


def latent(module: nn.Module, name: str) -> nn.Parameter:
    """The parameter behind a shadowed weight."""
    parameter = module._parameters[name]
    assert parameter is not None
    return parameter


def set_stack(module: nn.Module, name: str, stack: nn.Module) -> None:
    """Let `stack.weight(parameter)` answer for a parameter of the module."""
    names = tuple(dict.fromkeys((*stacks_of(module), name)))
    module.add_module(name + STACK, stack.train(module.training))
    cls: Any = original_class(module)
    module.__class__ = _subclass(cls, names)


def transform_of(module: nn.Module) -> InputTransform | None:
    transform = module._modules.get(TRANSFORM)
    return transform if isinstance(transform, InputTransform) else None


def active_transform(module: nn.Module) -> InputTransform | None:
    transform = transform_of(module)
    return None if not transform or transform.bypassed or transform.progress is None else transform


def set_transform(module: nn.Module, transform: InputTransform | None) -> None:
    """Set or remove the input transform. Its hook also turns off fused paths that would skip it."""
    for key, hook in list(module._forward_pre_hooks.items()):
        if hook is _transform_input:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
            del module._modules[TRANSFORM]
    if transform is not None:
        module.add_module(TRANSFORM, transform.train(module.training))
        module.register_forward_pre_hook(_transform_input, with_kwargs=True)


def _transform_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (transform := active_transform(module)) is None:
        return None
    if args:
        return (on_values(transform, args[0]), *args[1:]), kwargs
    key = input_keyword(kwargs)
    return args, kwargs | {key: on_values(transform, kwargs[key])}


def input_keyword(kwargs: dict[str, Any]) -> str:
    """Where a layer's input is, in a call without positional arguments."""
    return next(key for key, value in kwargs.items() if isinstance(value, Tensor))


def unshadow(module: nn.Module) -> None:
    """Make the module a plain one of its original class again."""
    set_transform(module, None)
    for name in stacks_of(module):
        del module._modules[name + STACK]
    module.__class__ = original_class(module)
