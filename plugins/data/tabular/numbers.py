"""Read numbers as spreadsheets spell them, with a decimal point or a decimal comma."""

import re
import unicodedata
from typing import Any

import attrs
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from runner.plugin_api import UserError, refuse

from .columns import Column, Table
from .options import Decimal

Numbers = NDArray[np.float64]
# How cells say that they have no value, in lower case.
MISSING = frozenset({"", "nan", "n/a", "#n/a", "null", "<na>"})
_SPREADSHEET_ERRORS = {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
# In a column of text these may be meant, as North America or a category of its own.
MISSING_NUMBER = MISSING | _SPREADSHEET_ERRORS | {"na", "none", "?", "-", ".", "inf", "-inf"}

_LARGEST = float(np.finfo(np.float32).max)
_CURRENCY = re.compile("^[$€£¥']\\s*|(?<=^[-+(])[$€£¥]|\\s*[$€£¥]$")
_SPACES = " '\xa0\u202f\u2009\u2019"
# The minus sign, and the full-width signs of Chinese and Japanese keyboards.
_ASCII_SIGNS = str.maketrans("\u2212\uff0d\uff0b\uff0e\uff0c\uff05", "--+.,%")
_DIGITS_AND_MARKS = re.compile(r"[-+]?[\d.,]+(?:[eE][-+]?\d+)?")
_VOTERS = 1000  # cells that decide whether a column is numeric
# The two columns of `both_readings`.
_POINT = 0
_COMMA = 1
_DECIMALS = ("point", "comma")


def looks_like_number(cell: str) -> bool:
    """Judge one cell roughly, as is enough to tell a header from a sample."""
    return bool(_DIGITS_AND_MARKS.fullmatch(cell))


def is_missing_number(cell: str) -> bool:
    return cell.casefold() in MISSING_NUMBER


def both_readings(column: Column) -> Numbers:
    """Return [rows, 2]: each value if decimals follow a point, and a comma. NaN if it has none."""
    encoded = column.cells.dictionary_encode()  # most columns have few different cells
    values = _read_bare(encoded.dictionary)
    unread = np.isnan(values).all(1)
    if unread.any():
        cells = encoded.dictionary.filter(unread).to_pylist()
        bare, divisors = zip(*map(_strip_decoration, cells), strict=True)
        values[unread] = _read_bare(pa.array(bare, pa.string())) / np.array(divisors)[:, None]
    indices: NDArray[np.int32] = encoded.indices.to_numpy()
    return values[indices]


def _read_bare(cells: Any) -> Numbers:
    return np.column_stack([_read_spelling(cells, ".", ","), _read_spelling(cells, ",", ".")])


def _read_spelling(cells: Any, decimal: str, thousands: str) -> Numbers:
    """Read a whole Arrow array at once, which is many times as fast as a loop in Python."""
    separators = thousands + _SPACES
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+"
    number = rf"^[-+]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?$"
    matches = pc.match_substring_regex(cells, number)
    digits = pc.replace_substring(cells.filter(matches), thousands, "")
    # Replacing by a pattern is slow, and few files need it.
    if pc.any(pc.match_substring_regex(digits, f"[{_SPACES}]")).as_py():
        digits = pc.replace_substring_regex(digits, f"[{_SPACES}]", "")
    if decimal != ".":
        digits = pc.replace_substring(digits, decimal, ".")
    values = np.full(len(cells), np.nan)
    values[matches.to_numpy(zero_copy_only=False)] = digits.cast(pa.float64()).to_numpy()
    return values


def _strip_decoration(cell: str) -> tuple[str, int]:
    """Turn `$12`, `(3)` or `5%` into a bare number, and what to divide it by."""
    if not cell.isascii():
        cell = cell.translate(_ASCII_SIGNS)
        cell = re.sub(r"\d", lambda digit: str(unicodedata.decimal(digit[0])), cell)
    cell = _CURRENCY.sub("", cell)
    if cell.startswith("(") and cell.endswith(")"):
        cell = "-" + cell[1:-1]
    if cell.endswith("%"):
        return cell[:-1].rstrip(), 100
    return cell.rstrip(), 1


def share_of_numbers(column: Column) -> float:
    """Return the share of numbers among the cells that have a value; 1 if none has."""
    filled = column.filter(~column.where(is_missing_number))
    if not len(filled):
        return 1.0
    is_number = ~np.isnan(both_readings(filled)).all(1)
    return float(is_number.mean())


def is_numeric(column: Column) -> bool:
    """Tell whether at least half the cells are numbers: the rest are then typos, not categories."""
    step = 1 + len(column) // _VOTERS
    voters = attrs.evolve(column, cells=column.cells[::step], lines=column.lines[::step])
    if voters.where(is_missing_number).all():  # a column that is mostly empty
        voters = column
    return share_of_numbers(voters) >= 0.5


def read_numbers(table: Table, columns: list[Column], decimal: Decimal | None) -> list[Numbers]:
    """Return the values of one file's numeric columns, with NaN where one is missing."""
    reason = "data.decimal says" if decimal else "others in the column are"
    if table.delimiter is None:
        decimal = "point"
        reason = "JSON and Parquet have them"
    readings = [both_readings(column) for column in columns]
    refuse(filter(None, map(_describe_non_number, columns, readings)))
    shown_by_column = [_shown_spellings(values) for values in readings]
    shown_in_file = set().union(*shown_by_column)

    results = []
    for column, shown in zip(columns, shown_by_column, strict=True):
        values = readings.pop(0)  # so that its memory is freed along the way
        candidates = shown or shown_in_file
        if decimal:
            candidates = {_DECIMALS.index(decimal)}
        if len(candidates) != 1 and not shown:
            _check_unambiguous(column, values, table.delimiter)
        unread = np.isnan(values)
        spelling = min(candidates or {_POINT}, key=lambda side: unread[:, side].sum())
        wrong = np.flatnonzero(unread[:, spelling] & ~unread.all(1))
        if len(wrong):
            raise UserError(
                f'{column.place(wrong[0])}: "{column.cell(wrong[0])}" is not a number with a '
                f"decimal {_DECIMALS[spelling]}, as {reason}. Write all numbers in one way."
            )
        results.append(values[:, spelling].copy())
    return results


def _describe_non_number(column: Column, values: Numbers) -> str | None:
    """Name the column's first cell that is neither a usable number nor missing."""
    usable = np.abs(values) <= _LARGEST
    unusable = ~usable[:, _POINT] & ~usable[:, _COMMA]
    is_missing = column.filter(unusable).where(is_missing_number)
    wrong = np.flatnonzero(unusable)[~is_missing]
    if not len(wrong):
        return None
    row = wrong[0]
    problem = "is too large."
    if np.isnan(values[row]).all():
        problem = (
            "is not a number. Correct it, list the column in data.categorical if it holds "
            "categories, or leave it out with data.ignore."
        )
    return f'{column.place(row)}: "{column.cell(row)[:50]}" {problem}'


def _shown_spellings(values: Numbers) -> set[int]:
    """Find the spellings that some cell needs. One such as 0,5 shows how the others are meant."""
    is_read = ~np.isnan(values)
    shown = set()
    if (is_read[:, _POINT] & ~is_read[:, _COMMA]).any():
        shown.add(_POINT)
    if (is_read[:, _COMMA] & ~is_read[:, _POINT]).any():
        shown.add(_COMMA)
    return shown


def _check_unambiguous(column: Column, values: Numbers, delimiter: str | None) -> None:
    ambiguous = (values[:, _POINT] != values[:, _COMMA]) & ~np.isnan(values).all(1)
    if delimiter == ",":
        # Between commas, 1.234 is plain; 1,234 never is.
        ambiguous &= pc.match_substring(column.cells, ",").to_numpy(zero_copy_only=False)
    if ambiguous.any():
        row = int(ambiguous.argmax())
        point, comma = values[row]
        raise UserError(
            f'{column.place(row)}: "{column.cell(row)}" may be {point:g} or {comma:g}. Set '
            "data.decimal=point for the first, or comma for the second."
        )
