"""One packed weight as a record in the manifest and a string of bytes."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import attrs
import numpy as np
import torch
from torch import Tensor

from runner.compression.format import masks, streams
from runner.compression.format.streams import DamagedError, frame, unframe
from runner.compression.tensor.packed import PackedWeight
from runner.parsing.schema import Count, Positive, Range

_TYPES = (torch.int8, torch.float16, torch.bfloat16, torch.float32)


@attrs.frozen(kw_only=True)
class WeightRecord:
    """The fields of `PackedWeight`, with shapes for its small tensors.

    `kept` counts the true places of the mask, if there is one. More than 8 bits mean floats.
    """

    shape: tuple[Positive, ...]
    bits: Annotated[int, Range(1, 32)]
    axis: Annotated[int, Range(0, 1)] = 0
    kept: Count | None = None
    table: tuple[Positive, ...] | None = None
    table_rows: Positive | None = None
    scale: tuple[Positive, ...] | None = None
    zero_point: tuple[Positive, ...] | None = None
    group_size: Positive | None = None


def encode_weight(packed: PackedWeight) -> tuple[WeightRecord, bytes]:
    """The parts, in order: mask, codes or values of the kept places, table, scale, zero point."""
    packed = packed.to("cpu")
    held = packed.values if packed.codes is None else packed.codes
    assert held is not None
    parts = []
    if packed.mask is not None:
        parts.append(masks.encode(packed.mask.numpy()))
        held = held.masked_select(packed.mask)
    if packed.codes is None:
        parts.append(_encode_numbers(held))
    else:
        parts.append(streams.encode(held.numpy().ravel(), packed.bits))
    parts += [_encode_numbers(part) for part in (packed.table, packed.scale) if part is not None]
    if packed.zero_point is not None:
        parts.append(streams.encode(packed.zero_point.numpy().ravel(), packed.bits))
    shapes: dict[str, Any] = {
        name: tuple(part.shape)
        for name in ("table", "scale", "zero_point")
        if (part := getattr(packed, name)) is not None
    }
    record = WeightRecord(
        shape=packed.shape,
        bits=packed.bits,
        axis=packed.axis,
        kept=None if packed.mask is None else held.numel(),
        table_rows=packed.table_rows,
        group_size=packed.group_size,
        **shapes,
    )
    return record, frame(*parts)


def decode_weight(record: WeightRecord, data: bytes) -> PackedWeight:
    """Expand a weight. The caller has checked that the model holds one of `record.shape`."""
    rows = record.shape[record.axis]
    columns = math.prod(record.shape) // rows
    limits = {"table": (rows, 256), "scale": (rows, columns), "zero_point": (rows, columns)}
    for name, limit in limits.items():
        shape = getattr(record, name)
        if shape is not None and (len(shape) != 2 or shape[0] > limit[0] or shape[1] > limit[1]):
            raise DamagedError(f"it declares a {name} of {list(shape)}, more than the weight holds")
    try:
        packed = _decode(record, unframe(data), rows, columns)
    except (ValueError, IndexError, StopIteration) as error:
        raise DamagedError("its parts are malformed") from error
    if problem := packed.problem(rows, columns):
        raise DamagedError(problem)
    return packed.masked(packed.mask)


def _decode(record: WeightRecord, parts: Iterator[bytes], rows: int, columns: int) -> PackedWeight:
    fields: dict[str, Any] = {}
    count = rows * columns
    if record.kept is not None:
        fields["mask"] = torch.from_numpy(masks.decode(next(parts), rows, columns))
        if (count := int(fields["mask"].count_nonzero())) != record.kept:
            raise DamagedError(f"it declares {record.kept} kept weights, but its mask has {count}")
    if record.bits > 8:
        held = _decode_numbers(next(parts), count).float()
    else:
        held = torch.from_numpy(streams.decode(next(parts), record.bits, count))
    if record.kept is not None:
        held = held.new_zeros(rows, columns).masked_scatter_(fields["mask"], held)
    fields["values" if record.bits > 8 else "codes"] = held.reshape(rows, columns)
    for name in ("table", "scale"):
        if shape := getattr(record, name):
            fields[name] = _decode_numbers(next(parts), math.prod(shape)).reshape(shape)
    if record.zero_point:
        symbols = streams.decode(next(parts), record.bits, math.prod(record.zero_point))
        fields["zero_point"] = torch.from_numpy(symbols).reshape(record.zero_point)
    return PackedWeight(
        shape=record.shape,
        axis=record.axis,
        bits=record.bits,
        table_rows=record.table_rows,
        group_size=record.group_size,
        **fields,
    )


def _encode_numbers(numbers: Tensor) -> bytes:
    """In the narrowest type that holds them exactly, with a stream for each of its bytes."""
    numbers = numbers.detach().flatten()
    if numbers.dtype != torch.int8:
        numbers = numbers.float()
        exact = (kind for kind in _TYPES[1:] if torch.equal(numbers.to(kind).float(), numbers))
        numbers = numbers.to(next(exact, torch.float32))
    flat = numbers.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    size = numbers.element_size()
    planes = (streams.encode(flat[place::size], 8) for place in range(size))
    return bytes([_TYPES.index(numbers.dtype)]) + frame(*planes)


def _decode_numbers(data: bytes, count: int) -> Tensor:
    numbers = torch.empty(count, dtype=_TYPES[data[0]])
    size = numbers.element_size()
    flat = numbers.view(torch.uint8).numpy() if count else np.empty(0, np.uint8)
    for place, plane in zip(range(size), unframe(data[1:]), strict=True):
        flat[place::size] = streams.decode(plane, 8, count)
    return numbers if numbers.dtype == torch.int8 else numbers.float()
