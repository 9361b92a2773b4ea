"""Pruning masks as bytes, in whichever of three forms is smallest.

Eight neighbours of a row, or of a column, as one symbol capture blocks, kernels and N:M patterns.
The third form captures that some rows and columns keep far more weights than others.
"""

import numpy as np
from numpy.typing import NDArray

from runner.compression.format import streams
from runner.compression.format.streams import DamagedError, Symbols, frame, unframe

Mask = NDArray[np.bool_]
_BY_ROW, _BY_COLUMN, _BY_DENSITY = range(3)
_LEVEL_BITS = 3
_LEVELS = 2**_LEVEL_BITS


def encode(mask: Mask) -> bytes:
    forms = [
        bytes([form]) + streams.encode(np.packbits(matrix, axis=None, bitorder="little"), 8)
        for form, matrix in ((_BY_ROW, mask), (_BY_COLUMN, mask.T))
    ]
    return min([*forms, bytes([_BY_DENSITY]) + _encode_by_density(mask)], key=len)


def decode(data: bytes, rows: int, columns: int) -> Mask:
    if data[0] == _BY_DENSITY:
        return _decode_by_density(data[1:], rows, columns)
    if data[0] not in (_BY_ROW, _BY_COLUMN):
        raise DamagedError("a mask has an unknown form")
    packed = streams.decode(data[1:], 8, -(-rows * columns // 8))
    flat = np.unpackbits(packed, count=rows * columns, bitorder="little").view(np.bool_)
    if data[0] == _BY_ROW:
        return flat.reshape(rows, columns)
    return np.ascontiguousarray(flat.reshape(columns, rows).T)


def _levels(counts: NDArray[np.int64]) -> Symbols:
    """0 for an empty row or column, up to 7 for the fullest, evenly in the root of the count."""
    steps = (np.arange(_LEVELS - 1) / (_LEVELS - 1)) ** 2 * counts.max()
    return np.searchsorted(steps, counts).astype(np.uint8)


def _row_blocks(rows: int, columns: int) -> list[slice]:
    step = max(1, streams.CHUNK // columns)
    return [slice(start, start + step) for start in range(0, rows, step)]


def _chances(table: Symbols, row_levels: Symbols, column_levels: Symbols) -> NDArray[np.float64]:
    chances = (table.reshape(_LEVELS, _LEVELS).astype(np.float64) / 255) ** 2
    return chances[row_levels][:, column_levels].ravel()


def _encode_by_density(mask: Mask) -> bytes:
    by_row, by_column = _levels(mask.sum(axis=1)), _levels(mask.sum(axis=0))
    kept = [
        np.bincount(by_column, mask[by_row == level].sum(axis=0), _LEVELS)
        for level in range(_LEVELS)
    ]
    places = np.outer(np.bincount(by_row, None, _LEVELS), np.bincount(by_column, None, _LEVELS))
    table = (np.sqrt(kept / np.maximum(places, 1)) * 255).round().astype(np.uint8).ravel()
    coder, model = streams.stream.stack.AnsCoder(), streams.stream.model.Bernoulli(perfect=False)
    for block in reversed(_row_blocks(*mask.shape)):
        chances = _chances(table, by_row[block], by_column)
        coder.encode_reverse(mask[block].ravel().astype(np.int32), model, chances)
    levels = [streams.encode(levels, _LEVEL_BITS) for levels in (by_row, by_column)]
    return frame(*levels, table.tobytes(), streams.words(coder))


def _decode_by_density(data: bytes, rows: int, columns: int) -> Mask:
    row_data, column_data, table_data, words = unframe(data)
    by_row = streams.decode(row_data, _LEVEL_BITS, rows)
    by_column = streams.decode(column_data, _LEVEL_BITS, columns)
    table = np.frombuffer(table_data, np.uint8)
    coder, model = streams.ans_decoder(words), streams.stream.model.Bernoulli(perfect=False)
    mask = np.empty((rows, columns), np.bool_)
    for block in _row_blocks(rows, columns):
        chances = _chances(table, by_row[block], by_column)
        mask[block] = coder.decode(model, chances).reshape(-1, columns)
    return mask
