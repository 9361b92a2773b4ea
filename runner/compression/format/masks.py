"""Store pruning masks as bytes, in whichever of three forms is smallest.

Eight neighbours of a row, or of a column, as one symbol capture blocks, kernels and N:M patterns.
The third form captures that some rows and columns keep far more weights than others.
"""

from itertools import islice

import numpy as np
from numpy.typing import NDArray

from runner.compression.format import ans, streams
from runner.compression.format.ans_python import Symbols, Tables
from runner.compression.format.streams import DamagedError, frame, unframe
from runner.compression.tensor.packed import ceil_div

Mask = NDArray[np.bool_]
# The first byte of a mask.
_BY_ROW = 0
_BY_COLUMN = 1
_BY_DENSITY = 2
_LEVEL_BITS = 3
_LEVELS = 2**_LEVEL_BITS


def encode(mask: Mask) -> bytes:
    """Write a bool [rows, columns] in its smallest form."""
    forms = [
        bytes([_BY_ROW]) + _encode_bits(mask),
        bytes([_BY_COLUMN]) + _encode_bits(mask.T),
        bytes([_BY_DENSITY]) + _encode_by_density(mask),
    ]
    return min(forms, key=len)


def decode(data: bytes, rows: int, columns: int) -> Mask:
    """Read the bool [rows, columns] that `encode` wrote."""
    if not data:
        raise DamagedError("a mask is empty")
    form = data[0]
    if form == _BY_ROW:
        return _decode_bits(data[1:], rows, columns)
    if form == _BY_COLUMN:
        transposed = _decode_bits(data[1:], columns, rows)
        return np.ascontiguousarray(transposed.T)
    if form == _BY_DENSITY:
        return _decode_by_density(data[1:], rows, columns)
    raise DamagedError("a mask has an unknown form")


def _encode_bits(mask: Mask) -> bytes:
    symbols = np.packbits(mask, axis=None, bitorder="little")
    return streams.encode(symbols, 8)


def _decode_bits(data: bytes, rows: int, columns: int) -> Mask:
    count = rows * columns
    symbols = streams.decode(data, 8, ceil_div(count, 8))
    flat = np.unpackbits(symbols, count=count, bitorder="little").view(np.bool_)
    return flat.reshape(rows, columns)


def _density_levels(counts: NDArray[np.int64]) -> Symbols:
    """Grade rows or columns from 0 (empty) to 7 (the fullest), evenly in the root of the count."""
    steps = (np.arange(_LEVELS - 1) / (_LEVELS - 1)) ** 2 * counts.max()
    return np.searchsorted(steps, counts).astype(np.uint8)


def _coder_tables(table: Symbols) -> Tables:
    """Return a coder's table for each byte of the chance table: symbol 0 is pruned, 1 is kept."""
    roots = table.astype(np.float64) / 255
    chances = roots * roots
    return ans.make_tables(np.stack([1 - chances, chances], axis=1))


def _contexts(row_levels: Symbols, column_levels: Symbols) -> Symbols:
    """Return the place in the chance table of each weight of these rows, flat and row by row."""
    places: Symbols = row_levels[:, None] * np.uint8(_LEVELS) + column_levels
    return places.ravel()


def _chance_table(mask: Mask, row_levels: Symbols, column_levels: Symbols) -> Symbols:
    """Return a byte for each pair of row and column level: the root of the share that is kept."""
    kept = []
    for level in range(_LEVELS):
        kept_per_column = mask[row_levels == level].sum(axis=0)
        kept.append(np.bincount(column_levels, weights=kept_per_column, minlength=_LEVELS))
    rows_per_level = np.bincount(row_levels, minlength=_LEVELS)
    columns_per_level = np.bincount(column_levels, minlength=_LEVELS)
    places = np.outer(rows_per_level, columns_per_level)
    shares = kept / np.maximum(places, 1)
    table: Symbols = (np.sqrt(shares) * 255).round().astype(np.uint8)
    return table.ravel()


def _encode_by_density(mask: Mask) -> bytes:
    row_levels = _density_levels(mask.sum(axis=1))
    column_levels = _density_levels(mask.sum(axis=0))
    table = _chance_table(mask, row_levels, column_levels)

    encoder = ans.Encoder(_coder_tables(table))
    for block in reversed(streams.row_blocks(*mask.shape)):
        symbols = mask[block].ravel().astype(np.uint8)
        encoder.push(symbols, _contexts(row_levels[block], column_levels))
    return frame(
        streams.encode(row_levels, _LEVEL_BITS),
        streams.encode(column_levels, _LEVEL_BITS),
        table.tobytes(),
        encoder.to_bytes(),
    )


def _decode_by_density(data: bytes, rows: int, columns: int) -> Mask:
    parts = list(islice(unframe(data), 5))
    if len(parts) != 4 or len(parts[2]) != _LEVELS**2:
        raise DamagedError("a mask has wrong parts")
    row_data, column_data, table_data, words = parts
    row_levels = streams.decode(row_data, _LEVEL_BITS, rows)
    column_levels = streams.decode(column_data, _LEVEL_BITS, columns)
    table = np.frombuffer(table_data, np.uint8)

    decoder = ans.Decoder(_coder_tables(table), words)
    mask = np.empty((rows, columns), np.bool_)
    for block in streams.row_blocks(rows, columns):
        contexts = _contexts(row_levels[block], column_levels)
        mask[block] = decoder.pop(len(contexts), contexts).reshape(-1, columns)
    decoder.finish()
    return mask
