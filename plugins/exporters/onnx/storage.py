"""One packed weight in the file: stored once at its own width, decoded by constant nodes.

onnxruntime runs such nodes when it loads the file, so they cost nothing per call.
"""

from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from runner.plugin_api import PackedWeight

from .graph import Array, Builder, int64


def store_bits(build: Builder, codes: Array, bits: int, name: str) -> ir.Value:
    """A uint8 value equal to `codes`, which take `bits` each in the file."""
    if bits == 8:
        return build.constant(codes.astype(np.uint8), name)
    # ONNX has no type for most widths, so codes are cut into planes of 4, 2 and 1 bits.
    total, flat = None, codes.astype(np.uint8).ravel()
    for width in (w for w in (4, 2, 1) if bits & w):
        below = bits & (width - 1)
        plane = _store_plane(build, (flat >> below) & (2**width - 1), width, name)
        if below:
            plane = build.op("BitShift", plane, np.uint8(below), direction="LEFT")
        total = plane if total is None else build.op("BitwiseOr", total, plane)
    assert total is not None
    return build.reshape(total, *codes.shape)


def _store_plane(build: Builder, codes: Array, width: int, name: str) -> ir.Value:
    if width == 4:
        return build.cast(build.constant(codes.astype(ml_dtypes.uint4), name), np.uint8)
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    parts = np.pad(codes, (0, -len(codes) % len(shifts))).reshape(len(shifts), -1)
    packed = build.constant(np.bitwise_or.reduce(parts << shifts), name)
    shifted = build.op("BitShift", packed, shifts, direction="RIGHT")
    plane = build.reshape(build.op("BitwiseAnd", shifted, np.uint8(2**width - 1)), -1)
    return build.op("Slice", plane, int64(0), int64(len(codes)))


