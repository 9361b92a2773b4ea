"""Split lines of delimited text into rows, and never let a stray quote merge them.

Lines without quotes go through pyarrow, which is ten times as fast as Python's reader. That one
takes the rest, since it can tell a row's line, and knows a quote after a space: `1, "a, b"`.
"""

import csv
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import pyarrow as pa
import pyarrow.compute as pc

from runner.plugin_api import UserError

from .columns import BLANK, join_parts
from .numbers import looks_like_number

log = logging.getLogger(__name__)
_LINES_AT_ONCE = 8192
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')


@attrs.frozen
class Record:
    """A row's trimmed cells, and its first and last line, counted from 1."""

    cells: list[str]
    line: int
    last_line: int


def split_plain_lines(lines: list[str], delimiter: str, width: int) -> list[Any] | None:
    """Return an Arrow array for each column, if every line is a whole row without quotes."""
    if not lines or delimiter == " ":  # several spaces are one delimiter
        return None
    if any('"' in line or line.count(delimiter) != width - 1 for line in lines):
        return None
    parts: list[list[Any]] = [[] for _ in range(width)]
    for start in range(0, len(lines), _LINES_AT_ONCE):
        rows = pc.split_pattern(pa.array(lines[start : start + _LINES_AT_ONCE]), delimiter)
        for index, column_parts in enumerate(parts):
            column_parts.append(pc.utf8_trim(pc.list_element(rows, index), BLANK))
    return join_parts(parts)


def split_records(lines: list[str], delimiter: str, quotes: bool) -> Iterator[Record]:
    """Yield the rows that are not empty. A `csv.Error` has the failing row's line as `args[1]`."""
    reader = csv.reader(
        (line + "\n" for line in lines),
        delimiter=delimiter,
        skipinitialspace=True,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
    )
    first_line = 1
    try:
        for row in reader:
            cells = [cell.strip(BLANK) for cell in row]
            if any(cells):
                yield Record(cells, first_line, reader.line_num)
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(str(error), first_line) from error


def has_stray_quotes(file: Path, lines: list[str], first_line: int, width: int) -> bool:
    """Tell whether tab-separated lines hold their quotes as text, as many corpora do.

    They do if each line is a whole row, and some cell opens a quote without being a quoted cell.
    """
    stray_line = None
    for number, line in enumerate(lines[first_line - 1 :], start=first_line):
        if not line.strip():
            continue
        if line.count("\t") != width - 1:
            return False
        if stray_line is None and '"' in line:
            cells = [cell.strip(BLANK) for cell in line.split("\t")]
            if any(cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for cell in cells):
                stray_line = number
    if stray_line is None:
        return False
    log.warning(
        "%s, line %d: has a quote that encloses no cell, so all quotes are kept as text. Set "
        "data.quotes=false to confirm that, or true to overrule it.",
        file,
        stray_line,
    )
    return True


def check_quotes_close(file: Path, lines: list[str], record: Record, delimiter: str) -> None:
    """Refuse an open quote. It swallows the rows below, up to the next quote or the file's end."""
    spanned = [line + "\n" for line in lines[record.line - 1 : record.last_line]]
    try:
        next(csv.reader(spanned, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise unreadable(file, record.line, str(error)) from error


def check_rows_not_merged(
    file: Path, lines: list[str], record: Record, delimiter: str, examples: list[list[str]]
) -> None:
    """Refuse a row of several lines, if each of them would pass for a row like the `examples`."""
    spanned = lines[record.line - 1 : record.last_line]
    rows = [line.split(delimiter) for line in spanned if line.strip()]
    width = len(record.cells)
    if len(rows) < 2 or width < 2 or any(len(row) != width for row in rows):
        return
    for index in range(width):
        known = {example[index] for example in examples if len(example) == width}
        cells = [row[index].strip(BLANK + '"') for row in rows]
        if all(cell and (cell in known or looks_like_number(cell)) for cell in cells):
            raise UserError(
                f"{file}, line {record.line}: a quote joins the lines up to {record.last_line} "
                "into one row, though each looks like a row of its own. Set data.quotes=false to "
                "keep quotes as text, or data.quotes=true if it is one row."
            )


def unreadable(file: Path, line: int, cause: str) -> UserError:
    return UserError(
        f"{file}, line {line}: can't be read as CSV ({cause}). Close its quotes, and write a "
        'quote inside a cell as "". If quotes are plain text in this file, set data.quotes=false.'
    )
