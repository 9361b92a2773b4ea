"""A packed weight as the signed integers that XNNPACK multiplies with, and where they fit."""

from typing import Self

import attrs
import torch
from torch import Tensor

from runner.plugin_api import Layer, PackedInput, PackedWeight, per_column

# XNNPACK's blocks of 4-bit weights have a multiple of this many columns.
BLOCK = 32
_AS_FLOAT = "it is stored as float32, as "


@attrs.frozen(kw_only=True, eq=False)
class Levels:
    """A weight's matrix as `(values + shift) * scale`, before any column scale.

    Attributes:
        values: int8 [rows, columns].
        scale: float32 [rows, groups], not negative.
        shift: float32 [rows, groups], for zero points that leave the levels too wide for `bits`.
        bits: 4 if all values are in -8 to 7, else 8.
    """

    values: Tensor
    scale: Tensor
    shift: Tensor | None
    group_size: int | None
    bits: int

    @classmethod
    def of(cls, packed: PackedWeight) -> Self:
        """Read a weight for which `has_levels` holds."""
        levels = attrs.evolve(packed, scale=None, column_scale=None).matrix()
        rows, columns = levels.shape
        scale = torch.ones(1, 1) if packed.scale is None else packed.scale.float()
        scale = scale.expand(rows, -1).contiguous()
        bits = _bits(packed)

        shift = None
        if _needs_shift(packed):
            shift = torch.full_like(scale, 2 ** (bits - 1))
            if packed.zero_point is not None:
                shift -= packed.zero_point.float()
            levels -= per_column(shift, packed.group_size, columns)
        return cls(
            values=levels.to(torch.int8),
            scale=scale,
            shift=shift,
            group_size=packed.group_size if _has_groups(packed) else None,
            bits=bits,
        )


def has_levels(packed: PackedWeight) -> bool:
    """Whether the weight is whole numbers of 8 bits, times scales that are not negative."""
    if packed.codes is None:
        return False
    if packed.scale is not None and bool((packed.scale < 0).any()):
        return False
    if packed.table is None:
        return True
    table = packed.table.float()
    return torch.equal(table, table.round().clamp(-128, 127))


def _has_groups(packed: PackedWeight) -> bool:
    return packed.scale is not None and packed.scale.shape[1] > 1


def _bits(packed: PackedWeight) -> int:
    if packed.table is None:
        return 4 if packed.bits <= 4 else 8
    return 4 if -8 <= float(packed.table.min()) <= float(packed.table.max()) <= 7 else 8


def _needs_shift(packed: PackedWeight) -> bool:
    """Whether some code, less its zero point, could fall outside the signed range of `_bits`."""
    if packed.table is not None or packed.bits < _bits(packed):
        return False
    return packed.zero_point is None or bool((packed.zero_point != 2 ** (packed.bits - 1)).any())


def float_reason(kind: str, packed: PackedWeight, packed_input: PackedInput | None) -> str | None:
    """Say why the file holds a layer of this `Layer.kind` as decoded floats, or return None."""
    if packed.codes is None:
        if packed.mask is None:
            return f"{_AS_FLOAT}the recipe leaves it in floats"
        return f"{_AS_FLOAT}XNNPACK has no sparse weights"
    if not has_levels(packed):
        return f"{_AS_FLOAT}XNNPACK has no palettes"
    if kind == "embedding":
        return None
    if kind in ("linear", "attention"):
        is_blocked = _bits(packed) == 4 and (packed.group_size or 0) % BLOCK == 0
        if _has_groups(packed) and not is_blocked:
            return f"{_AS_FLOAT}XNNPACK's groups have 4 bits and a multiple of {BLOCK} columns"
        return None
    if "convolution" not in kind:
        return f"{_AS_FLOAT}XNNPACK has no integer kernel for this kind of layer"
    if _has_groups(packed) or (_bits(packed) == 8 and _needs_shift(packed)):
        return f"{_AS_FLOAT}XNNPACK's convolutions take one symmetric scale for each channel"
    if packed_input is None or packed_input.kind != "static":
        return f"{_AS_FLOAT}XNNPACK's integer convolutions need static 8-bit inputs"
    if kind == "transposed convolution" and len(packed.shape) != 4:
        return f"{_AS_FLOAT}XNNPACK's transposed convolutions have two dimensions"
    return None


def inexact_reason(
    layer: Layer, packed: PackedWeight, packed_input: PackedInput | None
) -> str | None:
    """Say how the file stores or computes a layer otherwise than the packed model does."""
    if len(layer.kernel_shape) > 2 and "convolution" in layer.kind:
        return "ExecuTorch has no convolution over three dimensions, so the export will fail"
    kind = packed_input.kind if packed_input else None
    if kind == "token" and "convolution" in layer.kind:
        # A plan shows a tuned input so. A convolution has no tokens, and gets a static range.
        packed_input = PackedInput(kind="static")
    reason = float_reason(layer.kind, packed, packed_input)
    if reason is not None or layer.kind not in ("linear", "attention"):
        return reason
    return rounding_reason(packed, packed_input)


def rounding_reason(packed: PackedWeight, packed_input: PackedInput | None) -> str | None:
    """Say what an integer linear layer rounds that the packed model does not."""
    if _has_groups(packed):
        return "XNNPACK rounds the groups' scales to bfloat16, and each token's inputs to 8 bits"
    if packed_input is not None and packed_input.kind in ("token", "dynamic"):
        return "XNNPACK fits its own 8-bit range to each token's inputs"
    return None
