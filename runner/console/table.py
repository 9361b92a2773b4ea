"""Print a table on the terminal."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from runner.console.text import escape_line

# A tuple is a cell of several lines, of which the empty ones are left out.
Cell = str | int | tuple[str, ...] | None
_WIDTH_IN_A_LOG = 240


def print_table(
    headings: Sequence[Cell], rows: Iterable[Sequence[Cell]], *, text_columns: int = 1
) -> None:
    """Print a table whose first `text_columns` hold text, and whose others hold numbers.

    No cell is read as markup or as a control code, and none is cut short.
    """
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), pad_edge=False, show_edge=False)
    for heading in headings[:text_columns]:
        table.add_column(_text(heading), overflow="fold")
    for heading in headings[text_columns:]:
        table.add_column(_text(heading), overflow="fold", justify="right")
    for row in rows:
        table.add_row(*map(_text, row))

    console = Console(markup=False, highlight=False, emoji=False)
    if not sys.stdout.isatty():
        console.width = _WIDTH_IN_A_LOG
    console.line()
    console.print(table)
    console.line()


def _text(cell: Cell) -> str:
    if cell is None:
        return ""
    if isinstance(cell, tuple):
        return "\n".join(escape_line(line) for line in cell if line)
    return escape_line(str(cell))
