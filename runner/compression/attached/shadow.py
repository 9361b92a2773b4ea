"""Make a module read a compressed weight and a transformed input.

The `Parameter` keeps its name, so state dicts and optimizers do not change. A property on a
cached subclass shadows it, so code that reads `module.weight` directly, as attention does, gets
the compressed weight too.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from runner.compression.tensor.activations import InputTransform, on_values
from runner.errors import UserError

STACK = "_stack"
TRANSFORM = "input_transform"
RUNTIME = "_runtime"


class _Shadow(nn.Module):
    """The first base of every class that `_subclass` makes."""

    _original: type[nn.Module]
    _shadowed: tuple[str, ...]

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        # Pickle can't import a class that was made at run time, so `_blank` makes it again.
        return _blank, (self._original, self._shadowed), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _add_state_dict_hook(self)  # Models pickled by the first release come without it.

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Move the codes along with the parameters. They are not buffers, so torch leaves them."""
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        for name, stack in stacks_of(self).items():
            for holder in (stack, vars(self).get(RUNTIME)):
                if holder is not None and hasattr(holder, "move_codes"):
                    holder.move_codes(latent(self, name).device)
        return self


def _add_state_dict_hook(module: nn.Module) -> None:
    """Register `_save_released_weights`, unless the module has it."""
    hooks: Any = module._state_dict_hooks
    if _save_released_weights not in hooks.values():
        handle = module.register_state_dict_post_hook(_save_released_weights)
        # It goes first, so that the user's own hooks see whole weights.
        hooks.move_to_end(handle.id, last=False)


def _save_released_weights(module: nn.Module, state: Any, prefix: str, metadata: Any) -> None:
    """Put each weight that only a kernel holds into `state`, in place of its empty parameter."""
    for name, stack in stacks_of(module).items():
        if getattr(stack, "released", False):
            state[prefix + name] = getattr(module, name)


