"""Run linear layers and embeddings on packed codes, with float inputs.

Embeddings are exact, and linear layers agree with the reference up to float32 rounding. Two fast
paths, for one or two input rows against affine codes, round in their own way:

- A zero point is applied once, to a group's sum (csrc/weight_only.h). The rounding error thus
  follows the group's largest input, even where that meets a weight of zero, and an infinite
  input gives NaN.
- With AVX2, codes held in 4 bits are summed as integers if the width and the group size are
  multiples of 32 (csrc/rows_avx2.h). Every 32 inputs are first rounded to 23 bits of their largest.
"""

import math
from functools import cached_property
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from runner.plugin_api import Kernel, KernelLayer, PackedWeight, UserError

from . import native
from .checks import bias_of, check_rows, native_unsupported_reason
from .layout import (
    PANEL,
    from_panels,
    from_words,
    pack_mask,
    pad_to,
    storage_bits,
    to_panels,
    to_words,
    unpack_mask,
)

# How C turns a code into a level: by subtracting a zero point, by a shuffle of a table that is
# held in a vector register, or by reading a table in memory.
AFFINE, SHUFFLE, GATHER = range(3)


def _table_bits(packed: PackedWeight) -> int:
    """Return the bits of an index into the palette. A pruned weight needs one more level: zero."""
    if packed.mask is None:
        return packed.bits
    return packed.bits + 1


def _needs_gather(packed: PackedWeight) -> bool:
    """Tell whether the tables of 16 neighbouring outputs are too much for one vector register."""
    if packed.table is None:
        return False
    if _table_bits(packed) > 4:
        return True
    if len(packed.table) == 1 or packed.table_rows is None:
        return False
    return packed.table_rows % PANEL != 0


