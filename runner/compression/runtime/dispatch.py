"""How a kernel takes over a module: as its `forward`, with class, name and hooks unchanged."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import attrs
import torch
from torch import Tensor, nn

from runner.compression.attached.shadow import TRANSFORM, original_class, transform_of
from runner.compression.runtime.autotune import REFERENCE, Forward, Race, winner
from runner.compression.runtime.kernels import Kernel, KernelChoice
from runner.compression.tensor.activations import apply_input, on_values
from runner.compression.tensor.packed import PackedInput
from runner.errors import UserError

_STATE = "_runtime"
_GO_BACK = 'Call runner.convert(model, "default") first.'


@attrs.define(eq=False)
class ModuleRuntime:
    """What `convert` did to one module.

    Attributes:
        kernels: the chosen kernel or, under INFERENCE_AUTO, all that were built.
        reason: why there is none.
        outer: a race of a block around the module, and what each of its winners means for it.
    """

    kernels: dict[str, Kernel] = attrs.field(factory=dict)
    reason: str | None = None
    race: Race | None = None
    outer: tuple[Race, dict[str, KernelChoice]] | None = None
    replaced_forward: bool = False

    def choice(self) -> KernelChoice:
        if self.outer and (seconds := self.outer[0].first) and winner(seconds) in self.outer[1]:
            return self.outer[1][winner(seconds)]
        if self.race is None:
            return KernelChoice(next(iter(self.kernels), None), self.reason)
        if self.race.first is None:
            return KernelChoice(None, "not timed yet: the layer has not been called")
        if (name := winner(self.race.first)) != REFERENCE:
            return KernelChoice(name)
        times = ", ".join(f"{name} {1e3 * s:.3g} ms" for name, s in self.race.first.items())
        return KernelChoice(None, f"no kernel was clearly faster ({times})")


def runtime_of(module: nn.Module) -> ModuleRuntime | None:
    return vars(module).get(_STATE)


def install(module: nn.Module, runtime: ModuleRuntime, forward: Forward | None = None) -> None:
    vars(module)[_STATE] = runtime
    if forward is not None:
        runtime.replaced_forward = True
        vars(module)["forward"] = forward
        if transform := transform_of(module):
            transform.bypassed = True
    if runtime.kernels:
        module._register_load_state_dict_pre_hook(_refuse_loading)


def uninstall(module: nn.Module) -> None:
    if vars(module).pop(_STATE).replaced_forward:
        del vars(module)["forward"]
        if transform := transform_of(module):
            transform.bypassed = False
    for hooks in (module._forward_pre_hooks, module._load_state_dict_pre_hooks):
        for key, hook in list(hooks.items()):
            if getattr(hook, "hook", hook) in (keep_unfused, _refuse_loading):
                del hooks[key]


def keep_unfused(module: nn.Module, args: Any) -> None:
    """A pre-hook. Without one, `TransformerEncoderLayer` reads weights and calls no layer."""


def _refuse_loading(state: Any, prefix: str, *_: Any) -> None:
    if any(key.startswith(prefix) for key in state):
        raise UserError(
            f'"{prefix[:-1]}" has a kernel, which would not see new weights. {_GO_BACK}'
        )


class _NoGradient(torch.autograd.Function):
    """Running outside `no_grad` is harmless. A gradient that silently stops here is not."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, run: Callable[[Tensor], Tensor], anchor: Tensor) -> Tensor:
        return run(x).detach()  # not a view, so that later layers may work in place

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise UserError(f"Kernels are for inference, and have no gradient. {_GO_BACK}")


@attrs.frozen(eq=False)
class KernelCall:
    """A kernel's forward, made fit to stand in for that of a module with these `parameters`."""

    run: Callable[[Tensor], Tensor]
    parameters: Sequence[Tensor]
    input: PackedInput | None = None

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = args or kwargs.values()
        if torch._C._is_tracing() or torch.compiler.is_exporting():
            raise UserError(f"Kernels can't be traced or exported. {_GO_BACK}")
        if torch.compiler.is_compiling():
            # Rewritten bytecode may free a tensor while C code still holds its address.
            eager: Callable[[Tensor], Tensor] = torch.compiler.disable(self.forward)
            return eager(x)
        if x.is_nested:
            return on_values(self.forward, x)
        if self.input is not None:
            x = apply_input(self.input, x)
        if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *self.parameters)):
            # Not the parameter itself: autograd would remember its released, empty shape.
            anchor = torch.empty(0, requires_grad=True)
            return _NoGradient.apply(x, self.run, anchor)  # type: ignore[no-any-return, no-untyped-call]
        return self.run(x)


class Reference:
    """A module's own computation, input transform included, while kernels have that bypassed."""

    def __init__(self, module: nn.Module) -> None:
        # A twin that shares the parameters, because switching the flag would not be thread-safe.
        self.twin = copy.copy(module)
        self.transform = copy.copy(transform_of(module))
        if self.transform and self.transform.fixed.pad_value:
            self.twin._modules = {**module._modules, TRANSFORM: self.transform}
            return
        # Plain attributes are read faster than a shadowed weight, which pays for the race's lookup.
        self.twin.__class__ = original_class(module)
        with torch.no_grad():
            vars(self.twin).update(weight=module.weight, bias=getattr(module, "bias", None))

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        (x,) = args or kwargs.values()
        return self.twin.forward(on_values(self.transform.forward, x) if self.transform else x)


def reference_forward(module: nn.Module) -> Forward:
    reference = Reference(module)
    return reference.forward if reference.transform else reference.twin.forward


def has_own_forward(module: nn.Module) -> bool:
    """Whether a user's subclass or patch may compute something else than the standard layer."""
    return "forward" in vars(module) or any(
        {"forward", "_conv_forward"} & vars(cls).keys()
        and not cls.__module__.startswith(("torch.nn.", "transformers.pytorch_utils"))
        for cls in original_class(module).__mro__
    )
