"""GPU mode: weights stay bit-packed on their device, and torch decodes them for each call."""

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from runner.plugin_api import Kernel, KernelLayer, PackedWeight, RuntimeMode

from .layout import pack_codes, pack_mask, storage_bits, unpack_codes, unpack_mask


class Unpacking(Kernel):
    """Keep any layer's weight packed, and let the module decode it on each call.

    Only one layer's floats exist at a time, which saves memory but not time.
    """

    modes = RuntimeMode.GPU
    priority = -20
    computes = False

    @classmethod
    def refusal(cls, layer: KernelLayer) -> str | None:
        if layer.packed.codes is None:
            return "the weight has no codes"
        return None

    def __init__(self, layer: KernelLayer) -> None:
        packed = layer.packed
        assert packed.codes is not None
        self.bits = storage_bits(packed.bits)
        self.columns = packed.codes.shape[1]
        self.codes = pack_codes(packed.codes, self.bits)
        self.mask = pack_mask(packed.mask)
        self._rest = attrs.evolve(packed, codes=None, mask=None)

    def packed(self) -> PackedWeight:
        return self._unpack(self._rest, slice(None))

    def _unpack(self, rest: PackedWeight, rows: Tensor | slice) -> PackedWeight:
        """Complete `rest`, a weight without codes and mask, with those of `rows`."""
        codes = unpack_codes(self.codes[rows], self.bits, self.columns)
        mask = None
        if self.mask is not None:
            mask = unpack_mask(self.mask[rows], self.columns)
        return attrs.evolve(rest, codes=codes, mask=mask)


class UnpackingRows(Unpacking):
    """Run an embedding, decoding only the rows that are looked up."""

    priority = -10
    computes = True

    @classmethod
    def refusal(cls, layer: KernelLayer) -> str | None:
        reason = super().refusal(layer)
        if reason:
            return reason
        if layer.kind != "embedding":
            return "not an embedding"
        return None

    def forward(self, x: Tensor) -> Tensor:
        rest = self._rest
        row_count = len(self.codes)
        # A real lookup, because indexing would take negative indices.
        all_rows = torch.arange(row_count, device=self.codes.device).unsqueeze(1)
        rows = functional.embedding(x, all_rows).flatten()
        if not len(rows):
            return torch.empty(*x.shape, self.columns, dtype=rest.dtype, device=x.device)
        selected = attrs.evolve(
            rest,
            shape=(len(rows), self.columns),
            scale=_select_rows(rest.scale, rows),
            zero_point=_select_rows(rest.zero_point, rows),
        )
        if rest.table is not None:
            rows_per_table = rest.table_rows or row_count
            table = rest.table[rows // rows_per_table]
            selected = attrs.evolve(selected, table=table, table_rows=1)
        vectors = self._unpack(selected, rows).dequantize()
        return vectors.view(*x.shape, self.columns)


def _select_rows(values: Tensor | None, rows: Tensor) -> Tensor | None:
    """Index scales or zero points by `rows`, unless all rows share them."""
    if values is None or len(values) == 1:
        return values
    return values[rows]
