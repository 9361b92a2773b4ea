"""Store one packed weight as a record in the manifest and a string of bytes."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import attrs
import numpy as np
import torch
from torch import Tensor

from runner.compression.format import contexts, masks, streams
from runner.compression.format.streams import DamagedError, frame, unframe
from runner.compression.tensor.packed import PackedWeight, codes_or_values, row_count
from runner.parsing.schema import Count, Positive, Range

# The first byte of stored numbers is an index into this.
_TYPES = (torch.int8, torch.float16, torch.bfloat16, torch.float32)


@attrs.frozen(kw_only=True)
class WeightRecord:
    """The fields of `PackedWeight`, with shapes for its small tensors.

    `kept` counts the true places of the mask, if there is one. More than 8 bits mean floats.
    """

    shape: tuple[Positive, ...]
    bits: Annotated[int, Range(1, 32)]
    axis: Annotated[int, Range(-2, 1)] = 0
    kept: Count | None = None
    table: tuple[Positive, ...] | None = None
    table_rows: Positive | None = None
    scale: tuple[Positive, ...] | None = None
    zero_point: tuple[Positive, ...] | None = None
    group_size: Positive | None = None
    column_scale: bool = False
    compact: bool = False


def encode_weight(packed: PackedWeight) -> tuple[WeightRecord, bytes]:
    """Return a weight's record and its bytes.

    The parts, in order: mask, codes or values of the kept places, table, scale, zero point,
    column scale.
    """
    packed = packed.to("cpu")
    entries = codes_or_values(packed)
    parts = []
    kept = None
    if packed.mask is not None:
        parts.append(masks.encode(packed.mask.numpy()))
        entries = entries.masked_select(packed.mask)
        kept = entries.numel()
    if packed.codes is None:
        parts.append(_encode_numbers(entries))
    else:
        forms = [streams.encode(entries.numpy().ravel(), packed.bits)]
        if packed.compact and packed.mask is None and entries.all():
            forms.append(contexts.encode(entries.numpy(), packed.bits))
        parts.append(min(forms, key=len))
    if packed.table is not None:
        parts.append(_encode_numbers(packed.table))
    if packed.scale is not None:
        parts.append(_encode_numbers(packed.scale))
    if packed.zero_point is not None:
        parts.append(streams.encode(packed.zero_point.numpy().ravel(), packed.bits))
    if packed.column_scale is not None:
        parts.append(_encode_numbers(packed.column_scale))

    record = WeightRecord(
        shape=packed.shape,
        bits=packed.bits,
        axis=packed.axis,
        kept=kept,
        table=_shape_of(packed.table),
        table_rows=packed.table_rows,
        scale=_shape_of(packed.scale),
        zero_point=_shape_of(packed.zero_point),
        group_size=packed.group_size,
        column_scale=packed.column_scale is not None,
        compact=packed.compact,
    )
    return record, frame(*parts)


def as_tensor(data: bytes) -> Tensor:
    """Wrap a weight's bytes in the form in which a file holds them."""
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _shape_of(part: Tensor | None) -> tuple[int, ...] | None:
    if part is None:
        return None
    return tuple(part.shape)


def decode_weight(record: WeightRecord, data: bytes) -> PackedWeight:
    """Expand a weight. The caller has checked that the model holds one of `record.shape`."""
    rows = row_count(record.shape, record.axis)
    columns = math.prod(record.shape) // rows
    _refuse_oversized_parts(record, rows, columns)
    try:
        packed = _decode_parts(record, unframe(data), rows, columns)
    except (ValueError, IndexError, StopIteration) as error:
        raise DamagedError("its parts are malformed") from error
    reason = packed.problem(rows, columns)
    if reason:
        raise DamagedError(reason)
    return packed.masked(packed.mask)


def _refuse_oversized_parts(record: WeightRecord, rows: int, columns: int) -> None:
    """Raise before any memory is taken for a part that is larger than the weight allows."""
    max_columns = {"table": 256, "scale": columns, "zero_point": columns}
    for name, limit in max_columns.items():
        shape = getattr(record, name)
        if shape is None:
            continue
        if len(shape) != 2 or shape[0] > rows or shape[1] > limit:
            raise DamagedError(f"it declares a {name} of {list(shape)}, more than the weight holds")


def _decode_parts(
    record: WeightRecord, parts: Iterator[bytes], rows: int, columns: int
) -> PackedWeight:
    """Read the parts in the order in which `encode_weight` wrote them."""
    mask = None
    count = rows * columns
    if record.kept is not None:
        mask = torch.from_numpy(masks.decode(next(parts), rows, columns))
        count = int(mask.count_nonzero())
        if count != record.kept:
            raise DamagedError(f"it declares {record.kept} kept weights, but its mask has {count}")

    fields: dict[str, Any] = {}
    if record.bits > 8:
        values = _decode_numbers(next(parts), count).float()
        fields["values"] = _fill_matrix(values, mask, rows, columns)
    else:
        data = next(parts)
        if mask is None and data.startswith(contexts.FORM):
            codes = contexts.decode(data, record.bits, rows, columns)
        else:
            codes = streams.decode(data, record.bits, count)
        fields["codes"] = _fill_matrix(torch.from_numpy(codes), mask, rows, columns)
    for name, shape in (("table", record.table), ("scale", record.scale)):
        if shape:
            fields[name] = _decode_numbers(next(parts), math.prod(shape)).reshape(shape)
    if record.zero_point:
        symbols = streams.decode(next(parts), record.bits, math.prod(record.zero_point))
        fields["zero_point"] = torch.from_numpy(symbols).reshape(record.zero_point)
    if record.column_scale:
        fields["column_scale"] = _decode_numbers(next(parts), columns).float()
    return PackedWeight(
        shape=record.shape,
        axis=record.axis,
        bits=record.bits,
        table_rows=record.table_rows,
        group_size=record.group_size,
        mask=mask,
        compact=record.compact,
        **fields,
    )


def _fill_matrix(entries: Tensor, mask: Tensor | None, rows: int, columns: int) -> Tensor:
    """Lay the kept entries out as [rows, columns], with zeros in the pruned places."""
    if mask is None:
        return entries.reshape(rows, columns)
    return entries.new_zeros(rows, columns).masked_scatter_(mask, entries)


def narrowest(numbers: Tensor) -> Tensor:
    """Convert floats to the narrowest float type that holds them exactly. Leave int8 as it is."""
    if numbers.dtype == torch.int8:
        return numbers
    numbers = numbers.float()
    for dtype in (torch.float16, torch.bfloat16):
        narrow = numbers.to(dtype)
        if torch.equal(narrow.float(), numbers):
            return narrow
    return numbers


def _encode_numbers(numbers: Tensor) -> bytes:
    """Write numbers in their narrowest exact type, with a stream for each byte position."""
    numbers = narrowest(numbers.detach().flatten())
    raw = numbers.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    size = numbers.element_size()
    planes = [streams.encode(raw[position::size], 8) for position in range(size)]
    return bytes([_TYPES.index(numbers.dtype)]) + frame(*planes)


def _decode_numbers(data: bytes, count: int) -> Tensor:
    """Read the `count` numbers that `_encode_numbers` wrote, as int8 or float32."""
    numbers = torch.empty(count, dtype=_TYPES[data[0]])
    size = numbers.element_size()
    raw = np.empty(0, np.uint8)
    if count > 0:
        raw = numbers.view(torch.uint8).numpy()
    for position, plane in zip(range(size), unframe(data[1:]), strict=True):
        raw[position::size] = streams.decode(plane, 8, count)
    if numbers.dtype == torch.int8:
        return numbers
    return numbers.float()
