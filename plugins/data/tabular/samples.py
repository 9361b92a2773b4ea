"""The columns of one file that a model uses, with their numbers read and their gaps found."""

import logging
from collections.abc import Callable, Iterable, Mapping

import attrs
import numpy as np

from runner.plugin_api import UserError, first_few, refuse

from .columns import Column, Mask, Table
from .numbers import Numbers, read_numbers
from .options import Decimal

log = logging.getLogger(__name__)
_LISTED_LINES = 20
# How to read each column: a test for a missing cell of text, or None for a column of numbers.
MissingTests = Mapping[str, Callable[[str], bool] | None]


@attrs.frozen(eq=False)
class TableSamples:
    """Each mapping goes by the names in the training file, which other files may spell otherwise.

    Attributes:
        numbers: the values of the numeric columns, with NaN where one is missing.
        missing: for every column, which rows have no value.
    """

    columns: dict[str, Column]
    numbers: dict[str, Numbers]
    missing: dict[str, Mask]

    def __len__(self) -> int:
        return len(self.any_column)

    @property
    def any_column(self) -> Column:
        """Return a column, for what all of them share: the file and the lines."""
        return next(iter(self.columns.values()))


def read_samples(
    table: Table, tests: MissingTests, decimal: Decimal | None, key: str = ""
) -> TableSamples:
    """Read the columns that `tests` names. `key` begins the message if one is absent."""
    columns = table.select(list(tests), key)
    numeric = [name for name, test in tests.items() if test is None]
    values = read_numbers(table, [columns[name] for name in numeric], decimal)
    numbers = dict(zip(numeric, values, strict=True))
    missing = {}
    for name, test in tests.items():
        if test is None:
            missing[name] = np.isnan(numbers[name])
        else:
            missing[name] = columns[name].where(test)
    return TableSamples(columns, numbers, missing)


def has_missing(files: Iterable[TableSamples]) -> bool:
    return any(mask.any() for samples in files for mask in samples.missing.values())


def refuse_missing(files: Iterable[TableSamples], fix: str) -> None:
    """Name the missing cells of all files and columns, if there are any, in one message."""
    problems = []
    for samples in files:
        for name, column in samples.columns.items():
            rows = np.flatnonzero(samples.missing[name])
            if len(rows):
                problems.append(_describe_missing(column, rows.tolist()))
    if problems:
        refuse([*problems, fix])


def _describe_missing(column: Column, rows: list[int]) -> str:
    first, *others = rows
    message = f"{column.place(first)}: is empty."
    if column.cell(first):
        message = f'{column.place(first)}: "{column.cell(first)}" is no value.'
    if not others:
        return message
    lines = first_few([str(column.lines[row]) for row in others], _LISTED_LINES)
    return f"{message} Also missing in {column.unit}(s) {lines}."


def drop_missing(samples: TableSamples, names: list[str]) -> TableSamples:
    """Drop the rows that lack a value in any of the named columns, and say so."""
    dropped = np.any([samples.missing[name] for name in names], axis=0)
    if not dropped.any():
        return samples
    file = samples.any_column.file
    counts = _count_missing(samples, names)
    if dropped.all():
        raise UserError(
            f"{file}: every row lacks a value, so none is left. Missing cells: {counts}. Leave "
            "columns out with data.ignore, or fill in the values."
        )
    log.warning(
        "%s: dropped %d of %d rows. Missing cells: %s.", file, dropped.sum(), len(samples), counts
    )
    keep = ~dropped
    return TableSamples(
        columns={name: column.filter(keep) for name, column in samples.columns.items()},
        numbers={name: values[keep] for name, values in samples.numbers.items()},
        missing={name: mask[keep] for name, mask in samples.missing.items()},
    )


def report_filled(samples: TableSamples) -> None:
    counts = _count_missing(samples, list(samples.columns))
    if counts:
        log.warning("%s: filled missing cells: %s.", samples.any_column.file, counts)


def _count_missing(samples: TableSamples, names: list[str]) -> str:
    counts = {name: samples.missing[name].sum() for name in names}
    return ", ".join(f'{count:,} in "{name}"' for name, count in counts.items() if count)
