"""Read JSON Lines: an object on each line, whose keys are the columns.

pyarrow's JSON reader infers a type for each column, which rewrites labels such as 1.10 and
refuses a number beside "NA". Python's can keep every number as it is written.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from runner.plugin_api import UserError

from .columns import BLANK, MAX_CELLS, Column, Table, cells_by_column, composed


def read_json_lines(file: Path, lines: list[str]) -> Table:
    """Read the objects. A key that an object lacks is an empty cell, as is null."""
    # The first pass finds the columns, since any line may bring a new key.
    keys: dict[str, None] = {}
    numbers = []
    for number, record in _records(file, lines):
        keys.update(dict.fromkeys(record))
        numbers.append(number)
    if not keys:
        raise UserError(f"{file}: is empty. It needs an object on a line for each sample.")
    if len(keys) * len(numbers) > MAX_CELLS:
        raise UserError(
            f"{file}: {len(numbers):,} rows of {len(keys):,} keys are over the limit of "
            f"{MAX_CELLS:,} cells. Use the same keys on every line."
        )

    unsupported: dict[str, str] = {}
    rows = (_row(record, keys, number, unsupported) for number, record in _records(file, lines))
    try:
        arrays = cells_by_column(rows, len(keys))
    except UnicodeEncodeError as error:
        raise UserError(
            f"{file}: {error.object[:50]!r} has half of a Unicode character. Correct it."
        ) from error
    line_numbers = np.array(numbers)
    columns = []
    for key, cells in zip(keys, arrays, strict=True):
        name = composed(key.strip(BLANK))
        reason = unsupported.get(key)
        columns.append(Column(file, name, cells, line_numbers, unsupported_reason=reason))
    return Table(file, columns)


def _records(file: Path, lines: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    decoder = json.JSONDecoder(
        parse_float=str, parse_int=str, parse_constant=_constant, object_pairs_hook=_unique_keys
    )
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            record = decoder.decode(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise UserError(
                f"{file}, line {number}: can't be read as JSON ({cause}). Write one whole object "
                "on each line."
            ) from error
        if not isinstance(record, dict):
            raise UserError(
                f'{file}, line {number}: is not a JSON object. Write it as {{"column": value}}.'
            )
        yield number, record


def _constant(name: str) -> str:
    """Spell Python's NaN, Infinity and -Infinity as a CSV file would."""
    return name.replace("Infinity", "inf")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError("it has a key twice")
    return record


def _row(
    record: dict[str, Any], keys: dict[str, None], line: int, unsupported: dict[str, str]
) -> list[str]:
    """Return the record's cells. A key with a nested value is noted in `unsupported`."""
    cells = []
    for key in keys:
        value = record.get(key)
        if isinstance(value, str):
            cells.append(value.strip(BLANK))
        elif isinstance(value, bool):
            cells.append(json.dumps(value))
        else:
            if value is not None:
                unsupported.setdefault(key, f"holds a list or an object on line {line}")
            cells.append("")
    return cells
