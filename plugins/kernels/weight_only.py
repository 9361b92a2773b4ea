"""Linear layers and embeddings on packed codes, with float inputs."""

import math
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from runner.plugin_api import Kernel, KernelLayer, PackedWeight, UserError

from . import native
from .checks import bias_of, check_rows, native_refusal
from .layout import (
    PANEL,
    from_panels,
    from_words,
    pack_codes,
    pad_to,
    storage_bits,
    to_panels,
    to_words,
    unpack_codes,
)

AFFINE, SHUFFLE, GATHER = range(3)


def _table_bits(packed: PackedWeight) -> int:
    """A pruned weight needs one more level than its palette has: zero."""
    return packed.bits + (packed.mask is not None)


def _needs_gather(packed: PackedWeight) -> bool:
    """Whether the tables of 16 neighbouring outputs do not fit one vector register."""
    if packed.table is None:
        return False
    one_a_panel = len(packed.table) == 1 or (packed.table_rows or 0) % PANEL == 0
    return _table_bits(packed) > 4 or not one_a_panel


class PanelCodes:
    """A `PackedWeight` as the `Codes` of csrc/jobs.h, from which it can be rebuilt."""

    def __init__(self, packed: PackedWeight) -> None:
        assert packed.codes is not None
        self.outputs, self.columns = packed.codes.shape
        scale = torch.ones(1, 1, dtype=torch.float32) if packed.scale is None else packed.scale
        grouped = scale.shape[1] > 1 and packed.group_size
        self.group_size = grouped or self.columns
        per_group = (self.outputs, math.ceil(self.columns / self.group_size))
        self.scale_dtype = scale.dtype
        self.half = torch.equal(scale.half().float(), scale.float())
        self.scale = to_panels((scale.half() if self.half else scale.float()).expand(per_group))
        self.zero_point: Tensor | None = None
        self.table: Tensor | None = None
        self.table_rows = packed.table_rows or self.outputs
        self.mask = None if packed.mask is None else pack_codes(packed.mask, 1)
        codes = self._affine(packed, per_group) if packed.table is None else self._palette(packed)
        self.words = to_words(codes, self.bits)
        # Scales and zero points that differ by row are as large as a few codes, so they go too.
        self._dropped = [
            name
            for name, kept in (("scale", self.scale), ("zero_point", self.zero_point))
            if kept is not None and getattr(getattr(packed, name), "shape", None) == per_group
        ]
        dropped: dict[str, Any] = dict.fromkeys(self._dropped)
        self._rest = attrs.evolve(packed, codes=None, mask=None, **dropped)

    def _affine(self, packed: PackedWeight, per_group: tuple[int, int]) -> Tensor:
        zero = packed.zero_point
        zero = torch.zeros(1, 1, dtype=torch.uint8) if zero is None else zero
        codes, bits = packed.masked(packed.mask).codes, packed.bits
        assert codes is not None
        if bits <= 2 and zero.numel() == 1:
            self._set_table(torch.arange(2**bits).unsqueeze(0) - int(zero), bits, SHUFFLE)
            return codes
        self.kind, self.bits = AFFINE, storage_bits(max(bits, 4))
        if (zero != 2 ** (self.bits - 1)).any():
            self.zero_point = to_panels(zero.to(torch.uint8).expand(per_group))
        return codes

    def _palette(self, packed: PackedWeight) -> Tensor:
        assert packed.codes is not None and packed.table is not None
        kind = GATHER if _needs_gather(packed) else SHUFFLE
        self._set_table(packed.table, _table_bits(packed), kind)
        if packed.mask is None:
            return packed.codes
        return packed.codes.masked_fill(~packed.mask, 2**packed.bits)

    def _set_table(self, table: Tensor, bits: int, kind: int) -> None:
        self.kind, self.bits = kind, storage_bits(bits)
        table = functional.pad(table.float(), (0, 2**self.bits - table.shape[1]))
        if len(table) == 1:
            self.table_rows = self.outputs
        # Indexing also proves that every row has a table.
        rows = torch.arange(0, self.outputs, PANEL if kind == SHUFFLE else self.table_rows)
        table = table[rows // self.table_rows]
        # A shuffle reads four bits, of which the high ones may be the next code's.
        self.table = table.repeat(1, 16 >> self.bits) if kind == SHUFFLE else table.contiguous()

    def fields(self) -> tuple[native.Field, ...]:
        sizes = self.outputs, self.columns, self.bits, self.kind, self.group_size
        levels = self.zero_point, self.table, self.table_rows
        return self.words, *sizes, self.scale, int(self.half), *levels

    def packed(self) -> PackedWeight:
        codes = from_words(self.words, self.bits, self.outputs, self.columns)
        mask = None if self.mask is None else unpack_codes(self.mask, 1, self.columns).bool()
        back = {name: from_panels(getattr(self, name), self.outputs) for name in self._dropped}
        if "scale" in back:
            back["scale"] = back["scale"].to(self.scale_dtype)
        return attrs.evolve(self._rest, codes=codes, **back).masked(mask)  # type: ignore[arg-type]


class WeightOnly(Kernel):
    """Affine codes of up to 8 bits, and palettes of up to 16 entries that 16 rows share."""

    priority = -30

    @classmethod
    def refusal(cls, layer: KernelLayer) -> str | None:
        if layer.kind == "convolution":
            return "not for convolutions"
        if layer.packed.codes is None:
            return "the weight has no codes"
        return cls._table_refusal(layer.packed) or native_refusal(layer)

    @staticmethod
    def _table_refusal(packed: PackedWeight) -> str | None:
        return "16 rows need more than 16 palette entries" if _needs_gather(packed) else None

    def __init__(self, layer: KernelLayer) -> None:
        if PanelCodes not in layer.shared:
            layer.shared[PanelCodes] = PanelCodes(layer.packed)
        self.codes: PanelCodes = layer.shared[PanelCodes]
        self.bias = None if layer.kind == "embedding" else pad_to(bias_of(layer), PANEL)

    def packed(self) -> PackedWeight:
        return self.codes.packed()

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return self._lookup(x)
        codes = self.codes
        check_rows(x, codes.columns)
        y = x.new_empty((*x.shape[:-1], codes.outputs))
        rows, work = x.numel() // codes.columns, x.numel() * codes.outputs
        native.run("linear", x.contiguous(), y, rows, self.bias, *codes.fields(), work=work)
        return y

    def _lookup(self, indices: Tensor) -> Tensor:
        codes = self.codes
        if indices.dtype not in (torch.int32, torch.int64) or not indices.is_cpu:
            raise UserError(
                "An embedding's CPU kernel takes int32 or int64 indices on the CPU, "
                f"but got {indices.dtype} on {indices.device}."
            )
        indices = indices.long().contiguous()
        if indices.numel():
            low, high = map(int, indices.aminmax())
            if low < 0 or high >= codes.outputs:
                wrong = low if low < 0 else high
                raise IndexError(f"Index {wrong} is outside an embedding of {codes.outputs} rows.")
        y = indices.new_empty((*indices.shape, codes.columns), dtype=torch.float32)
        native.run("lookup", indices, y, indices.numel(), *codes.fields(), work=16 * y.numel())
        return y


class PaletteGather(WeightOnly):
    """All other palettes. Each level is fetched from memory, which saves space but little time."""

    priority = -50

    @staticmethod
    def _table_refusal(packed: PackedWeight) -> str | None:
        if not _needs_gather(packed):
            return "not a large palette"
        return "256 levels and zero do not fit a byte" if _table_bits(packed) > 8 else None
