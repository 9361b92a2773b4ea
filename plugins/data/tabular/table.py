"""Finding the header and the rows in a CSV file, however it was saved."""

import csv
import io
import logging
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import attrs

from runner.plugin_api import UserError, read_text, suggest

log = logging.getLogger(__name__)
_DELIMITERS = ",;\t|"
_BLANK = " \t\n\xa0\u2009\u200b\u202f\u3000"
_HEADER_WITHIN = 50  # rows
_TOTAL = re.compile(r"(grand |sub-?)?(totals?|sum|summe|gesamt|average|mean)\W*", re.IGNORECASE)


def column_key(name: str) -> str:
    """What a column is known by: case, spaces, hyphens and underscores make no difference."""
    return re.sub(r"[\s_-]+", "", name.casefold())


@attrs.frozen
class Column:
    file: Path
    name: str
    cells: Sequence[str]
    lines: Sequence[int]

    def place(self, row: int) -> str:
        return f'{self.file}, line {self.lines[row]}, column "{self.name}"'


@attrs.frozen
class Table:
    file: Path
    delimiter: str
    columns: dict[str, Column]  # by `column_key`
    lines: Sequence[int]

    def column(self, name: str, key: str = "") -> Column:
        if found := self.columns.get(column_key(name)):
            return found
        names = [column.name for column in self.columns.values()]
        raise UserError(f'{key}{self.file} has no column "{name}".{suggest(name, names)}')


def read_table(
    file: Path, wanted: Sequence[str], key: str = "", encoding: str | None = None
) -> Table:
    """The table whose header has the `wanted` columns. `key` begins the message if none has."""
    text = unicodedata.normalize("NFC", read_text(file, encoding=encoding))
    delimiter, header_line, header = _find_header(file, text, wanted)
    keys = list(map(column_key, header))
    rows, lines = [], []
    for line, row in _rows(file, text, delimiter, strict=True):
        is_comment = len(row) == 1 and row[0].startswith("#")
        is_header = column_key(row[0]) == keys[0] and list(map(column_key, row)) == keys
        if line <= header_line or (len(header) > 1 and (is_comment or is_header)):
            continue
        if any(row[len(header) :]) or any(header[len(row) :]):
            raise UserError(
                f"{file}, line {line}: has {len(row)} cell(s), but the header on line "
                f"{header_line} has {len(header)}. Complete or remove the row, and put cells that "
                f"hold {delimiter!r} in double quotes."
            )
        rows.append(row + [""] * (len(header) - len(row)))
        lines.append(line)
    columns: dict[str, Column] = {}
    by_column = zip(*rows, strict=False) if rows else [()] * len(header)
    for index, (name, cells) in enumerate(zip(header, by_column, strict=False)):
        if not name or name == "Unnamed: 0":
            if not any(cells):
                continue
            if index == 0 and len(set(cells)) == len(cells):
                log.info("%s: the first column has no name, so it is left out as an index.", file)
                continue
            raise UserError(f"{file}, line {header_line}: column {index + 1} has no name. Name it.")
        if keys[index] in columns:
            raise UserError(f'{file}, line {header_line}: two columns are "{name}". Rename one.')
        columns[keys[index]] = Column(file, name, cells, lines)
    table = Table(file, delimiter, columns, lines)
    for name in wanted:
        table.column(name, key)
    if not rows:
        raise UserError(f"{file}: has no rows below the header on line {header_line}. Add some.")
    first = next(iter(columns.values())).cells
    if len(columns) > 1 and _TOTAL.fullmatch(first[-1]) and first.count(first[-1]) == 1:
        raise UserError(f'{file}, line {lines[-1]}: "{first[-1]}" is not a sample. Remove the row.')
    return table


def _rows(file: Path, text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Rows that are not empty, trimmed, each with the line that it starts on."""
    source = io.StringIO(text)
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True)
    line, start = 1, 0
    try:
        for row in reader:
            # An open quote swallows the rows below, up to the next quote or the end of the file.
            if strict and reader.line_num > line:
                record = io.StringIO(text[start : source.tell()])
                next(csv.reader(record, reader.dialect, strict=True))
            # Interned, because a large table has few different cells.
            if any(cells := [sys.intern(cell.strip(_BLANK)) for cell in row]):
                yield line, cells
            line, start = reader.line_num + 1, source.tell()
    except csv.Error as error:
        if strict:
            raise UserError(
                f"{file}, line {line}: can't be read as CSV ({error}). Close its quotes, and "
                'write a quote inside a cell as "".'
            ) from error


def _find_header(file: Path, text: str, wanted: Sequence[str]) -> tuple[str, int, list[str]]:
    """The delimiter, line and names of the first row that best has the wanted columns."""
    keys = set(map(column_key, wanted))
    candidates = []
    for delimiter in _DELIMITERS:
        rows = list(islice(_rows(file, text[: 2**22], delimiter, False), 2 * _HEADER_WITHIN))
        for index, (line, row) in enumerate(rows[:_HEADER_WITHIN]):
            below = Counter(len(other) for _, other in rows[index + 1 :]).most_common(1)
            fits = not below or below[0][0] == len(row)
            found = len(keys.intersection(map(column_key, row)))
            # A title may name a column too, but it fills fewer cells than the header does.
            filled = sum(map(bool, row)) if found or fits else 0
            if found and _is_sample([other for _, other in rows], index):
                found = 0
            candidates.append(((found, filled, fits, -line), delimiter, line, row))
    if not candidates:
        raise UserError(f"{file}: is empty. It needs a header and a row for each sample.")
    _, delimiter, line, header = max(candidates, key=lambda candidate: candidate[0])
    return delimiter, line, header


def _is_sample(rows: list[list[str]], index: int) -> bool:
    """Whether a row stands below a full one, and has numbers or shares cells with later rows."""
    row = rows[index]
    if not any(sum(map(bool, above)) >= sum(map(bool, row)) > 1 for above in rows[:index]):
        return False
    later = (other for other in rows[index + 1 :] if other != row)
    repeats = any(a and a == b for other in later for a, b in zip(row, other, strict=False))
    return repeats or any(re.fullmatch(r"[-+]?[\d.,]+", cell) for cell in row)
