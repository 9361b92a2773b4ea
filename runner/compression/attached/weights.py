"""Putting compression on a model, finding it there, and taking it off."""

import logging
from collections.abc import Callable, Iterator

import attrs
from torch import nn

from runner.compression.attached.frozen import FrozenWeight
from runner.compression.attached.report import add_note
from runner.compression.attached.shadow import (
    latent,
    set_stack,
    set_transform,
    stacks_of,
    transform_of,
)
from runner.compression.attached.stack import Stack
from runner.compression.tensor.activations import InputTransform
from runner.compression.tensor.packed import PackedInput, PackedWeight
from runner.errors import UserError

log = logging.getLogger(__name__)


@attrs.frozen(eq=False)
class CompressedWeight:
    name: str
    module: nn.Module
    parameter: str
    packed: PackedWeight
    input: PackedInput | None


@attrs.define(eq=False)
class AttachedWeight:
    """A stack that is not frozen yet, with every (module name, module, parameter) it serves."""

    stack: Stack
    parameter: nn.Parameter
    sites: list[tuple[str, nn.Module, str]] = attrs.field(factory=list)

    def note(self, note: str) -> None:
        for name, module, _ in self.sites:
            log.warning("%s: %s.", name, note)
            add_note(module, note)


def attached(model: nn.Module) -> list[AttachedWeight]:
    found: dict[Stack, AttachedWeight] = {}
    for name, module in model.named_modules():
        for parameter, stack in stacks_of(module).items():
            if isinstance(stack, Stack):
                entry = found.setdefault(stack, AttachedWeight(stack, latent(module, parameter)))
                entry.sites.append((name, module, parameter))
    return list(found.values())


def freeze(weight: AttachedWeight) -> None:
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
