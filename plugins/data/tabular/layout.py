"""Find the delimiter and the header of delimited text, from its first rows."""

import csv
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path

import attrs

from runner.plugin_api import UserError

from .columns import column_key, composed
from .numbers import MISSING_NUMBER, looks_like_number
from .options import TableOptions
from .records import Record, split_records

log = logging.getLogger(__name__)
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # rows
_CHARACTERS_TO_SEARCH = 2**22


@attrs.frozen
class Layout:
    """How a file is laid out.

    Attributes:
        names: one for each cell of a row; "" where the header has none.
        first_line: the header's line or, without a header, that of the first sample.
        examples: the first rows below the header.
    """

    delimiter: str
    names: list[str]
    first_line: int
    has_header: bool
    examples: list[list[str]]


def find_layout(
    file: Path, lines: list[str], wanted: Sequence[str], options: TableOptions
) -> Layout:
    """Choose the delimiter and the header that best give the `wanted` columns."""
    start = _first_lines(lines)
    rows_by_delimiter = {}
    for delimiter in options.delimiter_character or _DELIMITERS:
        rows: list[Record] = []
        with suppress(csv.Error):  # the delimiter may be the wrong one
            records = split_records(start, delimiter, options.quotes is not False)
            rows.extend(islice(records, 2 * _HEADER_WITHIN))
        if rows:
            rows_by_delimiter[delimiter] = rows
    if not rows_by_delimiter:
        raise UserError(f"{file}: is empty. It needs a header and a row for each sample.")
    if options.header is False:
        return _layout_without_header(rows_by_delimiter)

    delimiter, index = _find_header(rows_by_delimiter, wanted)
    rows = rows_by_delimiter[delimiter]
    layout = _layout_below(rows[index:], delimiter)
    candidates = [layout]
    if index == 1 and not set(map(column_key, wanted)) & set(map(column_key, layout.names)):
        # With no known name to go by, a header that is one cell short passes for a title.
        candidates.append(_layout_below(rows, delimiter))
    for candidate in candidates:
        if _has_row_names(candidate, lines):
            return attrs.evolve(candidate, names=["", *candidate.names])
    if options.header is None:
        _check_header_is_no_sample(file, layout, wanted)
    return layout


def is_comment(cells: list[str]) -> bool:
    return len(cells) == 1 and cells[0].startswith("#")


def _first_lines(lines: list[str]) -> list[str]:
    characters = 0
    for count, line in enumerate(lines, start=1):
        characters += len(line) + 1
        if characters > _CHARACTERS_TO_SEARCH:
            return lines[:count]
    return lines


def _layout_without_header(rows_by_delimiter: dict[str, list[Record]]) -> Layout:
    """Take the delimiter that splits most rows alike, and name the columns 0, 1, 2 and so on."""
    candidates = []
    for delimiter, rows in rows_by_delimiter.items():
        width, count = Counter(len(row.cells) for row in rows).most_common(1)[0]
        # Commas come last, as they also stand in numbers and in text.
        rank = (width > 1, count / len(rows), delimiter != ",")
        candidates.append((rank, delimiter, width))
    _, delimiter, width = max(candidates, key=lambda candidate: candidate[0])
    rows = rows_by_delimiter[delimiter]
    names = [str(index) for index in range(width)]
    return Layout(delimiter, names, rows[0].line, False, [row.cells for row in rows])


def _find_header(
    rows_by_delimiter: dict[str, list[Record]], wanted: Sequence[str]
) -> tuple[str, int]:
    """Return the delimiter and the index of the first row that has the most wanted columns."""
    keys = set(map(column_key, wanted))
    candidates = []
    for delimiter, records in rows_by_delimiter.items():
        rows = [record.cells for record in records]
        for index, row in enumerate(rows[:_HEADER_WITHIN]):
            widths_below = Counter(map(len, rows[index + 1 :])).most_common(1)
            fits = not widths_below or widths_below[0][0] == len(row)
            found = len(keys.intersection(map(column_key, row)))
            # A title may name a column too, but it fills fewer cells than the header does.
            filled = 0
            if found or fits:
                filled = _count_filled(row)
            if found and _is_sample_below_header(rows, index):
                found = 0
            rank = (found, filled, fits, -records[index].line)
            candidates.append((rank, delimiter, index))
    _, delimiter, index = max(candidates, key=lambda candidate: candidate[0])
    return delimiter, index


def _layout_below(rows: list[Record], delimiter: str) -> Layout:
    """Take the first of the rows as the header."""
    header, *below = rows
    names = [composed(cell) for cell in header.cells]
    examples = [row.cells for row in below if row.cells != header.cells]
    return Layout(delimiter, names, header.line, True, examples)


def _count_filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _is_sample_below_header(rows: list[list[str]], index: int) -> bool:
    """Tell whether a row is below a full one, and has numbers or shares cells with later rows."""
    row = rows[index]
    filled = _count_filled(row)
    if filled < 2 or all(_count_filled(above) < filled for above in rows[:index]):
        return False
    for later in rows[index + 1 :]:
        shares_a_cell = any(a and a == b for a, b in zip(row, later, strict=False))
        if shares_a_cell and later != row:
            return True
    return any(map(looks_like_number, row))


def _has_row_names(layout: Layout, lines: list[str]) -> bool:
    """Tell whether each row begins with a name that has no cell in the header, as R writes."""
    rows = [row for row in layout.examples if not is_comment(row)]
    if any(len(row) != len(layout.names) + 1 for row in rows) or not any(row[-1] for row in rows):
        return False
    names = [row[0] for row in rows]
    if len(set(names)) < len(names):
        return False
    # Between commas, the extra cell could also be half of a name or of a number.
    counts_rows = names == [str(number) for number in range(1, len(rows) + 1)]
    quoted = lines[layout.first_line].startswith('"')
    return counts_rows or quoted or layout.delimiter == "\t"


def _check_header_is_no_sample(file: Path, layout: Layout, wanted: Sequence[str]) -> None:
    keys = set(map(column_key, wanted))
    rows = [row for row in layout.examples if len(row) == len(layout.names)]
    if not rows:
        return
    resembles_rows = False
    for name, cells in zip(layout.names, zip(*rows, strict=True), strict=True):
        if looks_like_number(name) or (name and name in cells):
            resembles_rows = True
        elif name.casefold() not in MISSING_NUMBER:
            # Above texts that never repeat, a word may be a name or one more text.
            free_text = len(set(cells)) == len(cells) and not any(map(looks_like_number, cells))
            if column_key(name) in keys or not free_text:
                return
    if not resembles_rows:
        return

    shown = layout.delimiter.join(layout.names)[:60]
    advice = (
        "If the file has no header, set data.header=false: its columns are then 0, 1, 2 and so "
        "on. If these are the columns' names, set data.header=true."
    )
    if not _are_serial_numbers([name for name in layout.names if looks_like_number(name)]):
        raise UserError(
            f'{file}, line {layout.first_line}: "{shown}" looks like a sample, not like a '
            f"header. {advice}"
        )
    log.warning(
        '%s, line %d: "%s" is read as the header. %s', file, layout.first_line, shown, advice
    )


def _are_serial_numbers(names: list[str]) -> bool:
    """Tell whether names are pandas' 0, 1, 2 in any order, or rise in even steps as years do."""
    if not all(name.isdecimal() and len(name) < 10 for name in names):
        return False
    numbers = list(map(int, names))
    steps = {second - first for first, second in pairwise(numbers)}
    if len(numbers) < 3:
        return steps == {1}
    return sorted(numbers) == list(range(len(numbers))) or (len(steps) == 1 and min(steps) > 0)
