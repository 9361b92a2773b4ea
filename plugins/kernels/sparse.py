"""Linear layers with few weights left, as compressed sparse rows."""

from typing import Any

import attrs
import torch
from torch import Tensor

from runner.plugin_api import Kernel, KernelLayer, PackedWeight

from . import native
from .checks import bias_of, check_rows, native_unsupported_reason

# An entry takes 6 bytes and a scattered load, so a denser weight is faster as it is.
_MIN_SPARSITY = 0.7
_MAX_COLUMNS = 2**16


class Sparse(Kernel):
    """Run a heavily pruned linear layer on the weights that are left.

    Attributes:
        starts: [outputs + 1]. Output n has the entries from `starts[n]` up to `starts[n + 1]`.
        indices: [entries], the column of each entry.
        values: [entries], the float32 weight of each entry.
    """

    priority = -40
    float32_only = True

    @classmethod
    def refusal(cls, layer: KernelLayer) -> str | None:
        mask = layer.packed.mask
        if layer.kind != "linear":
            return f"not for {layer.kind}s"
        if mask is None or not _is_sparse_enough(mask):
            return f"under {_MIN_SPARSITY:.0%} of the weight is pruned"
        if mask.shape[1] > _MAX_COLUMNS:
            return f"more than {_MAX_COLUMNS} inputs"
        return native_unsupported_reason(layer)

    def __init__(self, layer: KernelLayer) -> None:
        packed = layer.packed
        assert packed.mask is not None
        self.outputs, self.columns = packed.mask.shape
        rows, columns = packed.mask.nonzero(as_tuple=True)
        self.starts = torch.searchsorted(rows.contiguous(), torch.arange(self.outputs + 1))
        # C reads these as unsigned. They are int16 here, because uint16 can't be pickled.
        self.indices = columns.short().contiguous()
        self.values = packed.matrix()[rows, columns]
        self.bias = bias_of(layer)

        # `packed` needs the entries as they were stored. Where those are `values`, share them.
        self._field = "values" if packed.codes is None else "codes"
        self._kept: Tensor = getattr(packed, self._field)[rows, columns]
        if self._kept.dtype == torch.float32 and torch.equal(self._kept, self.values):
            self._kept = self.values
        self._rest = attrs.evolve(packed, codes=None, values=None, mask=None)

    def packed(self) -> PackedWeight:
        rows = torch.repeat_interleave(self.starts.diff())
        columns = self.indices.long() % _MAX_COLUMNS
        mask = torch.zeros(self.outputs, self.columns, dtype=torch.bool)
        mask[rows, columns] = True
        dense = self._kept.new_zeros(mask.shape)
        dense[rows, columns] = self._kept
        field: dict[str, Any] = {self._field: dense}
        return attrs.evolve(self._rest, **field).masked(mask)

    def forward(self, x: Tensor) -> Tensor:
        check_rows(x, self.columns)
        y = x.new_empty((*x.shape[:-1], self.outputs))
        rows = x.numel() // self.columns
        sizes = (rows, self.outputs, self.columns)
        weight = (self.starts, self.indices, self.values, self.bias)
        work = 8 * rows * len(self.values)
        native.run("sparse", x.contiguous(), y, *sizes, *weight, work=work)
        return y


def _is_sparse_enough(mask: Tensor) -> bool:
    most_entries = round((1 - _MIN_SPARSITY) * mask.numel())
    return int(mask.count_nonzero()) <= most_entries
