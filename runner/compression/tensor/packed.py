"""The one portable form that every method encodes to, and every file, exporter and kernel reads."""

import math
from collections.abc import Callable
from typing import Any, Literal

import attrs
import torch
from torch import Tensor


def row_count(shape: tuple[int, ...], axis: int) -> int:
    """Count the rows of a weight's matrix. See `to_matrix`."""
    if axis < 0:
        return math.prod(shape[:-2]) * shape[axis]
    return shape[axis]


def to_matrix(weight: Tensor, axis: int) -> Tensor:
    """View a weight as [rows, columns], with one row per output channel.

    A negative `axis` means a stack of matrices on the last two axes, such as fused experts. The
    rows of one matrix then follow those of the one before it.
    """
    if axis < 0:
        return weight.movedim(axis, -2).flatten(0, -2)
    return weight.movedim(axis, 0).flatten(1)


def from_matrix(matrix: Tensor, shape: tuple[int, ...], axis: int) -> Tensor:
    """Undo `to_matrix`, for a weight of `shape`."""
    if axis < 0:
        return matrix.reshape(*shape[:-2], shape[axis], -1).movedim(-2, axis)
    return matrix.reshape(shape[axis], *shape[:axis], *shape[axis + 1 :]).movedim(0, axis)


def straight_through(x: Tensor, value: Tensor) -> Tensor:
    """Return exactly `value`, with the gradient of `x`."""
    if x.requires_grad and torch.is_grad_enabled():
        return value.detach() + (x - x.detach())
    return value


def clip(x: Tensor, low: float, high: float = math.inf) -> Tensor:
    """Clamp `x`, and let the gradient pass wherever `low <= x <= high`.

    Use it for any tensor that is trained through. At the bounds themselves, `Tensor.clamp` passes
    the gradient in torch 2.13 but not in 2.14, and signs and ReLUs put many values exactly there.
    """
    clipped = x.detach().clamp(low, high)
    if not x.requires_grad:
        return clipped
    return torch.where(clipped == x, x, clipped)


def per_column(per_group: Tensor, group_size: int | None, columns: int) -> Tensor:
    """Spread [rows, groups] so that it broadcasts over a float32 [rows, columns]."""
    if group_size is None or per_group.shape[1] == 1:
        return per_group.float()
    return per_group.float().repeat_interleave(group_size, dim=1)[:, :columns]


def round_to_fp16(values: Tensor, floor: Tensor | float = 0.0) -> Tensor:
    """Round to float16 wherever that keeps three digits, so that files store half the bytes.

    A value below `floor` may be off by as much as `floor` itself may.
    """
    half = values.half().float()
    error = (half - values).abs()
    tolerance = values.abs().clamp(min=floor) * 2**-10
    return torch.where(error <= tolerance, half, values)


def ceil_div(count: int, size: int) -> int:
    """Return how many groups of `size` it takes to hold `count` items."""
    return (count + size - 1) // size


