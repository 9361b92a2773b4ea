"""Numbers as spreadsheets spell them, with a decimal point or a decimal comma."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from runner.plugin_api import UserError

from .table import Column

Decimal = Literal["point", "comma"]
_MISSING = {"", "nan", "n/a", "#n/a", "null", "<na>"}
# In a column of text these may be meant, as North America or a category of its own.
_MISSING_NUMBER = _MISSING | {"na", "none", "?", "-", ".", "inf", "-inf"}
_LARGEST = float(np.finfo(np.float32).max)
# Most cells are whole, or have decimals that can't be a group of thousands.
_PLAIN = re.compile(r"-?\d+(\.(?:\d\d?|\d{4,}))?")
_DECORATION = re.compile("^[$€£¥']\\s*|(?<=^[-+(])[$€£¥]|\\s*[$€£¥]$")
_SPACES = " '\xa0\u202f\u2009\u2019"


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands}{_SPACES}]\d{{3}})+"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?")


_SPELLINGS = {
    "point": (_pattern(".", ","), str.maketrans("", "", "," + _SPACES)),
    "comma": (_pattern(",", "."), str.maketrans(",", ".", "." + _SPACES)),
}


def is_missing(cell: str, number: bool = False) -> bool:
    return cell.casefold() in (_MISSING_NUMBER if number else _MISSING)


def readings(cell: str) -> tuple[float | None, float | None]:
    """The cell's value if decimals follow a point, and if they follow a comma."""
    if plain_number := _PLAIN.fullmatch(cell):
        return float(cell), None if plain_number[1] else float(cell)
    cell = _DECORATION.sub("", cell.replace("\u2212", "-"))
    if cell.startswith("(") and cell.endswith(")"):
        cell = "-" + cell[1:-1]
    scale = 100 if cell.endswith("%") else 1
    cell = cell.removesuffix("%").rstrip()
    point, comma = (
        float(cell.translate(plain)) / scale if pattern.fullmatch(cell) else None
        for pattern, plain in _SPELLINGS.values()
    )
    return point, comma


def is_numeric(cells: Sequence[str]) -> bool:
    """Whether at least half are numbers: the rest are then typos, not categories."""
    sample = cells[:: 1 + len(cells) // 1000]
    votes = [readings(cell) != (None, None) for cell in sample if not is_missing(cell, number=True)]
    return 2 * sum(votes) >= len(votes)


def read_numbers(
    columns: list[Column], decimal: Decimal | None, delimiter: str, fix: str
) -> list[NDArray[np.float64]]:
    """The values of one file's numeric columns. `fix` ends the message about a cell of text."""
    both = [_both_readings(column, fix) for column in columns]
    # A cell that has only one reading, such as 0,5, shows how its neighbours are meant.
    shown = [{side for side in (0, 1) if np.isnan(values[:, 1 - side]).any()} for values in both]
    in_file = set().union(*shown)
    results = []
    for column, values, in_column in zip(columns, both, shown, strict=True):
        sides = {list(_SPELLINGS).index(decimal)} if decimal else in_column or in_file
        unclear = np.flatnonzero(values[:, 0] != values[:, 1])
        if len(sides) != 1 and not in_column and len(unclear):
            # Between commas, 1.234 is plain; 1,234 never is.
            unclear = unclear[
                [delimiter != "," or "," in column.cells[row] for row in unclear.tolist()]
            ]
            if len(unclear):
                point, comma = values[unclear[0]]
                raise UserError(
                    f'{column.place(unclear[0])}: "{column.cells[unclear[0]]}" may be {point:g} or '
                    f"{comma:g}. Set data.decimal=point for the first, or comma for the second."
                )
        side = min(sides or {0}, key=lambda side: np.isnan(values[:, side]).sum())
        if len(wrong := np.flatnonzero(np.isnan(values[:, side]))):
            raise UserError(
                f'{column.place(wrong[0])}: "{column.cells[wrong[0]]}" is not a number with a '
                f"decimal {list(_SPELLINGS)[side]}, as "
                + ("data.decimal says." if decimal else "others in the column are.")
                + " Write all numbers in one way."
            )
        results.append(values[:, side])
    return results


def _both_readings(column: Column, fix: str) -> NDArray[np.float64]:
    distinct = {cell: index for index, cell in enumerate(set(column.cells))}
    indices = np.fromiter(map(distinct.__getitem__, column.cells), np.int64)
    values = np.array([readings(cell) for cell in distinct], np.float64)[indices]
    for row in np.flatnonzero(~(np.abs(values) <= _LARGEST).any(1))[:1]:
        cell = column.cells[row]
        if is_missing(cell, number=True):
            raise missing_value(column, row)
        problem = f"is not a number.{fix}" if np.isnan(values[row]).all() else "is too large."
        raise UserError(f'{column.place(row)}: "{cell[:50]}" {problem}')
    return values


def missing_value(column: Column, row: int) -> UserError:
    shown = f'"{column.cells[row]}" is no value' if column.cells[row] else "is empty"
    return UserError(f"{column.place(row)}: {shown}. Fill it in, or remove the row or the column.")
