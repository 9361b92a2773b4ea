"""Sum the Hessians of one block's linear layers, once for each input that several of them read."""

from collections.abc import Iterator

import attrs
import torch
from torch import Tensor

from runner.compression.attached.weights import AttachedWeight

# Products are taken in strips of this many rows, which spares the lower half of each.
_STRIP = 192


@attrs.frozen(eq=False)
class _LayerInput:
    """One input as [rows, columns], and the weights that multiply it."""

    rows: Tensor
    readers: list[AttachedWeight]


class SharedHessians:
    """Holds one batch's inputs, until it is known which layers read each."""

    def __init__(self) -> None:
        self._inputs: list[_LayerInput] = []
        self._upper_halves: dict[tuple[AttachedWeight, ...], Tensor] = {}

    def observe(self, weight: AttachedWeight, x: Tensor) -> None:
        rows = x.float().reshape(-1, weight.stack.layer.columns)
        known = next((seen for seen in self._inputs if torch.equal(seen.rows, rows)), None)
        if known is None:
            self._inputs.append(_LayerInput(rows.clone(), [weight]))
        else:
            known.readers.append(weight)

    def end_batch(self) -> None:
        for seen in self._inputs:
            readers = tuple(seen.readers)
            rows = seen.rows
            columns = rows.shape[1]
            if readers not in self._upper_halves:
                self._upper_halves[readers] = rows.new_zeros(columns, columns)
            total = self._upper_halves[readers]
            with torch.autocast(rows.device.type, enabled=False):
                for start in range(0, columns, _STRIP):
                    strip = slice(start, start + _STRIP)
                    total[strip, start:].addmm_(rows[:, strip].T, rows[:, start:])
        self._inputs.clear()

    def take(self) -> Iterator[tuple[tuple[AttachedWeight, ...], Tensor]]:
        """Yield each input's readers with its Hessian, [1, columns, columns], and forget it."""
        while self._upper_halves:
            readers, upper = self._upper_halves.popitem()
            yield readers, (upper.triu() + upper.triu(1).T)[None]
