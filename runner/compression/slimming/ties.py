"""Number the channels of a model, and collect which of them must go or stay together."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

# The number of the channel at each place along an axis.
Numbers = NDArray[np.int64]
# For each axis of a tensor. None stands for an axis whose size is fixed.
Axes = list[Numbers | None]
Mark = Literal["heads", "normalized"]

# The number of a place that can't be removed, on an axis where others can.
FIXED = -1


class ChannelTies:
    """What is known so far of the channels, which are numbered from 0.

    Attributes:
        frozen: channels that must stay, each lot with its reason, in the order of finding.
    """

    def __init__(self) -> None:
        self.count = 0
        self.frozen: list[tuple[Numbers, str]] = []
        self.marked: dict[Mark, list[Numbers]] = {"heads": [], "normalized": []}
        self._pairs = [np.empty((2, 0), dtype=np.int64)]

    def new(self, size: int) -> Numbers | None:
        """Number the places of a new axis. One of size 1 may be broadcast, so it is fixed."""
        if size < 2:
            return None
        self.count += size
        return np.arange(self.count - size, self.count)

    def freeze(self, numbers: Numbers | None, reason: str) -> None:
        if numbers is not None:
            self.frozen.append((numbers[numbers != FIXED], reason))

    def mark(self, numbers: Numbers | None, mark: Mark) -> None:
        if numbers is not None:
            self.marked[mark].append(numbers[numbers != FIXED])

    def join(self, axes: Axes, place: str) -> Numbers | None:
        """Tie axes of one size place by place, and return the numbers of the result.

        `place` names the operation, for the reason why a channel that meets a fixed one stays.
        """
        known = [numbers for numbers in axes if numbers is not None]
        if not known:
            return None
        stacked = np.stack(known)
        is_fixed = (stacked == FIXED).any(axis=0) | (len(known) < len(axes))
        if is_fixed.any():
            self.freeze(stacked[:, is_fixed], f"{place} pairs them with channels that are fixed")
        if is_fixed.all():
            return None
        free = stacked[:, ~is_fixed]
        self._pairs.append(np.stack([np.broadcast_to(free[0], free.shape), free]).reshape(2, -1))
        return np.where(is_fixed, FIXED, stacked[0])

    def join_parts(self, numbers: Numbers | None, parts: int, place: str) -> Numbers | None:
        """Tie the equal parts of an axis place by place, and return the numbers of one part."""
        if numbers is None:
            return None
        return self.join(list(numbers.reshape(parts, -1)), place)

    def units(self) -> Numbers:
        """Give each channel the number of its unit: the channels that can only go together."""
        from scipy import sparse

        first, second = np.concatenate(self._pairs, axis=1)
        links = np.ones(len(first), dtype=bool)
        graph = sparse.coo_matrix((links, (first, second)), shape=(self.count, self.count))
        _, units = sparse.csgraph.connected_components(graph, directed=False)
        return np.asarray(units, dtype=np.int64)