class StoredWeight:
    """Offers a weight as `scale * (step - zero)`, on its [rows, columns] matrix.

    A step is a code or its entry in the table, and equals `zero` where the weight is pruned.

    Attributes:
        shared: several nodes read the weight, so none of them may store it in its own layout.
    """

    def __init__(self, build: Builder, name: str, packed: PackedWeight, *, shared: bool) -> None:
        self.build, self.name, self.packed, self.shared = build, name, packed, shared
        self.rows = packed.shape[packed.axis]
        self.columns = int(np.prod(packed.shape)) // self.rows
        self.scale = np.ones((1, 1), np.float32) if packed.scale is None else _floats(packed.scale)
        self.zero = np.zeros((1, 1), np.uint8)
        if packed.zero_point is not None and packed.table is None:
            self.zero = packed.zero_point.cpu().numpy()
        self.mask = None if packed.mask is None else packed.mask.cpu().numpy()
        self.has_codes = packed.codes is not None and packed.table is None
        self.grouped = self.scale.shape[1] > 1 or self.zero.shape[1] > 1

    @property
    def sparse(self) -> bool:
        """Whether the file holds a bit mask and only the kept weights."""
        if self.mask is None or not self.mask.any():
            return False
        bits = 32 if self.packed.codes is None else self.packed.bits
        return self.packed.table is not None or bool(1 + self.mask.mean() * bits < 0.9 * bits)

    @cached_property
    def steps(self) -> Array:
        packed = self.packed
        if packed.codes is None:
            assert packed.values is not None
            steps = _floats(packed.values)
        else:
            steps = packed.codes.cpu().numpy()
            if packed.table is not None:
                steps = _floats(packed.table).ravel()[steps + self._table_starts()]
        if self.mask is None:
            return steps
        zero = self.zero[:, self._groups()] if self.zero.shape[1] > 1 else self.zero
        return np.where(self.mask, steps, zero)

    def floats(self) -> ir.Value:
        """The float32 weight in the parameter's shape."""
        shape, axis = self.packed.shape, self.packed.axis
        moved = (shape[axis], *shape[:axis], *shape[axis + 1 :])
        weight = self.build.reshape(self._decode(None), *moved)
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape))]
        return self.build.op("Transpose", weight, perm=order) if axis else weight

    def lookup(self, indices: ir.Value) -> ir.Value:
        """The float32 rows at `indices`. Only those are decoded, on each call."""
        return self._decode(indices)

    def integers(self, offset: Array, dtype: Any, *, shape: tuple[int, ...] | None) -> ir.Value:
        """`steps + offset` as `dtype`, in `shape` or else transposed."""
        build, bits = self.build, self.packed.bits
        if self.has_codes and not self.shared and not self.sparse and bits in (4, 8):
            # A plain initializer in the reader's layout is what other runtimes expect too.
            array = self.steps.astype(np.int16) + offset.astype(np.int16)
            array = array.T if shape is None else array.reshape(shape)
            if ir.DataType.from_numpy(np.dtype(dtype)).bitwidth == bits:
                return build.constant(array.astype(dtype), self.name)
            if bits == 4 and array.min() >= -8 and array.max() < 8:
                return build.cast(build.constant(array.astype(ml_dtypes.int4), self.name), dtype)
        value = self._steps
        if offset.any():
            value = build.op("Add", build.cast(value, np.float32), offset.astype(np.float32))
        value = build.op("Transpose", value) if shape is None else build.reshape(value, *shape)
        return build.cast(value, dtype)

    @cached_property
    def stored_scale(self) -> ir.Value:
        """float32, shaped like `scale`."""
        return self._store_floats(self.scale, "scale")

    @cached_property
    def stored_zero(self) -> ir.Value:
        """uint8: [1, 1] if all zero points are the same, else shaped like `zero`."""
        if not np.ptp(self.zero):
            return self.build.constant(self.zero[:1, :1])
        return store_bits(self.build, self.zero, self.packed.bits, f"{self.name}.zero_point")

    @cached_property
    def _steps(self) -> ir.Value:
        """uint8 if `has_codes`, else float32."""
        build, packed = self.build, self.packed
        if self.sparse:
            return self._scatter()
        if self.has_codes:
            return store_bits(build, self.steps, packed.bits, self.name)
        if packed.codes is None or self.mask is not None:
            return self._store_floats(self.steps, "values")
        return self._in_table(store_bits(build, packed.codes.cpu().numpy(), packed.bits, self.name))

    def _scatter(self) -> ir.Value:
        build, packed = self.build, self.packed
        assert self.mask is not None
        mask = store_bits(build, self.mask, 1, f"{self.name}.mask")
        counts = build.op("CumSum", build.cast(build.reshape(mask, -1), np.int32), np.int32(0))
        # Before the first kept weight this is -1, which is a valid index too.
        places = build.reshape(build.op("Sub", counts, np.int32(1)), self.rows, self.columns)
        if packed.codes is None:
            kept = self._store_floats(self.steps[self.mask], "values")
        else:
            kept = store_bits(build, packed.codes.cpu().numpy()[self.mask], packed.bits, self.name)
        steps = build.op("Gather", kept, places)
        if packed.table is not None:
            steps = self._in_table(steps)
        zero = self._zeros(None) if self.has_codes else np.float32(0)
        return build.op("Where", build.cast(mask, bool), steps, zero)

    def _in_table(self, codes: ir.Value) -> ir.Value:
        assert self.packed.table is not None
        places = self.build.cast(codes, np.int32)
        if (starts := self._table_starts()).any():
            places = self.build.op("Add", places, starts)
        table = self._store_floats(_floats(self.packed.table).ravel(), "table")
        return self.build.op("Gather", table, places)

    def _table_starts(self) -> Array:
        assert self.packed.table is not None
        tables = np.arange(self.rows, dtype=np.int32) // (self.packed.table_rows or self.rows)
        return (tables * self.packed.table.shape[1])[:, None]

    def _decode(self, indices: ir.Value | None) -> ir.Value:
        build = self.build
        weight = self._steps if indices is None else build.op("Gather", self._steps, indices)
        if self.has_codes:
            weight = build.cast(weight, np.float32)
        if self.zero.any():
            weight = build.op("Sub", weight, build.cast(self._zeros(indices), np.float32))
        if self.packed.scale is None:
            return weight
        return build.op("Mul", weight, self._spread(self.stored_scale, self.scale.shape, indices))

    def _zeros(self, indices: ir.Value | None) -> ir.Value:
        shape = self.zero.shape if np.ptp(self.zero) else (1, 1)
        return self._spread(self.stored_zero, shape, indices)

    def _spread(
        self, value: ir.Value, shape: tuple[int, ...], indices: ir.Value | None
    ) -> ir.Value:
        """Make one number per group broadcast against the matrix, or its rows at `indices`."""
        build = self.build
        if shape[0] == 1:
            value = build.reshape(value, -1)
        elif indices is not None:
            value = build.op("Gather", value, indices)
        if shape[1] == 1:
            return value
        columns = build.op("Range", np.int32(0), np.int32(self.columns), np.int32(1))
        groups = build.op("Div", columns, np.int32(self.packed.group_size or self.columns))
        return build.op("Gather", value, groups, axis=-1)

    def _groups(self) -> Array:
        return np.arange(self.columns) // (self.packed.group_size or self.columns)

    def _store_floats(self, array: Array, kind: str) -> ir.Value:
        """float32, stored in the narrowest type that loses nothing."""
        name = f"{self.name}.{kind}"
        with np.errstate(all="ignore"):
            for dtype in (np.int8, np.float16, ml_dtypes.bfloat16):
                if np.array_equal(array.astype(dtype).astype(np.float32), array):
                    return self.build.cast(
                        self.build.constant(array.astype(dtype), name), np.float32
                    )
        return self.build.constant(array, name)


def _floats(tensor: Tensor) -> Array:
    return tensor.detach().to("cpu", torch.float32).numpy()
