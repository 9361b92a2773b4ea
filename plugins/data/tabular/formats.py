"""Read a table in whichever format its content shows."""

import re
from collections.abc import Sequence
from pathlib import Path

from runner.plugin_api import UserError, read_text

from .columns import Table
from .delimited import read_delimited
from .json_lines import read_json_lines
from .options import TableOptions
from .parquet import is_parquet, read_parquet

_JSON_OBJECT = re.compile(r'\s*\{\s*"')
_JSON_ARRAY = re.compile(r'\s*\[\s*\{\s*"')


def read_table(file: Path, wanted: Sequence[str], options: TableOptions) -> Table:
    """Read one file. In delimited text, the `wanted` columns help to find the header."""
    if is_parquet(file):
        return read_parquet(file)
    text = read_text(file, encoding=options.encoding)
    if _JSON_ARRAY.match(text):
        raise UserError(
            f"{file}: is one JSON array. Save it as JSON Lines, with an object on each line."
        )
    is_json = _JSON_OBJECT.match(text) or file.suffix.lower() in (".jsonl", ".ndjson")
    lines = text.removesuffix("\n").split("\n")
    del text  # it may be large
    if is_json:
        return read_json_lines(file, lines)
    return read_delimited(file, lines, wanted, options)