# A value, never changed in place; but torch.compile fails to build a frozen attrs class.
@attrs.define(eq=False, kw_only=True)
class PackedWeight:
    """A weight as `mask * scale * level`, on its [rows, columns] matrix.

    The level is `table[code]` with a table, `code - zero_point` without one, and `values` for a
    weight that is only pruned. Codes take a byte each here; files and kernels pack them to `bits`.

    Attributes:
        shape, axis, dtype: the parameter's own shape, output axis (see `to_matrix`) and type.
        codes: uint8 [rows, columns], each below `2**bits`.
        values: float [rows, columns], in place of codes.
        table: [tables, 2**bits], float or int8. Row r uses table `r // table_rows`.
        scale: float [rows or 1, groups]. Column c is in group `c // group_size`, so the last group
            may be short. Without `group_size` there is one group.
        zero_point: uint8, shaped like `scale`, or [1, 1].
        mask: bool [rows, columns]; false where the weight is pruned.
        column_scale: float [columns], a further factor of each column, for smoothing. An 8-bit
            input is multiplied by it before it is rounded, so that codes meet codes.
        compact: a packed file spends more time to store it in fewer bytes, in format version 3.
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
    column_scale: Tensor | None = None
    compact: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Models pickled by the first release come without these two.
        self.column_scale = None
        self.compact = False
        for name, value in state.items():
            setattr(self, name, value)

    def matrix(self) -> Tensor:
        """Decode the weight to float32 [rows, columns]."""
        if self.codes is None:
            assert self.values is not None
            matrix = self.values.float()
        elif self.table is not None and len(self.table) == 1:
            matrix = _look_up(self.table[0].float(), self.codes)
        elif self.table is not None:
            matrix = self._row_tables().gather(1, self.codes.long())
        else:
            matrix = self.codes.float()
            if self.zero_point is not None:
                self._by_group(Tensor.sub_, matrix, self.zero_point)
        if self.scale is not None:
            self._by_group(Tensor.mul_, matrix, self.scale)
        if self.column_scale is not None:
            matrix *= self.column_scale
        if self.mask is not None:
            matrix = matrix.masked_fill(~self.mask, 0.0)
        return matrix

    def _by_group(self, apply: Callable[..., Tensor], matrix: Tensor, per_group: Tensor) -> None:
        """Change `matrix` in place with a number for each group, without spreading those out."""
        rows, columns = matrix.shape
        if self.group_size and columns % self.group_size == 0 and matrix.is_contiguous():
            apply(matrix.view(rows, -1, self.group_size), per_group.float()[:, :, None])
        else:
            apply(matrix, per_column(per_group, self.group_size, columns))

    def dequantize(self) -> Tensor:
        """Decode the weight to the parameter's own shape and type."""
        return from_matrix(self.matrix(), self.shape, self.axis).to(self.dtype).contiguous()

    def nearest(self, matrix: Tensor) -> "PackedWeight":
        """Round a float32 [rows, columns] to this weight's scales, tables and mask.

        Ties go to the even integer without a table, and to the higher entry with one.
        """
        if self.values is not None:
            return attrs.evolve(self, values=matrix.clone()).masked(self.mask)
        columns = matrix.shape[1]
        if self.column_scale is not None:
            matrix = matrix / self.column_scale
        levels = matrix.clone(memory_format=torch.contiguous_format)
        if self.scale is not None:
            self._by_group(Tensor.div_, levels, self.scale.masked_fill(self.scale == 0, 1.0))
        if self.table is not None:
            entries, order = self._row_tables().sort(dim=1, stable=True)
            edges = (entries[:, 1:] + entries[:, :-1]) / 2
            ranks = torch.searchsorted(edges, levels.contiguous(), right=True)
            levels = order.gather(1, ranks)
        else:
            levels.round_()
            if self.zero_point is not None:
                levels += per_column(self.zero_point, self.group_size, columns)
            levels.clamp_(0, 2**self.bits - 1)
        codes = levels.to(torch.uint8, memory_format=torch.contiguous_format)
        return attrs.evolve(self, codes=codes).masked(self.mask)

    def as_integers(self) -> "PackedWeight | None":
        """Return the same weight as `scale * (code - zero_point)`, or None if it has no such form.

        A table of 8-bit integers gives codes of 8 bits.
        """
        if self.codes is None or self.table is None:
            return self if self.codes is not None else None
        if self.table.dtype != torch.int8 or len(self.table) > 1:
            return None
        codes = _look_up((self.table[0].int() + 128).to(torch.uint8), self.codes)
        integers = attrs.evolve(
            self, bits=8, codes=codes, table=None, zero_point=codes.new_full((1, 1), 128)
        )
        return integers.masked(self.mask)

    def masked(self, mask: Tensor | None) -> "PackedWeight":
        """Return a copy with `mask`, bool [rows, columns], or this weight itself for None.

        Pruned places get the zero point if there is one, and else 0, as they do on loading.
        """
        if mask is None:
            return self
        if self.codes is None:
            assert self.values is not None
            return attrs.evolve(self, values=self.values.masked_fill(~mask, 0.0), mask=mask)
        filler = self.codes.new_zeros(())
        if self.zero_point is not None:
            filler = per_column(self.zero_point, self.group_size, mask.shape[1]).to(torch.uint8)
        return attrs.evolve(self, codes=torch.where(mask, self.codes, filler), mask=mask)

    def problem(self, rows: int, columns: int) -> str | None:
        """Say how this breaks the layout above for a [rows, columns] matrix. None if it fits."""
        has_data = self.codes is not None or self.values is not None
        if not has_data or codes_or_values(self).shape != (rows, columns):
            return f"it needs codes or values of shape [{rows}, {columns}]"

        allowed_bits = range(1, 9)
        if self.codes is None:
            allowed_bits = range(9, 33)
        if self.bits not in allowed_bits:
            return f"{self.bits} bits are out of range: codes have 1 to 8, and values more"
        if self.codes is None and (self.table is not None or self.scale is not None):
            return "values take no table and no scale"
        if any(size is not None and size < 1 for size in (self.table_rows, self.group_size)):
            return "table_rows and group_size must be at least 1"

        for name, codes in (("codes", self.codes), ("zero_point", self.zero_point)):
            if codes is None:
                continue
            if codes.dtype != torch.uint8 or int(codes.max()) >= 2**self.bits:
                return f"{name} must be uint8 and below 2**{self.bits}"

        table_shape = (ceil_div(rows, self.table_rows or rows), 2**self.bits)
        if self.table is not None and self.table.shape != table_shape:
            return f"the table must have shape {list(table_shape)}"

        groups = ceil_div(columns, self.group_size or columns)
        for name, part in (("scale", self.scale), ("zero_point", self.zero_point)):
            if part is not None and part.shape not in ((rows, groups), (1, groups), (1, 1)):
                return f"{name} must have shape [{rows} or 1, {groups}]"

        factors = self.column_scale
        if factors is not None:
            is_positive = bool(((factors > 0) & factors.isfinite()).all())
            if self.codes is None or factors.shape != (columns,) or not is_positive:
                return f"column_scale needs codes, and must be {columns} positive numbers"
        return None

    def to(self, device: torch.device | str) -> "PackedWeight":
        """Return a copy whose tensors are on `device`."""
        return self.with_tensors(lambda part: part.to(device))

    def with_tensors(self, change: Callable[[Any], Tensor]) -> "PackedWeight":
        """Return a copy with `change` applied to each tensor."""
        fields = attrs.asdict(self, recurse=False)
        changed: dict[str, Any] = {
            name: change(part) for name, part in fields.items() if isinstance(part, Tensor)
        }
        return PackedWeight(**(fields | changed))

    def _row_tables(self) -> Tensor:
        """Return the table of each row, as float32 [rows, 2**bits]."""
        assert self.table is not None
        rows = torch.arange(row_count(self.shape, self.axis), device=self.table.device)
        table_of_row = rows // (self.table_rows or len(rows))
        return self.table.float()[table_of_row]


def _look_up(entries: Tensor, codes: Tensor) -> Tensor:
    return entries.index_select(0, codes.flatten().int()).view(codes.shape)


def codes_or_values(packed: PackedWeight) -> Tensor:
    """Return the [rows, columns] tensor that a packed weight holds: its codes, else its values."""
    if packed.codes is not None:
        return packed.codes
    assert packed.values is not None
    return packed.values


@attrs.frozen(kw_only=True)
class PackedInput:
    """What a layer does to its input before it applies its weight.

    static: `(clamp(round(x / scale) + zero_point, 0, 255) - zero_point) * scale`, ties to even.
    dynamic: the same, with the scale and zero point of ONNX's DynamicQuantizeLinear.
    token: the same, with a scale for each vector on the last axis: the least that fits it
        around `zero_point`. A zero point of 0 clips negative values.
    sign: +1 where x >= 0, else -1; a convolution pads with `pad_value`.
    step: 1 where x > `threshold`, else 0; a convolution pads with `pad_value`.
    """

    kind: Literal["static", "dynamic", "token", "sign", "step"]
    scale: float = 1.0
    zero_point: int = 0
    threshold: float = 0.0
    pad_value: float = 0.0
