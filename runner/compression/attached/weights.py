"""Find the compressed weights of a model, freeze them, and release or restore their floats."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import attrs
from torch import nn

from runner.compression.attached.frozen import FrozenWeight
from runner.compression.attached.on_disk import WeightOnDisk
from runner.compression.attached.report import add_note, set_status, status_of
from runner.compression.attached.shadow import (
    latent,
    set_stack,
    set_transform,
    stacks_of,
    transform_of,
)
from runner.compression.attached.stack import Stack
from runner.compression.tensor.activations import InputTransform, SmoothedInput
from runner.compression.tensor.on_demand import OnDemand
from runner.compression.tensor.packed import PackedInput, PackedWeight
from runner.errors import UserError

log = logging.getLogger(__name__)


class WeightUse(NamedTuple):
    """One place where a weight is used. A tied weight has several."""

    name: str  # of the module
    module: nn.Module
    parameter: str


@attrs.frozen(eq=False)
class CompressedWeight:
    """One use of a frozen weight, with its packed form and what the module does to its input."""

    name: str
    module: nn.Module
    parameter: str
    packed: PackedWeight
    input: PackedInput | None


@attrs.define(eq=False)
class AttachedWeight:
    """A stack that is not frozen yet. `sites` has each use, with the fields of `WeightUse`."""

    stack: Stack
    parameter: nn.Parameter
    sites: list[tuple[str, nn.Module, str]] = attrs.field(factory=list)

    def note(self, note: str) -> None:
        """Log a warning, and add it to the report of each module that uses the weight."""
        for name, module, _ in self.sites:
            log.warning("%s: %s.", name, note)
            add_note(module, note)

    @contextmanager
    def in_memory(self) -> Iterator[None]:
        """Read a weight that is on disk, and give its stack memory, for the length of the block."""
        on_disk = self.parameter
        if not isinstance(on_disk, OnDemand):
            yield
            return
        self.parameter = nn.Parameter(on_disk.load(), requires_grad=False)
        self.stack.allocate()
        self.stack.to(on_disk.device)
        yield
        self.parameter = on_disk
        self.stack.to("meta")


def _uses(model: nn.Module) -> list[WeightUse]:
    """List every use of a compressed weight, in the order of the model's modules."""
    return [
        WeightUse(name, module, parameter)
        for name, module in model.named_modules()
        for parameter in stacks_of(module)
    ]


def uses_by_stack(model: nn.Module) -> dict[nn.Module, list[WeightUse]]:
    """Group the uses of compressed weights by their stack, which tied weights share.

    The stacks are in the order of their first use.
    """
    groups: dict[nn.Module, list[WeightUse]] = {}
    for use in _uses(model):
        stack = stacks_of(use.module)[use.parameter]
        groups.setdefault(stack, []).append(use)
    return groups


def attached_weights(model: nn.Module) -> list[AttachedWeight]:
    """List the weights that are still being calibrated or trained. A tied one is listed once."""
    weights = []
    for stack, uses in uses_by_stack(model).items():
        if isinstance(stack, Stack):
            parameter = latent(uses[0].module, uses[0].parameter)
            weights.append(AttachedWeight(stack, parameter, list(uses)))
    return weights


def freeze(weight: AttachedWeight) -> None:
    """Replace a fitted stack by its packed weight, and overwrite the parameter to match."""
    packed = weight.stack.pack(weight.parameter)
    if packed.mask is not None and not packed.mask.any():
        weight.note("pruning left none of its weights")
    frozen = hold(packed, weight.sites)
    for name, module, parameter in weight.sites:
        if weight.stack.codec:
            choice = weight.stack.codec.choice(weight.stack)
            set_status(module, attrs.evolve(status_of(module), choice=choice))
        transform = transform_of(module)
        packed_input = None
        if transform is not None and not transform.stays_float():
            packed_input = transform.packed()
            if packed_input is None:
                log.warning("%s was never called in calibration, so its input stays float.", name)
                add_note(module, "input stays as it is: calibration never called the module")
        install(module, parameter, frozen, packed_input)


def hold(packed: PackedWeight, uses: Sequence[tuple[str, nn.Module, str]]) -> FrozenWeight:
    """Give the parameter of these uses the values of `packed`. One that is on disk stays there."""
    _, first_module, first_name = uses[0]
    parameter = latent(first_module, first_name)
    packed = attrs.evolve(packed.to(parameter.device), dtype=parameter.dtype)
    if not isinstance(parameter, OnDemand):
        return FrozenWeight(packed, parameter)
    assert parameter.spool is not None
    frozen = WeightOnDisk(packed, parameter.spool)
    replacement = parameter.with_source(frozen.values)
    for _, module, name in uses:
        module._parameters[name] = replacement
    return frozen


def install(
    module: nn.Module, parameter: str, frozen: FrozenWeight, packed_input: PackedInput | None
) -> None:
    """Make the module read `frozen` for this parameter, and apply `packed_input` to its input."""
    set_stack(module, parameter, frozen)
    transform = None
    if packed_input is not None:
        transform = InputTransform(packed_input)
        if frozen.column_scale is not None:
            transform = SmoothedInput(packed_input, frozen.column_scale)
        transform.progress = 1.0
    set_transform(module, transform)


def tied_weights(model: nn.Module) -> Iterator[list[CompressedWeight]]:
    """Yield each frozen weight as the list of its uses, which share one `PackedWeight` object.

    A weight is unpacked only when its turn comes. Raise if any weight is not frozen yet.
    """
    frozen = []
    for stack, uses in uses_by_stack(model).items():
        if not isinstance(stack, FrozenWeight):
            name = uses[0].name
            raise UserError(f'"{name}" is still being compressed. Let its training finish first.')
        frozen.append((stack, uses))
    for stack, uses in frozen:
        packed = stack.packed(latent(uses[0].module, uses[0].parameter))
        yield [CompressedWeight(*use, packed, _packed_input(use.module)) for use in uses]


def compressed_weights(model: nn.Module) -> Iterator[CompressedWeight]:
    """Yield the uses that `tied_weights` finds one by one, in the order of the model's modules."""
    groups = tied_weights(model)
    waiting: dict[tuple[str, str], CompressedWeight] = {}
    for name, _, parameter in _uses(model):
        if (name, parameter) not in waiting:
            # This is a weight's first use, so its group is the next one.
            waiting.update({(weight.name, weight.parameter): weight for weight in next(groups)})
        yield waiting.pop((name, parameter))


def _packed_input(module: nn.Module) -> PackedInput | None:
    transform = transform_of(module)
    if transform is None:
        return None
    return transform.fixed


def release(module: nn.Module, parameter: str, source: Callable[[], PackedWeight]) -> None:
    """Drop a frozen weight's floats and codes. `source` must be able to rebuild it."""
    stacks_of(module)[parameter].release(latent(module, parameter), source)


def restore(module: nn.Module, parameter: str) -> None:
    """Undo `release`."""
    stacks_of(module)[parameter].restore(latent(module, parameter))
