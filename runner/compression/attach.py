"""Putting compression on a model, finding it there, and taking it off."""

import logging
from collections.abc import Callable, Iterator

import attrs
import torch
from torch import nn

from ..errors import UserError
from .frozen import FrozenWeight
from .packed import PackedInput, PackedWeight
from .plan import Plan
from .report import Verdict, add_note, set_verdict
from .shadow import latent, set_stack, set_transform, stacks_of, transform_of, unshadow
from .stack import Stack
from .transforms import InputTransform

log = logging.getLogger(__name__)


@attrs.frozen(eq=False)
class CompressedWeight:
    name: str
    module: nn.Module
    parameter: str
    packed: PackedWeight
    input: PackedInput | None


@attrs.define(eq=False)
class Attached:
    """A stack that is not frozen yet, with every (module name, module, parameter) it serves."""

    stack: Stack
    parameter: nn.Parameter
    sites: list[tuple[str, nn.Module, str]] = attrs.field(factory=list)

    def note(self, note: str) -> None:
        for name, module, _ in self.sites:
            log.warning("%s: %s.", name, note)
            add_note(module, note)


def attach(model: nn.Module, plan: Plan) -> None:
    """Add the plan's stacks. The model computes as before until it is calibrated."""
    for row in plan.modules:
        verdict = Verdict(rule=row.rule, methods=row.methods, skipped=row.skipped, note=row.note)
        set_verdict(model.get_submodule(row.name), verdict)
    for target in plan.targets:
        first = target.sites[0]
        device = latent(model.get_submodule(first.module), first.parameter).device
        stack = Stack(first.layer, target.pruner, target.codec).to(device)
        for site in target.sites:
            module = model.get_submodule(site.module)
            set_stack(module, site.parameter, stack)
            transform = target.codec and target.codec.input_transform()
            if transform and not site.layer.hidden_input:
                if site.layer.kind != "convolution":
                    transform.fixed = attrs.evolve(transform.fixed, pad_value=0.0)
                set_transform(module, transform.to(device))
                stack.transforms.append(transform)


def attached(model: nn.Module) -> list[Attached]:
    found: dict[Stack, Attached] = {}
    for name, module in model.named_modules():
        for parameter, stack in stacks_of(module).items():
            if isinstance(stack, Stack):
                entry = found.setdefault(stack, Attached(stack, latent(module, parameter)))
                entry.sites.append((name, module, parameter))
    return list(found.values())


def freeze(weight: Attached) -> None:
    """Replace a fitted stack by its packed weight."""
    packed = weight.stack.pack(weight.parameter)
    if packed.mask is not None and not packed.mask.any():
        weight.note("pruning left none of its weights")
    frozen = FrozenWeight(packed, weight.parameter)
    for name, module, parameter in weight.sites:
        transform = transform_of(module)
        packed_input = transform.packed() if transform else None
        if transform and packed_input is None:
            log.warning("%s was never called in calibration, so its input stays float.", name)
            add_note(module, "input stays as it is: calibration never called the module")
        install(module, parameter, frozen, packed_input)


def install(
    module: nn.Module, parameter: str, frozen: FrozenWeight, packed_input: PackedInput | None
) -> None:
    set_stack(module, parameter, frozen)
    transform = InputTransform(packed_input) if packed_input else None
    if transform:
        transform.progress = 1.0
    set_transform(module, transform)


def compressed_weights(model: nn.Module) -> Iterator[CompressedWeight]:
    """Every compressed weight. Tied weights yield the same `PackedWeight` object."""
    found = [
        (name, module, parameter, stack)
        for name, module in model.named_modules()
        for parameter, stack in stacks_of(module).items()
    ]
    last_use = {stack: index for index, (*_, stack) in enumerate(found)}
    held: dict[FrozenWeight, PackedWeight] = {}
    for index, (name, module, parameter, stack) in enumerate(found):
        if not isinstance(stack, FrozenWeight):
            raise UserError(f'"{name}" is still being compressed. Let its training finish first.')
        packed = held.pop(stack, None) or stack.packed(latent(module, parameter))
        if last_use[stack] > index:
            held[stack] = packed
        transform = transform_of(module)
        yield CompressedWeight(
            name, module, parameter, packed, transform.fixed if transform else None
        )


def release(module: nn.Module, parameter: str, source: Callable[[], PackedWeight]) -> None:
    """Drop a frozen weight's floats and codes. `source` must be able to rebuild it."""
    stacks_of(module)[parameter].release(latent(module, parameter), source)


def restore(module: nn.Module, parameter: str) -> None:
    """Undo `release`."""
    stacks_of(module)[parameter].restore(latent(module, parameter))


def detach(model: nn.Module) -> None:
    """Leave plain modules that hold the weights as they read now, with no input transforms."""
    from .convert import reset  # It imports this module.

    reset(model)
    done: set[nn.Module] = set()
    for module in list(model.modules()):
        for name, stack in stacks_of(module).items():
            if stack not in done:
                done.add(stack)
                parameter = latent(module, name)
                with torch.no_grad():
                    parameter.data.copy_(stack.eval().weight(parameter))
        if stacks_of(module):
            unshadow(module)
        set_verdict(module, None)