class PanelCodes:
    """Hold a `PackedWeight` as the `Codes` of csrc/jobs.h, from which it can be rebuilt.

    Attributes:
        words: int32 [panels, words, 16], with codes of `bits` each.
        kind: AFFINE, SHUFFLE or GATHER.
        scale: [panels, groups, 16]. It is float16 if `half`, which is when that loses nothing.
        zero_point: shaped like `scale`. None for a table, or if all are `2**(bits - 1)`.
    """

    def __init__(self, packed: PackedWeight) -> None:
        assert packed.codes is not None
        self.outputs, self.columns = packed.codes.shape
        scale = packed.scale
        if scale is None:
            scale = torch.ones(1, 1, dtype=torch.float32)
        self.group_size = self.columns
        if scale.shape[1] > 1 and packed.group_size:
            self.group_size = packed.group_size
        group_shape = (self.outputs, math.ceil(self.columns / self.group_size))

        self.scale_dtype = scale.dtype
        self.half = torch.equal(scale.half().float(), scale.float())
        scale = scale.half() if self.half else scale.float()
        self.scale = to_panels(scale.expand(group_shape))

        self.zero_point: Tensor | None = None
        self.table: Tensor | None = None
        self.table_rows = packed.table_rows or self.outputs
        self.mask = pack_mask(packed.mask)
        if packed.table is None:
            codes = self._set_up_affine(packed, group_shape)
        else:
            codes = self._set_up_palette(packed)
        self.words = to_words(codes, self.bits)

        # Scales and zero points that differ by row are as large as a few codes. So the originals
        # are dropped too, and `packed` rebuilds them from the panels.
        self._dropped: list[str] = []
        if packed.scale is not None and packed.scale.shape == group_shape:
            self._dropped.append("scale")
        has_zero_points = packed.zero_point is not None and packed.zero_point.shape == group_shape
        if has_zero_points and self.zero_point is not None:
            self._dropped.append("zero_point")
        dropped: dict[str, Any] = dict.fromkeys(self._dropped)
        self._rest = attrs.evolve(packed, codes=None, mask=None, **dropped)

    @classmethod
    def of(cls, layer: KernelLayer) -> "PanelCodes":
        """Return the layer's codes, which all layers that are tied to it share."""
        if cls not in layer.shared:
            layer.shared[cls] = cls(layer.packed)
        codes: PanelCodes = layer.shared[cls]
        return codes

    def _set_up_affine(self, packed: PackedWeight, group_shape: tuple[int, int]) -> Tensor:
        """Choose how C decodes an affine weight, and return the codes to pack."""
        zero_point = packed.zero_point
        if zero_point is None:
            zero_point = torch.zeros(1, 1, dtype=torch.uint8)
        codes = packed.masked(packed.mask).codes
        assert codes is not None
        if packed.bits <= 2 and zero_point.numel() == 1:
            # C has affine codes of 4 and 8 bits only. As a table, narrower ones keep their width.
            levels = torch.arange(2**packed.bits).unsqueeze(0) - int(zero_point)
            self._set_table(levels, packed.bits, SHUFFLE)
            return codes
        self.kind = AFFINE
        self.bits = storage_bits(max(packed.bits, 4))
        middle_code = 2 ** (self.bits - 1)
        if (zero_point != middle_code).any():
            self.zero_point = to_panels(zero_point.to(torch.uint8).expand(group_shape))
        return codes

    def _set_up_palette(self, packed: PackedWeight) -> Tensor:
        """Choose how C decodes a palettized weight, and return the codes to pack."""
        assert packed.codes is not None and packed.table is not None
        kind = GATHER if _needs_gather(packed) else SHUFFLE
        self._set_table(packed.table, _table_bits(packed), kind)
        if packed.mask is None:
            return packed.codes
        # The table is padded with zeros, so the first code past the palette is a pruned weight.
        return packed.codes.masked_fill(~packed.mask, 2**packed.bits)

    def _set_table(self, table: Tensor, bits: int, kind: int) -> None:
        """Lay `table` out as [panels, 16] for SHUFFLE, or as [tables, 2**bits] for GATHER."""
        self.kind = kind
        self.bits = storage_bits(bits)
        table = functional.pad(table.float(), (0, 2**self.bits - table.shape[1]))
        if len(table) == 1:
            self.table_rows = self.outputs
        # Indexing also proves that every row has a table.
        if kind == SHUFFLE:
            first_rows = torch.arange(0, self.outputs, PANEL)
            table = table[first_rows // self.table_rows]
            # A shuffle reads four bits, of which the high ones may be the next code's.
            self.table = table.repeat(1, 16 >> self.bits)
        else:
            first_rows = torch.arange(0, self.outputs, self.table_rows)
            self.table = table[first_rows // self.table_rows].contiguous()

    def fields(self) -> tuple[native.Field, ...]:
        """Return the fields of `Codes` in csrc/jobs.h, in order."""
        return (
            self.words,
            self.outputs,
            self.columns,
            self.bits,
            self.kind,
            self.group_size,
            self.scale,
            int(self.half),
            self.zero_point,
            self.table,
            self.table_rows,
        )

    def packed(self) -> PackedWeight:
        """Rebuild the weight that this was made from."""
        parts: dict[str, Any] = {}
        for name in self._dropped:
            parts[name] = from_panels(getattr(self, name), self.outputs)
        if "scale" in parts:
            parts["scale"] = parts["scale"].to(self.scale_dtype)
        codes = from_words(self.words, self.bits, self.outputs, self.columns)
        mask = unpack_mask(self.mask, self.columns)
        return attrs.evolve(self._rest, codes=codes, **parts).masked(mask)


class WeightOnly(Kernel):
    """Run affine codes of up to 8 bits, and palettes of up to 16 entries that 16 rows share."""

    priority = -30
    float32_only = True

    @classmethod
    def refusal(cls, layer: KernelLayer) -> str | None:
        if layer.kind == "convolution":
            return "not for convolutions"
        if layer.packed.codes is None:
            return "the weight has no codes"
        return cls._table_unsupported_reason(layer.packed) or native_unsupported_reason(layer)

    @staticmethod
    def _table_unsupported_reason(packed: PackedWeight) -> str | None:
        if _needs_gather(packed):
            return "16 rows need more than 16 palette entries"
        return None

    def __init__(self, layer: KernelLayer) -> None:
        self.codes = PanelCodes.of(layer)
        # None marks an embedding. A linear layer without a bias has zeros.
        self.bias: Tensor | None = None
        if layer.kind != "embedding":
            self.bias = pad_to(bias_of(layer), PANEL)

    def packed(self) -> PackedWeight:
        return self.codes.packed()

    @cached_property
    def _linear_fields(self) -> native.FixedFields:
        # Not made in `__init__`, which models pickled by the first release do not run.
        return native.FixedFields(self.bias, *self.codes.fields())

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return self._lookup(x)
        codes = self.codes
        check_rows(x, codes.columns)
        y = x.new_empty((*x.shape[:-1], codes.outputs))
        count = x.numel()
        rows = count // codes.columns
        work = count * codes.outputs
        native.run("linear", x.contiguous(), y, rows, fixed=self._linear_fields, work=work)
        return y

    def _lookup(self, indices: Tensor) -> Tensor:
        """Decode the embedding's rows at `indices` to float32 [*indices.shape, columns]."""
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
    """Run all other palettes. Fetching each level from memory saves space but little time."""

    priority = -50

    @staticmethod
    def _table_unsupported_reason(packed: PackedWeight) -> str | None:
        if not _needs_gather(packed):
            return "not a large palette"
        if _table_bits(packed) > 8:
            return "256 levels and zero do not fit a byte"
        return None
