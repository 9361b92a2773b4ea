"""The one portable form that every method encodes to, and every file, exporter and kernel reads."""

from typing import Literal

import attrs
import torch
from torch import Tensor


def to_matrix(weight: Tensor, axis: int) -> Tensor:
    """View a weight as [rows, columns], with one row per output channel."""
    return weight.movedim(axis, 0).flatten(1)


def from_matrix(matrix: Tensor, shape: tuple[int, ...], axis: int) -> Tensor:
    """The inverse of `to_matrix`, for a weight of `shape`."""
    return matrix.reshape(shape[axis], *shape[:axis], *shape[axis + 1 :]).movedim(0, axis)


@attrs.frozen(eq=False, kw_only=True)
class PackedWeight:
    """A weight as `mask * scale * level`, on its [rows, columns] matrix.

    The level is `table[code]` with a table, `code - zero_point` without one, and `values` for a
    weight that is only pruned. Codes take a byte each here; files and kernels pack them to `bits`.

    Attributes:
        shape, axis, dtype: the parameter's own shape, output axis and type.
        codes: uint8 [rows, columns], each below `2**bits`.
        values: float [rows, columns], in place of codes.
        table: [tables, 2**bits], float or int8. Row r uses table `r // table_rows`.
        scale: float [rows or 1, groups]. Column c is in group `c // group_size`, so the last group
            may be short. Without `group_size` there is one group.
        zero_point: uint8, shaped like `scale`, or [1, 1].
        mask: bool [rows, columns]; false where the weight is pruned.
    """

    shape: tuple[int, ...]
    axis: int = 0
    dtype: torch.dtype = torch.float32
    bits: int
    codes: Tensor | None = None
    values: Tensor | None = None
    table: Tensor | None = None
    table_rows: int | None = None
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    group_size: int | None = None
    mask: Tensor | None = None

    def matrix(self) -> Tensor:
        """The weight as float32 [rows, columns]."""
        if self.codes is None:
            assert self.values is not None
            matrix = self.values.float()
        elif self.table is not None:
            rows = torch.arange(len(self.codes), device=self.codes.device)
            tables = self.table.float()[rows // (self.table_rows or len(rows))]
            matrix = tables.gather(1, self.codes.long())
        else:
            matrix = self.codes.float()
            if self.zero_point is not None:
                matrix -= self._per_column(self.zero_point, matrix.shape[1])
        if self.scale is not None:
            matrix = matrix * self._per_column(self.scale, matrix.shape[1])
        return matrix if self.mask is None else matrix.masked_fill(~self.mask, 0.0)

    def dequantize(self) -> Tensor:
        """The weight in the parameter's own shape and type."""
        return from_matrix(self.matrix(), self.shape, self.axis).to(self.dtype).contiguous()

    def _per_column(self, per_group: Tensor, columns: int) -> Tensor:
        if self.group_size is None or per_group.shape[1] == 1:
            return per_group.float()
        return per_group.float().repeat_interleave(self.group_size, dim=1)[:, :columns]


@attrs.frozen(kw_only=True)
class PackedInput:
    """What a layer does to its input before it applies its weight.

    static: `(clamp(round(x / scale) + zero_point, 0, 255) - zero_point) * scale`, ties to even.
    dynamic: the same, with the scale and zero point of ONNX's DynamicQuantizeLinear.
    sign: +1 where x >= 0, else -1; a convolution pads with `pad_value`.
    step: 1 where x > `threshold`, else 0; a convolution pads with `pad_value`.
    """

    kind: Literal["static", "dynamic", "sign", "step"]
    scale: float = 1.0
    zero_point: int = 0
    threshold: float = 0.0
    pad_value: float = 0.0
