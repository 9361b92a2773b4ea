"""Read CSV and TSV files as people save them, with titles, comments and index columns."""

import csv
import logging
import re
from array import array
from collections.abc import Iterator, MutableSequence, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.plugin_api import UserError

from .columns import Column, Table, cells_by_column, column_key
from .layout import Layout, find_layout, is_comment
from .numbers import both_readings, is_numeric
from .options import TableOptions
from .records import (
    check_quotes_close,
    check_rows_not_merged,
    has_stray_quotes,
    split_plain_lines,
    split_records,
    unreadable,
)

log = logging.getLogger(__name__)
_SUMMARY = re.compile(
    r"(grand |sub-?)?(totals?|sum|summe|gesamt|(?P<mean>average|mean))\W*", re.IGNORECASE
)


def read_delimited(
    file: Path, lines: list[str], wanted: Sequence[str], options: TableOptions
) -> Table:
    layout = find_layout(file, lines, wanted, options)
    columns = _read_plain(file, lines, layout)
    if columns is None:
        columns = _read_row_by_row(file, lines, layout, options.quotes)
    columns = [
        column for index, column in enumerate(columns) if not _is_left_out(column, index, layout)
    ]
    _check_last_row_is_no_summary(columns)
    return Table(file, columns, layout.delimiter)


def _read_plain(file: Path, lines: list[str], layout: Layout) -> list[Column] | None:
    """Read a file in which every line below the header is a sample. Return None for others."""
    skipped = layout.first_line
    if not layout.has_header:
        skipped -= 1
    if any(line.count('"') % 2 for line in lines[:skipped]):
        return None  # the header may go on below
    arrays = split_plain_lines(lines[skipped:], layout.delimiter, len(layout.names))
    if arrays is None:
        return None
    numbers = np.arange(skipped, len(lines)) + 1
    columns = _as_columns(file, layout, arrays, numbers)
    # An empty row and a repeated header both show in the last cell, which is often a label.
    suspects = ("", column_key(layout.names[-1]))
    if columns[-1].where(lambda cell: column_key(cell) in suspects).any():
        return None
    return columns


def _read_row_by_row(
    file: Path, lines: list[str], layout: Layout, quotes: bool | None
) -> list[Column]:
    width = len(layout.names)
    is_tsv = layout.delimiter == "\t"
    if quotes is None and is_tsv and has_stray_quotes(file, lines, layout.first_line, width):
        quotes = False
    line_numbers = array("q")
    rows = _sample_rows(file, lines, layout, quotes, line_numbers)
    try:
        arrays = cells_by_column(rows, width)
    except csv.Error as error:
        cause, line = error.args
        raise unreadable(file, line, cause) from error
    if not line_numbers:
        raise UserError(
            f"{file}: has no rows below the header on line {layout.first_line}. Add some."
        )
    return _as_columns(file, layout, arrays, np.array(line_numbers))


def _as_columns(
    file: Path, layout: Layout, arrays: list[Any], lines: NDArray[np.int64]
) -> list[Column]:
    return [
        Column(file, name, cells, lines) for name, cells in zip(layout.names, arrays, strict=True)
    ]


def _sample_rows(
    file: Path,
    lines: list[str],
    layout: Layout,
    quotes: bool | None,
    line_numbers: MutableSequence[int],
) -> Iterator[list[str]]:
    """Yield the cells of each sample, and append its line to `line_numbers`."""
    width = len(layout.names)
    keys = list(map(column_key, layout.names))
    for record in split_records(lines, layout.delimiter, quotes is not False):
        cells = record.cells
        if record.last_line > record.line:
            check_quotes_close(file, lines, record, layout.delimiter)
            if quotes is None:
                check_rows_not_merged(file, lines, record, layout.delimiter, layout.examples)
        if width > 1 and is_comment(cells):
            continue
        if layout.has_header:
            if record.line <= layout.first_line:
                continue
            # Files that were joined repeat their header.
            begins_alike = width > 1 and column_key(cells[0]) == keys[0]
            if begins_alike and list(map(column_key, cells)) == keys:
                continue
        if len(cells) != width:
            cells = _fit_to_width(file, record.line, cells, layout)
        line_numbers.append(record.line)
        yield cells


def _fit_to_width(file: Path, line: int, cells: list[str], layout: Layout) -> list[str]:
    """Add or remove empty cells at the end of a row, where the header names no column."""
    width = len(layout.names)
    if any(cells[width:]) or any(layout.names[len(cells) :]):
        expected = f"most rows have {width}"
        if layout.has_header:
            expected = f"the header on line {layout.first_line} has {width}"
        raise UserError(
            f"{file}, line {line}: has {len(cells)} cell(s), but {expected}. Complete or remove "
            f"the row, and put cells that hold {layout.delimiter!r} in double quotes. If another "
            "character separates the cells, set data.delimiter."
        )
    return cells[:width] + [""] * (width - len(cells))


def _is_left_out(column: Column, index: int, layout: Layout) -> bool:
    """Tell whether a column has no name, and is empty or an index. Refuse other unnamed ones."""
    if column.name not in ("", "Unnamed: 0"):
        return False
    if column.is_empty():
        return True
    if index == 0 and len(column.cells.unique()) == len(column):
        log.info("%s: the first column has no name, so it is left out as an index.", column.file)
        return True
    raise UserError(
        f"{column.file}, line {layout.first_line}: column {index + 1} has no name. Name it."
    )


def _check_last_row_is_no_summary(columns: list[Column]) -> None:
    """Refuse a last row of totals. Its first word alone proves nothing: "average" is a grade."""
    if len(columns) < 2 or len(columns[0]) < 2:
        return
    first, *others = columns
    word = first.cell(-1)
    summary = _SUMMARY.fullmatch(word)
    if not summary or _last_cell_repeats(first):
        return
    above = np.arange(len(first)) < len(first) - 1
    place = f"{first.file}, line {first.lines[-1]}"
    if not is_numeric(first.filter(above)):
        texts = [column for column in others if column.cell(-1) and not is_numeric(column)]
        if any(map(_last_cell_repeats, texts)):
            return
        is_mean = bool(summary["mean"])
        if not any(_ends_like_a_summary(column, is_mean) for column in others):
            log.warning('%s: "%s" is read as a sample. If it is not, remove the row.', place, word)
            return
    raise UserError(
        f'{place}: "{word}" is not a sample. Remove the row or, if it is one, move it up.'
    )


def _last_cell_repeats(column: Column) -> bool:
    _, indices = column.distinct()
    return bool(indices[-1] in indices[:-1])


def _ends_like_a_summary(column: Column, is_mean: bool) -> bool:
    """Tell whether the last cell is empty, or about the sum or the mean of those above it."""
    if not column.cell(-1):
        return True
    for values in both_readings(column).T:
        above = values[:-1][np.isfinite(values[:-1])]
        if len(above):
            expected = above.mean() if is_mean else above.sum()
            if np.isclose(values[-1], expected, rtol=0.01):
                return True
    return False
