"""Let a kernel take over a module's `forward`. Its class, name and hooks stay as they are."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import attrs
import torch
from torch import Tensor, nn

from runner.compression.attached.shadow import (
    RUNTIME,
    TRANSFORM,
    original_class,
    remove_hooks,
    transform_of,
)
from runner.compression.runtime.autotune import REFERENCE, Forward, Race, winner
from runner.compression.runtime.kernels import Kernel, KernelChoice
from runner.compression.runtime.modes import RuntimeMode
from runner.compression.tensor.activations import apply_input, on_values
from runner.compression.tensor.packed import PackedInput, PackedWeight
from runner.errors import UserError

_CONVERT_BACK = 'Call runner.convert(model, "default") first.'


@attrs.define(eq=False)
class ModuleRuntime:
    """What `convert` did to one module.

    Attributes:
        kernels: the chosen kernel or, under INFERENCE_AUTO, all that were built.
        reason: why there is none.
        race: under INFERENCE_AUTO, the race of these kernels and the reference.
        outer: a race of a block around the module, and what each of its winners means for it.
        replaced_forward: whether the module has been given another `forward`.
    """

    kernels: dict[str, Kernel] = attrs.field(factory=dict)
    reason: str | None = None
    race: Race | None = None
    outer: tuple[Race, dict[str, KernelChoice]] | None = None
    replaced_forward: bool = False

    def choice(self) -> KernelChoice:
        """Return the kernel that runs the module, or why none does."""
        block_choice = self._block_choice()
        if block_choice is not None:
            return block_choice
        if self.race is None:
            return KernelChoice(next(iter(self.kernels), None), self.reason)
        seconds = self.race.first
        if seconds is None:
            return KernelChoice(None, "not timed yet: the layer has not been called")
        fastest = winner(seconds)
        if fastest != REFERENCE:
            return KernelChoice(fastest)
        times = ", ".join(f"{name} {1e3 * time:.3g} ms" for name, time in seconds.items())
        return KernelChoice(None, f"no kernel was clearly faster ({times})")

    def move_codes(self, device: torch.device) -> None:
        """Move the tensors of the kernels that serve GPU mode. The others need the CPU."""
        for kernel in self.kernels.values():
            if not kernel.modes & RuntimeMode.GPU:
                continue
            for name, value in vars(kernel).items():
                if isinstance(value, Tensor | PackedWeight):
                    setattr(kernel, name, value.to(device))

    def _block_choice(self) -> KernelChoice | None:
        """Return what the race of the surrounding block decided for this module, if anything."""
        if self.outer is None:
            return None
        race, choice_by_winner = self.outer
        if not race.first:
            return None
        return choice_by_winner.get(winner(race.first))


def runtime_of(module: nn.Module) -> ModuleRuntime | None:
    """Return what `convert` did to the module, or None if it did nothing."""
    return vars(module).get(RUNTIME)


def install(module: nn.Module, runtime: ModuleRuntime, forward: Forward | None = None) -> None:
    """Store `runtime` on the module, and make `forward` its forward if one is given.

    `forward` has to apply the input transform itself. A module with a kernel refuses
    `load_state_dict`.
    """
    vars(module)[RUNTIME] = runtime
    if forward is not None:
        runtime.replaced_forward = True
        vars(module)["forward"] = forward
        _set_transform_bypassed(module, True)
    if runtime.kernels:
        module.register_load_state_dict_pre_hook(_refuse_new_weights)


def uninstall(module: nn.Module) -> None:
    """Undo `install`, and remove the `keep_unfused` hook."""
    runtime = vars(module).pop(RUNTIME)
    if runtime.replaced_forward:
        del vars(module)["forward"]
        _set_transform_bypassed(module, False)
    remove_hooks(module._forward_pre_hooks, keep_unfused)
    remove_hooks(module._load_state_dict_pre_hooks, _refuse_new_weights, _refuse_loading)


def _set_transform_bypassed(module: nn.Module, bypassed: bool) -> None:
    transform = transform_of(module)
    if transform is not None:
        transform.bypassed = bypassed


def keep_unfused(module: nn.Module, args: Any) -> None:
    """Do nothing. Without a pre-hook, `TransformerEncoderLayer` would not call its layers."""


def _refuse_new_weights(module: nn.Module, state: Any, prefix: str, *_: Any) -> None:
    """Raise before `load_state_dict` writes to a module that has a kernel."""
    _refuse_loading(state, prefix)


def _refuse_loading(state: Any, prefix: str, *_: Any) -> None:
    # Models pickled by the first release hold this function as their hook, with this signature.
    if any(key.startswith(prefix) for key in state):
        name = prefix.removesuffix(".")
        raise UserError(f'"{name}" has a kernel, which would not see new weights. {_CONVERT_BACK}')


class _NoGradient(torch.autograd.Function):
    """Lets a kernel run outside `no_grad`, but raises where a gradient would silently stop."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, run: Callable[[Tensor], Tensor], anchor: Tensor) -> Tensor:
        return run(x).detach()  # not a view, so that later layers may work in place

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise UserError(f"Kernels are for inference, and have no gradient. {_CONVERT_BACK}")


@attrs.frozen(eq=False)
class KernelCall:
    """Wraps a kernel's `run` so that it can replace the forward of a module with `parameters`."""

    run: Callable[[Tensor], Tensor]
    parameters: Sequence[Tensor]
    input: PackedInput | None = None

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """Apply the input transform, if there is one, and run the kernel."""
        (x,) = args or kwargs.values()
        if torch.jit.is_tracing() or torch.compiler.is_exporting():  # type: ignore[attr-defined, no-untyped-call]
            raise UserError(f"Kernels can't be traced or exported. {_CONVERT_BACK}")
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


def in_float32(run: Callable[[Tensor], Tensor], dtype: torch.dtype, x: Tensor) -> Tensor:
    """Run a float32 kernel in a layer of another `dtype`. Pickled models name this function."""
    if x.dtype == dtype:
        x = x.float()
    return run(x).to(dtype)


class Reference:
    """A module's own computation, input transform included, while kernels have that bypassed."""

    def __init__(self, module: nn.Module) -> None:
        # A twin that shares the parameters, because switching `bypassed` would not be thread-safe.
        self.twin = copy.copy(module)
        self.transform = copy.copy(transform_of(module))
        if self.transform is not None and self.transform.fixed.pad_value:
            # Only the shadow class pads with that value, and it asks its transform for it.
            self.twin._modules = {**module._modules, TRANSFORM: self.transform}
            return
        # Plain attributes are read faster than a shadowed weight, which pays for the race's lookup.
        self.twin.__class__ = original_class(module)
        with torch.no_grad():
            vars(self.twin).update(weight=module.weight, bias=getattr(module, "bias", None))

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        (x,) = args or kwargs.values()
        if self.transform is not None:
            x = on_values(self.transform.forward, x)
        return self.twin.forward(x)


def reference_forward(module: nn.Module) -> Forward:
    """Return the module's computation without kernels. Call this before `install`."""
    reference = Reference(module)
    if reference.transform is None:
        return reference.twin.forward
    return reference.forward


def has_own_forward(module: nn.Module) -> bool:
    """Tell whether a user's subclass or patch may compute something else than the usual layer."""
    if "forward" in vars(module):
        return True
    for cls in original_class(module).__mro__:
        is_standard = cls.__module__.startswith(("torch.nn.", "transformers.pytorch_utils"))
        defines_forward = "forward" in vars(cls) or "_conv_forward" in vars(cls)
        if defines_forward and not is_standard:
            return True
    return False
