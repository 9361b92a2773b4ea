"""A table in memory. Whatever the file's format, a cell is trimmed text, and "" if it is empty."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from runner.plugin_api import UserError, suggest

Mask = NDArray[np.bool_]
BLANK = " \t\n\xa0\u2009\u200b\u202f\u3000"
MAX_CELLS = 2**28


@contextmanager
def system_memory() -> Iterator[None]:
    """Have Arrow allocate as numpy does. Its own pool keeps what is freed from all other use."""
    pool = pa.default_memory_pool()
    pa.set_memory_pool(pa.system_memory_pool())
    try:
        yield
    finally:
        pa.set_memory_pool(pool)


def composed(text: str) -> str:
    """Write each accented letter as one character. macOS often saves it as two."""
    return unicodedata.normalize("NFC", text)


def column_key(name: str) -> str:
    """Reduce a name to what tells columns apart: not case, spaces, hyphens or underscores."""
    words = composed(name).casefold().replace("_", " ").replace("-", " ").split()
    return "".join(words)


@attrs.frozen(eq=False)
class Column:
    """One column of one file.

    Attributes:
        cells: an Arrow array of strings, which takes a fraction of the memory of Python's.
        lines: where each row stands in the file, counted from 1.
        unit: what `lines` counts: "line", or "row" in a binary file.
        unsupported_reason: why the cells can't be used. It matters only if the column is.
    """

    file: Path
    name: str
    cells: Any
    lines: NDArray[np.int64]
    unit: str = "line"
    unsupported_reason: str | None = None

    def __len__(self) -> int:
        return len(self.lines)

    def is_empty(self) -> bool:
        return not self.where(bool).any()

    def place(self, row: int) -> str:
        return f'{self.file}, {self.unit} {self.lines[row]}, column "{self.name}"'

    def cell(self, row: int) -> str:
        return composed(self.cells[row].as_py())

    def texts(self) -> list[str]:
        return [composed(cell) for cell in self.cells.to_pylist()]

    def distinct(self) -> tuple[list[str], NDArray[np.int32]]:
        """Return the different cells in order of appearance, and each row's index among them."""
        encoded = self.cells.dictionary_encode()
        cells = [composed(cell) for cell in encoded.dictionary.to_pylist()]
        return cells, encoded.indices.to_numpy()

    def where(self, test: Callable[[str], bool]) -> Mask:
        """Mark the rows whose cell passes `test`, which sees each different cell once."""
        cells, indices = self.distinct()
        passes = np.array([test(cell) for cell in cells], bool)
        return passes[indices]

    def filter(self, keep: Mask) -> "Column":
        return attrs.evolve(self, cells=self.cells.filter(keep), lines=self.lines[keep])


@attrs.frozen(eq=False)
class Table:
    """The columns of one file. `delimiter` is None for JSON Lines and Parquet."""

    file: Path
    columns: list[Column]
    delimiter: str | None = None

    def __attrs_post_init__(self) -> None:
        seen = set()
        for column in self.columns:
            if column.name in seen:
                raise UserError(f'{self.file}: two columns are "{column.name}". Rename one.')
            seen.add(column.name)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def without_empty_end(self) -> "Table":
        """Drop an empty last column. Without a header, it is a delimiter that ends each line."""
        if self.columns[-1].is_empty():
            return attrs.evolve(self, columns=self.columns[:-1])
        return self

    def column(self, name: str, key: str = "") -> Column:
        """Find a column by its exact name, else by `column_key`. `key` begins the messages."""
        for column in self.columns:
            if column.name == name:
                return column
        wanted = column_key(name)
        alike = [column for column in self.columns if column_key(column.name) == wanted]
        if len(alike) > 1:
            raise UserError(
                f'{key}{self.file}: "{name}" may be the column "{alike[0].name}" or '
                f'"{alike[1].name}". Spell it exactly.'
            )
        if not alike:
            raise UserError(f'{key}{self.file} has no column "{name}".{suggest(name, self.names)}')
        return alike[0]

    def select(self, names: Sequence[str], key: str = "") -> dict[str, Column]:
        """Find a usable column of its own for each name."""
        by_exact_name = {column.name: column for column in self.columns}
        selected = {name: by_exact_name.get(name) or self.column(name, key) for name in names}
        owners: dict[str, str] = {}
        for name, column in selected.items():
            if column.unsupported_reason:
                raise UserError(
                    f'{self.file}, column "{column.name}": {column.unsupported_reason}. Save '
                    "numbers or text in it, or leave it out with data.ignore."
                )
            owner = owners.setdefault(column.name, name)
            if owner != name:
                raise UserError(
                    f'{key}{self.file} has one column "{column.name}", but needs both "{owner}" '
                    f'and "{name}". Add the other.'
                )
        return selected


def cells_by_column(rows: Iterator[list[str]], width: int) -> list[Any]:
    """Turn an iterator over rows of `width` strings into an Arrow array for each column."""
    # A few rows at a time, so that the Python strings of a whole table never exist at once.
    rows_at_once = max(64, 2**15 // width)
    parts = [[pa.array([], pa.string())] for _ in range(width)]
    while True:
        chunk = list(islice(rows, rows_at_once))
        if not chunk:
            break
        for column_parts, cells in zip(parts, zip(*chunk, strict=True), strict=True):
            column_parts.append(pa.array(cells, pa.string()))
    return join_parts(parts)


def join_parts(parts: list[list[Any]]) -> list[Any]:
    """Join each column's Arrow arrays into one, and free them along the way."""
    columns = []
    for column_parts in parts:
        columns.append(pa.concat_arrays(column_parts))
        column_parts.clear()
    return columns
