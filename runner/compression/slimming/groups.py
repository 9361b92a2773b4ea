"""The groups of coupled channels in a model, and the shapes that other widths would give it."""

import math
from collections.abc import Mapping

import attrs
import numpy as np
from numpy.typing import NDArray

from runner.compression.attached.resizing import Resize, Shrinkage
from runner.compression.methods import GroupSize
from runner.compression.slimming.ties import FIXED, Numbers
from runner.compression.slimming.trace import Key
from runner.errors import UserError, suggest

# By the name of a group, how many of its units stay.
Widths = Mapping[str, int]


@attrs.frozen(kw_only=True, eq=False)
class Group(GroupSize):
    """Units that lie in the same tensors in the same way, so any of them can go for any other.

    Attributes:
        name: a writer. Of a free group, one that writes no other free group.
        writers: the layers whose outputs these channels are.
        readers: the layers whose inputs they are.
        frozen: why the group stays whole; None if it is free.
        units: their numbers.
    """

    name: str
    writers: tuple[str, ...]
    readers: tuple[str, ...]
    frozen: str | None
    units: Numbers = attrs.field(repr=False)


@attrs.frozen(eq=False)
class Sized:
    """A tensor or an attribute, with the units along each of its axes that can shrink.

    An attribute shrinks in proportion, so it may have another size than there are units.
    """

    shape: tuple[int, ...]
    units: dict[int, Numbers]

    def shape_with(self, stays: NDArray[np.bool_]) -> tuple[int, ...]:
        shape = list(self.shape)
        for axis, units in self.units.items():
            shape[axis] = shape[axis] * int(stays[units].sum()) // len(units)
        return tuple(shape)


@attrs.frozen(kw_only=True, eq=False)
class Channels:
    """What can be removed from a model.

    Attributes:
        positions: by layer, at how many places it applies its weight in the traced call.
        untraced: why the model can't be traced, in which case there are no groups.
    """

    groups: tuple[Group, ...] = ()
    unit_count: int = 0
    tensors: dict[Key, Sized] = attrs.field(factory=dict, repr=False)
    attributes: dict[Key, Sized] = attrs.field(factory=dict, repr=False)
    positions: dict[str, int] = attrs.field(factory=dict, repr=False)
    untraced: str | None = None

    @property
    def free(self) -> tuple[Group, ...]:
        return tuple(group for group in self.groups if group.frozen is None)

    def staying(
        self, widths: Widths, orders: Mapping[str, Numbers] | None = None
    ) -> NDArray[np.bool_]:
        """Tell by its number whether each unit stays. The first in its group's order go.

        Without `orders`, the last of each group go.
        """
        free = {group.name: group for group in self.free}
        stays = np.ones(self.unit_count + 1, dtype=bool)
        assert FIXED == -1  # It finds the extra entry at the end.
        for name, width in widths.items():
            if name not in free:
                raise UserError(f'"{name}" names no group of channels.{suggest(name, list(free))}')
            group = free[name]
            if not 1 <= width <= group.width:
                raise UserError(f'"{name}" can keep 1 to {group.width} {group.unit}, not {width}.')
            if width < group.width:
                order = group.units[::-1] if orders is None else group.units[orders[name]]
                stays[order[: group.width - width]] = False
        return stays

    def shapes(self, widths: Widths) -> dict[str, tuple[int, ...]]:
        """Return the new shape of each tensor that changes, by its key in the state dict."""
        changes = _changes(self.tensors, self.staying(widths))
        return {".".join(filter(None, key)): change.after for key, change in changes.items()}

    def macs(self, widths: Widths) -> dict[str, int]:
        """Count the multiplications of each convolution and linear layer in the traced call."""
        stays = self.staying(widths)
        return {
            layer: positions * math.prod(self.tensors[layer, "weight"].shape_with(stays))
            for layer, positions in self.positions.items()
        }

    def edits(self, widths: Widths) -> dict[str, list[Resize]]:
        """Return the edits that give the model these widths, by the name of the module."""
        stays = self.staying(widths)
        tensors = _changes(self.tensors, stays)
        attributes = _changes(self.attributes, stays)
        edits = {module: [Resize({}, {})] for module, _ in (*tensors, *attributes)}
        for (module, name), change in tensors.items():
            edits[module][0].tensors[name] = change
        for (module, name), change in attributes.items():
            edits[module][0].attributes[name] = change
        return edits

    def readers(self, widths: Widths) -> set[str]:
        """Name the layers that lose inputs at these widths."""
        narrower = [group for group in self.free if widths.get(group.name, math.inf) < group.width]
        return {reader for group in narrower for reader in group.readers}


def _changes(things: Mapping[Key, Sized], stays: NDArray[np.bool_]) -> dict[Key, Shrinkage]:
    changes = {}
    for key, thing in things.items():
        after = thing.shape_with(stays)
        if after != thing.shape:
            changes[key] = Shrinkage(thing.shape, after)
    return changes
