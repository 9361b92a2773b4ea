"""Linear layers with few weights left, as compressed sparse rows."""

from typing import Any

import attrs
import torch
from torch import Tensor

from runner.plugin_api import Kernel, KernelLayer, PackedWeight

from . import native
from .checks import bias_of, check_rows, native_refusal

# An entry takes 6 bytes and a scattered load, so a denser weight is faster as it is.
_MIN_SPARSITY = 0.7
_MAX_COLUMNS = 2**16


class Sparse(Kernel):
    priority = -40

    @classmethod
    def refusal(cls, layer: KernelLayer) -> str | None:
        mask = layer.packed.mask
        if layer.kind != "linear":
            return f"not for {layer.kind}s"
        if mask is None or int(mask.count_nonzero()) > round((1 - _MIN_SPARSITY) * mask.numel()):
            return f"under {_MIN_SPARSITY:.0%} of the weight is pruned"
        if mask.shape[1] > _MAX_COLUMNS:
            return f"more than {_MAX_COLUMNS} inputs"
        return native_refusal(layer)

    def __init__(self, layer: KernelLayer) -> None:
        packed, mask = layer.packed, layer.packed.mask
        assert mask is not None
        self.outputs, self.columns = mask.shape
        rows, columns = mask.nonzero(as_tuple=True)
        self.starts = torch.searchsorted(rows.contiguous(), torch.arange(self.outputs + 1))
        self.indices = (
            columns.short().contiguous()
        )  # C reads them unsigned; uint16 can't be pickled
        self.values = packed.matrix()[rows, columns]
        self.bias = bias_of(layer)
        self._field = "values" if packed.codes is None else "codes"
        kept = getattr(packed, self._field)[rows, columns]
        same = kept.dtype == torch.float32 and torch.equal(kept, self.values)
        self._kept = self.values if same else kept
        self._rest = attrs.evolve(packed, codes=None, values=None, mask=None)

    def packed(self) -> PackedWeight:
        where = torch.repeat_interleave(self.starts.diff()), self.indices.long() % _MAX_COLUMNS
        mask = torch.zeros(self.outputs, self.columns, dtype=torch.bool)
        mask[where] = True
        dense = self._kept.new_zeros(mask.shape).index_put_(where, self._kept)
        field: dict[str, Any] = {self._field: dense}
        return attrs.evolve(self._rest, **field).masked(mask)

    def forward(self, x: Tensor) -> Tensor:
        check_rows(x, self.columns)
        y = x.new_empty((*x.shape[:-1], self.outputs))
        rows = x.numel() // self.columns
        sizes = rows, self.outputs, self.columns
        weight = self.starts, self.indices, self.values, self.bias
        work = 8 * rows * len(self.values)
        native.run("sparse", x.contiguous(), y, *sizes, *weight, work=work)
        return y
