"""Data sets that are held in memory."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from runner.plugin_api import NewInputs, map_tensors


@attrs.frozen(eq=False, slots=False)
class Arrays(Dataset[Any]):
    """Some `rows` of `inputs` and `targets`, so that all splits share the same tensors.

    `prepare` turns a batch of stored inputs, such as 8-bit pixels, into the model's inputs.
    """

    inputs: Tensor | dict[str, Tensor]
    targets: Tensor
    rows: Tensor = attrs.field()
    prepare: Callable[[Tensor], Tensor] | None = None

    @rows.default
    def _all_rows(self) -> Tensor:
        return torch.arange(len(self.targets))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, Tensor]:
        return first_sample(self.fetch(torch.tensor([index])))

    def fetch(self, indices: Tensor) -> tuple[Any, Tensor]:
        """Return a whole batch of inputs and targets."""
        rows = self.rows[indices]
        if isinstance(self.inputs, dict):
            return {name: values[rows] for name, values in self.inputs.items()}, self.targets[rows]
        inputs = self.inputs.index_select(0, rows)
        if self.prepare:
            inputs = self.prepare(inputs)
        return inputs, self.targets[rows]

    def take(self, indices: NDArray[np.int64]) -> "Arrays":
        return attrs.evolve(self, rows=self.rows[indices])

    def target_scale(self) -> tuple[tuple[float, ...], ...] | None:
        return target_scale(self.targets, self.rows)


def target_scale(targets: Tensor, train_rows: Tensor) -> tuple[tuple[float, ...], ...] | None:
    """Return the value of `DataInfo.target_scale`."""
    if not targets.is_floating_point():
        return None
    std, mean = torch.std_mean(targets[train_rows].flatten(1).double(), 0, correction=0)
    std = std.where(std > 0, 1)
    return tuple(zip(mean.tolist(), std.tolist(), strict=True))


def unlabelled(
    inputs: Tensor | dict[str, Tensor],
    names: list[str],
    prepare: Callable[[Tensor], Tensor] | None = None,
) -> NewInputs:
    """Wrap inputs to predict on, with zeros in place of targets."""
    samples = Arrays(inputs, torch.zeros(len(names), dtype=torch.int64), prepare=prepare)
    return NewInputs(samples=samples, names=names)


def first_sample(batch: tuple[Any, Tensor]) -> tuple[Any, Tensor]:
    """Take the inputs and the target of one sample out of a batch that `fetch` has made."""
    inputs, targets = batch
    return map_tensors(lambda values: values[0], inputs), targets[0]
