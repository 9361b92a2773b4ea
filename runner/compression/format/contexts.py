"""Store a matrix of codes with a frequency table that depends on the row and the column.

Each row and each column has a *grade*, which says how large its levels are. The sum of the two
grades chooses a weight's table. A level is a code's distance from the middle code.
"""

from itertools import islice, product

import numpy as np
from numpy.typing import NDArray

from runner.compression.format import ans, streams
from runner.compression.format.ans_python import Symbols, Tables
from runner.compression.format.streams import DamagedError, frame, unframe

# The first byte, after those of a stream's two forms.
FORM = bytes([2])
_GRADE_BITS = 5
_GRADES = 2**_GRADE_BITS
# The finest grades are this many to a doubling of the levels.
_GRADES_PER_OCTAVE = 3
# The writer tries to merge this many neighbouring grades, of the rows and of the columns.
_MERGES = (1, 2, 3, 5, _GRADES)


def encode(codes: Symbols, bits: int) -> bytes:
    """Write uint8 [rows, columns] of codes from 1 to `2**bits - 1`."""
    levels = (codes - np.uint8(2 ** (bits - 1))).view(np.int8)
    row_grades, column_grades, counts = _best_grades(np.abs(levels).view(np.uint8))
    histograms = [streams.histogram(np.trim_zeros(row, "b")) for row in counts]

    tables = _tables(histograms)
    largest = tables.shape[1] // 2 - 1
    encoder = ans.Encoder(tables)
    for block in reversed(streams.row_blocks(*codes.shape)):
        symbols = levels[block].ravel().view(np.uint8) + np.uint8(largest)
        encoder.push(symbols, _contexts(row_grades[block], column_grades))
    return FORM + frame(
        streams.encode(row_grades, _GRADE_BITS),
        streams.encode(column_grades, _GRADE_BITS),
        frame(*(histogram.tobytes() for histogram in histograms)),
        encoder.to_bytes(),
    )


def _finest_grades(sums: NDArray[np.int64], count: int) -> Symbols:
    """Grade lines of `count` magnitudes by their `sums`, from 0 up."""
    if not sums.any():
        return np.zeros(len(sums), np.uint8)
    means = sums / count
    # The spread of a Laplace distribution, which is about the mean's root while most are zero.
    spreads = np.sqrt(means * (1 + means))
    steps = 2 ** (np.arange(1 - _GRADES, 0) / _GRADES_PER_OCTAVE) * spreads.max()
    grades = np.searchsorted(steps, spreads)
    # Empty lines come just below the others.
    lowest = grades[sums > 0].min() - (sums == 0).any() * _GRADES_PER_OCTAVE
    return (grades - max(lowest, 0)).clip(min=0).astype(np.uint8)


def _best_grades(magnitudes: Symbols) -> tuple[Symbols, Symbols, NDArray[np.int64]]:
    """Return the grades of the rows and columns, and the count of each magnitude in each table.

    Finer grades save bits on the codes, and cost bits themselves and for their tables.
    """
    rows, columns = magnitudes.shape
    row_grades = _finest_grades(magnitudes.sum(axis=1, dtype=np.int64), columns)
    column_grades = _finest_grades(magnitudes.sum(axis=0, dtype=np.int64), rows)
    shape = (int(row_grades.max()) + 1, int(column_grades.max()) + 1, int(magnitudes.max()) + 1)
    fine_counts = np.zeros(shape, np.int64)
    for block in streams.row_blocks(rows, columns):
        pairs = row_grades[block, None].astype(np.int32) * shape[1] + column_grades
        places = pairs * shape[2] + magnitudes[block]
        fine_counts += np.bincount(places.ravel(), minlength=fine_counts.size).reshape(shape)

    options = []
    for row_merge, column_merge in product(_MERGES, _MERGES):
        tables = np.add.outer(np.arange(shape[0]) // row_merge, np.arange(shape[1]) // column_merge)
        counts = np.zeros((tables.max() + 1, shape[2]), np.int64)
        np.add.at(counts, tables, fine_counts)
        grades = (row_grades // np.uint8(row_merge), column_grades // np.uint8(column_merge))
        bits = _entropy(counts) + 8 * np.count_nonzero(counts) + 8 * len(counts)
        bits += sum(_entropy(np.bincount(lines)[None]) for lines in grades)
        options.append((round(bits), (*grades, counts)))
    return min(options, key=lambda option: option[0])[1]


def _entropy(counts: NDArray[np.int64]) -> float:
    """Return the bits of all symbols, if each row of `counts` has a table of its own."""
    totals = np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return float(-(counts * np.log2(np.maximum(counts, 1) / totals)).sum())


def _contexts(row_grades: Symbols, column_grades: Symbols) -> Symbols:
    """Return the table of each weight of these rows, flat and row by row."""
    return np.add.outer(row_grades, column_grades).ravel()


def _tables(histograms: list[Symbols]) -> Tables:
    """Return tables over the levels from minus to plus the largest. Both signs are as likely."""
    weights = np.zeros((len(histograms), max(map(len, histograms))))
    for row, histogram in zip(weights, histograms, strict=True):
        row[: len(histogram)] = streams.FREQUENCIES[histogram]
    weights[~weights.any(axis=1), 0] = 1
    weights[:, 0] *= 2
    return ans.make_tables(np.concatenate([weights[:, :0:-1], weights], axis=1))


def decode(data: bytes, bits: int, rows: int, columns: int) -> Symbols:
    """Read the uint8 [rows, columns] that `encode` wrote."""
    row_data, column_data, table_data, words = islice(unframe(data[1:]), 5)
    row_grades = streams.decode(row_data, _GRADE_BITS, rows)
    column_grades = streams.decode(column_data, _GRADE_BITS, columns)
    parts = islice(unframe(table_data), 2 * _GRADES)
    histograms = [np.frombuffer(part, np.uint8) for part in parts]
    center = 2 ** (bits - 1)
    has_all_tables = len(histograms) > int(row_grades.max()) + int(column_grades.max())
    if not has_all_tables or not 0 < max(map(len, histograms)) <= center:
        raise DamagedError("its codes have wrong tables")

    tables = _tables(histograms)
    largest = tables.shape[1] // 2 - 1
    decoder = ans.Decoder(tables, words)
    codes = np.empty((rows, columns), np.uint8)
    for block in streams.row_blocks(rows, columns):
        contexts = _contexts(row_grades[block], column_grades)
        symbols = decoder.pop(len(contexts), contexts)
        codes[block] = symbols.reshape(-1, columns) + np.uint8(center - largest)
    decoder.finish()
    return codes
