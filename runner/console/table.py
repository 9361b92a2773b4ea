"""Print a table on the terminal."""

import sys
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from runner.console.text import escape_line

# A tuple is a cell of several lines, of which the empty ones are left out.
Cell = str | int | tuple[str, ...] | None
# A heading, then the cells under it.
Column = tuple[str, ...]
_WIDTH_IN_A_LOG = 240
_GAP = 2


def print_table(
    headings: Sequence[Cell], rows: Iterable[Sequence[Cell]], *, text_columns: int = 1
) -> None:
    """Print a table whose first `text_columns` hold text, and whose others hold numbers.

    No cell is read as markup or as a control code. In a narrow terminal the text is folded, and
    many columns of numbers are split over two tables, so that no number is broken.
    """
    console = Console(markup=False, highlight=False, emoji=False)
    if not sys.stdout.isatty():
        console.width = _WIDTH_IN_A_LOG

    lines = [[_text(cell) for cell in line] for line in (headings, *rows)]
    columns = list(zip_longest(*lines, fillvalue=""))
    texts = columns[:text_columns]
    numbers = columns[text_columns:]
    parts = [numbers]
    if _width(columns) > console.width and _width(numbers) > console.width / 2:
        half = len(numbers) // 2
        parts = [numbers[:half], numbers[half:]]

    for part in parts:
        console.line()
        console.print(_table(texts, part))
    console.line()


def _table(texts: list[Column], numbers: list[Column]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), pad_edge=False, show_edge=False)
    for heading, *_ in texts:
        table.add_column(heading, overflow="fold")
    for heading, *_ in numbers:
        table.add_column(heading, no_wrap=True, justify="right")
    _, *rows = zip(*texts, *numbers, strict=True)
    for row in rows:
        table.add_row(*row)
    return table


def _width(columns: list[Column]) -> int:
    """Measure how wide the columns are when nothing is folded."""
    width = _GAP * (len(columns) - 1)
    for column in columns:
        width += max(cell_len(line) for cell in column for line in cell.split("\n"))
    return width


def _text(cell: Cell) -> str:
    if cell is None:
        return ""
    if isinstance(cell, tuple):
        return "\n".join(escape_line(line) for line in cell if line)
    return escape_line(str(cell))
