"""A program takes one sample. Split batches for it, and join its answers."""

import json
from collections.abc import Mapping, Sequence
from typing import Self

import attrs
import torch
from torch import Tensor

from runner.plugin_api import Inputs, as_float32, tensors


@attrs.frozen(kw_only=True)
class ProgramLayout:
    """The names of a program's tensors, and the batch axis of each; None if it has none."""

    inputs: dict[str, int | None]
    outputs: dict[str, int | None]

    def to_json(self) -> str:
        return json.dumps(attrs.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def split(self, batch: Inputs) -> list[list[Tensor]]:
        """Return the inputs of each sample. A mapping is matched by name, if it has all names."""
        if isinstance(batch, Mapping):
            has_names = all(name in batch for name in self.inputs)
            batch = [batch[name] for name in (self.inputs if has_names else batch)]
        pairs = list(zip(tensors(batch), self.inputs.values(), strict=True))
        count = max((x.shape[axis] for x, axis in pairs if axis is not None), default=1)
        return [[_sample(x, axis, row) for x, axis in pairs] for row in range(count)]

    def join(self, answers: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        joined = []
        for parts, axis in zip(zip(*answers, strict=True), self.outputs.values(), strict=True):
            joined.append(parts[0] if axis is None else torch.cat(parts, axis))
        return joined


def grown_axes(of_one: Sequence[Tensor], of_two: Sequence[Tensor]) -> list[int | None]:
    """Find the batch axis of each output, from its shapes for one sample and for two."""
    found = []
    for one, two in zip(of_one, of_two, strict=True):
        grown = [
            axis for axis in range(min(one.ndim, two.ndim)) if one.shape[axis] < two.shape[axis]
        ]
        found.append(grown[0] if grown else None)
    return found


def _sample(x: Tensor, axis: int | None, row: int) -> Tensor:
    if axis is not None:
        x = x.narrow(axis, row, 1)
    # Not `contiguous()`: ExecuTorch also reads the strides of axes of size 1.
    return as_float32(x.detach().cpu()).clone(memory_format=torch.contiguous_format)
