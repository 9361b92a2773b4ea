"""GPU mode: weights stay bit-packed on their device, and torch decodes them for each call."""

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from runner.plugin_api import Kernel, KernelLayer, PackedWeight, RuntimeMode

from .layout import pack_codes, storage_bits, unpack_codes


class Unpacking(Kernel):
    """Any layer. Only one layer's floats exist at a time, which saves memory but not time."""

    modes = RuntimeMode.GPU
    priority = -20
    computes = False

    @classmethod
    def refusal(cls, layer: KernelLayer) -> str | None:
        return "the weight has no codes" if layer.packed.codes is None else None

    def __init__(self, layer: KernelLayer) -> None:
        packed = layer.packed
        assert packed.codes is not None
        self.bits, self.columns = storage_bits(packed.bits), packed.codes.shape[1]
        self.codes = pack_codes(packed.codes, self.bits)
        self.mask = None if packed.mask is None else pack_codes(packed.mask, 1)
        self._rest = attrs.evolve(packed, codes=None, mask=None)

    def packed(self) -> PackedWeight:
        return self._unpack(self._rest, slice(None))

    def _unpack(self, rest: PackedWeight, rows: Tensor | slice) -> PackedWeight:
        codes = unpack_codes(self.codes[rows], self.bits, self.columns)
        mask = None if self.mask is None else unpack_codes(self.mask[rows], 1, self.columns).bool()
        return attrs.evolve(rest, codes=codes, mask=mask)


class UnpackingRows(Unpacking):
    """An embedding, of which only the rows that are asked for are decoded."""

    priority = -10
    computes = True

    @classmethod
    def refusal(cls, layer: KernelLayer) -> str | None:
        return super().refusal(layer) or (None if layer.kind == "embedding" else "not an embedding")

    def forward(self, x: Tensor) -> Tensor:
        rest, count = self._rest, len(self.codes)
        # A real lookup, because indexing would take negative indices.
        every = torch.arange(count, device=self.codes.device).unsqueeze(1)
        rows = functional.embedding(x, every).flatten()
        if not len(rows):
            return torch.empty(*x.shape, self.columns, dtype=rest.dtype, device=x.device)
        picked = attrs.evolve(
            rest,
            shape=(len(rows), self.columns),
            scale=_pick(rest.scale, rows),
            zero_point=_pick(rest.zero_point, rows),
        )
        if rest.table is not None:
            table = rest.table[rows // (rest.table_rows or count)]
            picked = attrs.evolve(picked, table=table, table_rows=1)
        return self._unpack(picked, rows).dequantize().view(*x.shape, self.columns)


def _pick(per_row: Tensor | None, rows: Tensor) -> Tensor | None:
    return per_row if per_row is None or len(per_row) == 1 else per_row[rows]