class _ShadowConvolution(_Shadow):
    """Pads with the input transform's `pad_value` where the convolution would pad with zeros."""

    def _conv_forward(self: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        transform = active_transform(self)
        if transform is None or transform.fixed.pad_value == 0 or self.padding_mode != "zeros":
            return self._original._conv_forward(self, x, weight, bias)  # type: ignore[no-any-return]
        padded = functional.pad(
            x, self._reversed_padding_repeated_twice, value=transform.fixed.pad_value
        )
        convolve = getattr(functional, f"conv{weight.dim() - 2}d")
        return convolve(padded, weight, bias, self.stride, 0, self.dilation, self.groups)  # type: ignore[no-any-return]


class _ShadowRecurrent(_Shadow):
    """Reads the weights afresh where `LSTM`, `GRU` and `RNN` would keep a list of them.

    A kept list would go stale after an optimizer step, and hold floats that were released.
    """

    @property
    def _flat_weights(self: Any) -> list[Tensor]:
        return [getattr(self, name) for name in self._flat_weights_names]

    @_flat_weights.setter
    def _flat_weights(self, weights: list[Tensor]) -> None:
        pass

    def _update_flat_weights(self) -> None:
        pass

    def flatten_parameters(self: Any) -> None:
        # Only cuDNN gains from this, and every read of the list computes all the weights.
        if next(self.parameters()).is_cuda:
            self._original.flatten_parameters(self)


def _weight_property(name: str) -> property:
    """Make the property that asks the stack for the weight called `name`."""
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
    """Make a subclass of `cls`, with the same name, in which `names` are compressed weights."""
    base: type[_Shadow] = _Shadow
    if issubclass(cls, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        base = _ShadowConvolution
    elif issubclass(cls, nn.RNNBase):
        base = _ShadowRecurrent
    members = {"_original": cls, "_shadowed": names, "__module__": cls.__module__}
    properties = {name: _weight_property(name) for name in names}
    return type(cls.__name__, (base, cls), members | properties)


def _blank(cls: Any, names: tuple[str, ...]) -> nn.Module:
    """Create the empty instance that pickle fills. Pickled models name this function."""
    return object.__new__(_subclass(cls, names))


def original_class(module: nn.Module) -> type[nn.Module]:
    """Return the class that the module had before it was compressed."""
    if isinstance(module, _Shadow):
        return module._original
    return type(module)


def uncompiled(model: nn.Module) -> nn.Module:
    """Return the model inside a `torch.compile` wrapper, so that names lack its prefix."""
    if not isinstance(model, nn.Module):
        raise UserError(
            f"model: {model!r:.60} is not an instance of nn.Module. "
            "The calls are compress(model, config), save(model, path) and load(path, model)."
        )
    return model._modules.get("_orig_mod") or model


def stacks_of(module: nn.Module) -> dict[str, Any]:
    """Return the `Stack` or `FrozenWeight` of each of the module's own weights, by name."""
    if not isinstance(module, _Shadow):
        return {}
    return {name: module._modules[name + STACK] for name in module._shadowed}


def latent(module: nn.Module, name: str) -> nn.Parameter:
    """Return the float parameter behind a shadowed weight."""
    parameter = module._parameters[name]
    assert parameter is not None
    return parameter


def set_stack(module: nn.Module, name: str, stack: nn.Module) -> None:
    """Make the attribute `name` read as `stack.weight(parameter)`. Changes the module's class."""
    names = tuple(stacks_of(module))
    if name not in names:
        names += (name,)
    stack.train(module.training)
    module.add_module(name + STACK, stack)
    cls: Any = original_class(module)
    module.__class__ = _subclass(cls, names)
    _add_state_dict_hook(module)


def transform_of(module: nn.Module) -> InputTransform | None:
    """Return the module's input transform, if it has one."""
    transform = module._modules.get(TRANSFORM)
    if isinstance(transform, InputTransform):
        return transform
    return None


def active_transform(module: nn.Module) -> InputTransform | None:
    """Return the input transform, unless it awaits calibration or a kernel applies it."""
    transform = transform_of(module)
    if transform is None or transform.bypassed or transform.progress is None:
        return None
    return transform


def set_transform(module: nn.Module, transform: InputTransform | None) -> None:
    """Set or remove the input transform. Its hook also turns off fused paths that would skip it."""
    for key, hook in list(module._forward_pre_hooks.items()):
        if hook is _transform_input:
            del module._forward_pre_hooks[key]
            del module._forward_pre_hooks_with_kwargs[key]
            del module._modules[TRANSFORM]
    if transform is not None:
        transform.train(module.training)
        module.add_module(TRANSFORM, transform)
        module.register_forward_pre_hook(_transform_input, with_kwargs=True)


def _transform_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Apply the input transform, as a forward pre-hook. Pickled models name this function."""
    transform = active_transform(module)
    if transform is None:
        return None
    if args:
        return (on_values(transform, args[0]), *args[1:]), kwargs
    key = input_keyword(kwargs)
    return args, kwargs | {key: on_values(transform, kwargs[key])}


def input_keyword(kwargs: dict[str, Any]) -> str:
    """Name the keyword that holds a layer's input, in a call without positional arguments."""
    return next(key for key, value in kwargs.items() if isinstance(value, Tensor))


def input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return a layer's input from the arguments of its call."""
    if args:
        return args[0]
    return kwargs[input_keyword(kwargs)]


def remove_hooks(hooks: dict[int, Any], *functions: Callable[..., Any]) -> None:
    """Delete `functions` from one of a module's dicts of hooks.

    Torch removes a hook only through its handle, and pickled models hold no handles.
    """
    for key, hook in list(hooks.items()):
        function = getattr(hook, "hook", hook)  # Torch wraps the pre-hooks of load_state_dict.
        if function in functions:
            del hooks[key]


def unshadow(module: nn.Module) -> None:
    """Make the module a plain one of its original class again."""
    set_transform(module, None)
    remove_hooks(module._state_dict_hooks, _save_released_weights)
    for name in stacks_of(module):
        del module._modules[name + STACK]
    module.__class__ = original_class(module)
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()
