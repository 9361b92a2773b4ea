"""Store a packed weight once, at its own bit width, with constant nodes that decode it.

onnxruntime runs such nodes when it loads the file, so they cost nothing per call.
"""

from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from runner.plugin_api import PackedWeight, row_count

from .bits import store_bits
from .graph import Array, Builder, Operand

# Up to here, float32 holds every integer.
_MAX_FLOAT_COUNT = 2**24


class StoredWeight:
    """Offers a weight as `scale * (unscaled - zero_point)`, on its [rows, columns] matrix.

    Whatever returns an `ir.Value` adds nodes and initializers to the graph.

    Attributes:
        shared: several nodes read the weight, so none of them may store it in its own layout.
        is_affine: `unscaled` holds integer codes, not a palette's entries or plain floats.
        grouped: a row has more than one scale or zero point.
    """

    def __init__(self, build: Builder, name: str, packed: PackedWeight, *, shared: bool) -> None:
        self.build = build
        self.name = name
        # Integers from a table, with scales for groups, compute as such but keep their short codes.
        self._coded = packed
        if packed.table is not None and packed.group_size and packed.mask is None:
            packed = packed.as_integers() or packed
        self.packed = packed
        self.shared = shared
        self.rows = row_count(packed.shape, packed.axis)
        self.columns = int(np.prod(packed.shape)) // self.rows

        self.scale: Array = np.ones((1, 1), np.float32)
        if packed.scale is not None:
            self.scale = _float_array(packed.scale)
        self.zero_point: Array = np.zeros((1, 1), np.uint8)
        if packed.zero_point is not None and packed.table is None:
            self.zero_point = packed.zero_point.cpu().numpy()
        self.mask: Array | None = None
        if packed.mask is not None:
            self.mask = packed.mask.cpu().numpy()

        self.is_affine = packed.codes is not None and packed.table is None
        self.grouped = self.scale.shape[1] > 1 or self.zero_point.shape[1] > 1
        self._group_size = packed.group_size or self.columns

    @property
    def sparse(self) -> bool:
        """Whether the file holds a bit mask and only the kept weights."""
        if self.mask is None or not self.mask.any():
            return False
        if self.packed.table is not None:
            return True
        dense_bits = 32 if self.packed.codes is None else self.packed.bits
        sparse_bits = 1 + self.mask.mean() * dense_bits
        return bool(sparse_bits < 0.9 * dense_bits)

    @cached_property
    def unscaled(self) -> Array:
        """Each weight's code, palette entry or float; the zero point where it is pruned."""
        packed = self.packed
        if packed.codes is None:
            assert packed.values is not None
            unscaled = _float_array(packed.values)
        elif packed.table is None:
            unscaled = self._codes()
        else:
            entries = _float_array(packed.table).ravel()
            unscaled = entries[self._codes() + self._table_starts()]
        if self.mask is None:
            return unscaled

        zero_point = self.zero_point
        if zero_point.shape[1] > 1:
            group_of_column = np.arange(self.columns) // self._group_size
            zero_point = zero_point[:, group_of_column]
        return np.where(self.mask, unscaled, zero_point)

    def floats(self) -> ir.Value:
        """Decode the whole weight to float32, in the parameter's shape."""
        shape = self.packed.shape
        axis = self.packed.axis
        if axis < 0:  # a stack of matrices
            weight = self.build.reshape(self._decode(None), *shape[:-2], shape[axis], -1)
            if axis == -2:
                return weight
            last = len(shape) - 1
            return self.build.op("Transpose", weight, perm=[*range(last - 1), last, last - 1])
        rows_first = (shape[axis], *shape[:axis], *shape[axis + 1 :])
        weight = self.build.reshape(self._decode(None), *rows_first)
        if axis == 0:
            return weight
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape))]
        return self.build.op("Transpose", weight, perm=order)

    def lookup(self, indices: ir.Value) -> ir.Value:
        """Decode only the rows at `indices` to float32, on each call."""
        return self._decode(indices)

    def integers(self, offset: Array, dtype: Any, *, shape: tuple[int, ...] | None) -> ir.Value:
        """Return `unscaled + offset` as `dtype`, in `shape`, or transposed if that is None."""
        build = self.build
        plain = self._plain_integers(offset, dtype, shape)
        if plain is not None:
            return plain
        value = self._stored_unscaled
        if offset.any():
            value = build.op("Add", build.cast(value, np.float32), offset.astype(np.float32))
        if shape is None:
            return build.cast(build.op("Transpose", value), dtype)
        return build.cast(build.reshape(value, *shape), dtype)

    @cached_property
    def stored_scale(self) -> ir.Value:
        """float32, shaped like `scale`."""
        return self._store_floats(self.scale, "scale")

    @cached_property
    def stored_column_scale(self) -> ir.Value:
        """float32 [columns], for a weight that has a column scale."""
        assert self.packed.column_scale is not None
        return self._store_floats(_float_array(self.packed.column_scale), "column_scale")

    @cached_property
    def stored_zero_point(self) -> ir.Value:
        """uint8: [1, 1] if all zero points are the same, else shaped like `zero_point`."""
        if np.ptp(self.zero_point) == 0:
            return self.build.constant(self.zero_point[:1, :1])
        return store_bits(self.build, self.zero_point, self.packed.bits, f"{self.name}.zero_point")

    def _plain_integers(
        self, offset: Array, dtype: Any, shape: tuple[int, ...] | None
    ) -> ir.Value | None:
        """Store `integers` as one initializer in the reader's layout, if that costs no bits.

        That is what other runtimes expect too.
        """
        bits = self.packed.bits
        if self._coded is not self.packed:
            return None
        if not self.is_affine or self.shared or self.sparse or bits not in (4, 8):
            return None
        array = self.unscaled.astype(np.int16) + offset.astype(np.int16)
        array = array.T if shape is None else array.reshape(shape)
        if ir.DataType.from_numpy(np.dtype(dtype)).bitwidth == bits:
            return self.build.constant(array.astype(dtype), self.name)
        if bits == 4 and array.min() >= -8 and array.max() < 8:
            narrow = self.build.constant(array.astype(ml_dtypes.int4), self.name)
            return self.build.cast(narrow, dtype)
        return None

    @cached_property
    def _stored_unscaled(self) -> ir.Value:
        """`unscaled` in the graph: uint8 if `is_affine`, else float32."""
        if self.sparse:
            return self._store_sparse()
        if self._coded is not self.packed:
            return self._look_up_integers()
        if self.is_affine:
            return self._store_codes(self.unscaled)
        if self.packed.codes is None or self.mask is not None:
            return self._store_floats(self.unscaled, "values")
        return self._look_up_in_table(self._store_codes(self._codes()))

    def _look_up_integers(self) -> ir.Value:
        coded = self._coded
        assert coded.codes is not None and coded.table is not None
        codes = store_bits(self.build, coded.codes.cpu().numpy(), coded.bits, self.name)
        entries = coded.table[0].cpu().numpy().astype(np.int16) + self.zero_point.item()
        return self.build.op("Gather", entries.astype(np.uint8), self.build.cast(codes, np.int32))

    def _store_sparse(self) -> ir.Value:
        """Store the mask and the kept weights, and put each kept weight back in its place."""
        assert self.mask is not None
        build = self.build
        mask = store_bits(build, self.mask, 1, f"{self.name}.mask")
        # OpenVINO folds only a sum of floats, and without that the weight misses its kernels.
        count_type = np.float32 if self.mask.sum() <= _MAX_FLOAT_COUNT else np.int32
        flat_mask = build.cast(build.reshape(mask, -1), count_type)
        kept_so_far = build.cast(build.op("CumSum", flat_mask, np.int32(0)), np.int32)
        # Before the first kept weight this is -1, which is a valid index too.
        flat_indices = build.op("Sub", kept_so_far, np.int32(1))
        indices = build.reshape(flat_indices, self.rows, self.columns)

        if self.packed.codes is None:
            kept = self._store_floats(self.unscaled[self.mask], "values")
        else:
            kept = self._store_codes(self._codes()[self.mask])
        unscaled = build.op("Gather", kept, indices)
        if self.packed.table is not None:
            unscaled = self._look_up_in_table(unscaled)

        pruned_value: Operand = np.float32(0)
        if self.is_affine:
            pruned_value = self._broadcast_zero_point(None)
        return build.op("Where", build.cast(mask, bool), unscaled, pruned_value)

    def _look_up_in_table(self, codes: ir.Value) -> ir.Value:
        """Store the palettes, and replace each code with its entry."""
        assert self.packed.table is not None
        indices = self.build.cast(codes, np.int32)
        starts = self._table_starts()
        if starts.any():
            indices = self.build.op("Add", indices, starts)
        table = self._store_floats(_float_array(self.packed.table).ravel(), "table")
        return self.build.op("Gather", table, indices)

    def _table_starts(self) -> Array:
        """Find where each row's palette begins in the flattened table, as [rows, 1]."""
        assert self.packed.table is not None
        rows_per_palette = self.packed.table_rows or self.rows
        palette_of_row = np.arange(self.rows, dtype=np.int32) // rows_per_palette
        return (palette_of_row * self.packed.table.shape[1])[:, None]

    def _decode(self, indices: ir.Value | None) -> ir.Value:
        """Compute the float32 matrix, or only its rows at `indices`."""
        build = self.build
        weight = self._stored_unscaled
        if indices is not None:
            weight = build.op("Gather", weight, indices)
        if self.is_affine:
            # OpenVINO takes 8-bit codes that are cast straight to float for a dequantization. It
            # then moves that past a Transpose or Split, and gets it wrong. This way it folds them.
            centred = build.cast(weight, np.int32)
            if self.zero_point.any():
                zero_point = build.cast(self._broadcast_zero_point(indices), np.int32)
                centred = build.op("Sub", centred, zero_point)
            weight = build.cast(centred, np.float32)
        if self.packed.scale is not None:
            scale = self._broadcast(self.stored_scale, self.scale.shape, indices)
            weight = build.op("Mul", weight, scale)
        if self.packed.column_scale is not None:
            weight = build.op("Mul", weight, self.stored_column_scale)
        return weight

    def _broadcast_zero_point(self, indices: ir.Value | None) -> ir.Value:
        shape = self.zero_point.shape
        if np.ptp(self.zero_point) == 0:
            shape = (1, 1)
        return self._broadcast(self.stored_zero_point, shape, indices)

    def _broadcast(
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
        group_of_column = build.op("Div", columns, np.int32(self._group_size))
        return build.op("Gather", value, group_of_column, axis=-1)

    def _codes(self) -> Array:
        assert self.packed.codes is not None
        return self.packed.codes.cpu().numpy()

    def _store_codes(self, codes: Array) -> ir.Value:
        return store_bits(self.build, codes, self.packed.bits, self.name)

    def _store_floats(self, array: Array, suffix: str) -> ir.Value:
        """Store `array` in the narrowest type that loses nothing, and return it as float32."""
        name = f"{self.name}.{suffix}"
        with np.errstate(all="ignore"):
            for dtype in (np.int8, np.float16, ml_dtypes.bfloat16):
                narrow = array.astype(dtype)
                if np.array_equal(narrow.astype(np.float32), array):
                    return self.build.cast(self.build.constant(narrow, name), np.float32)
        return self.build.constant(array, name)


def _float_array(tensor: Tensor) -> Array:
    return tensor.detach().to("cpu", torch.float32).numpy()
