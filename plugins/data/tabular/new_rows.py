"""Prepare the rows of `predict.input` as the packed model's `DataInfo` records."""

from pathlib import Path
from typing import Any

import attrs

from runner.plugin_api import DataInfo, NewInputs, UserError

from ..arrays import unlabelled
from ..locations import existing
from ..tokens import is_missing_text, tokenize, tokenize_to_one_length
from .columns import Table, system_memory
from .features import encode, missing_tests
from .formats import read_table
from .options import TableOptions
from .samples import MissingTests, drop_missing, read_samples, refuse_missing, report_filled

_MISSING_FIX = (
    "Fill in the values, or remove the rows. A model fills them itself if it was made with "
    "data.missing=fill."
)


@system_memory()
def read_new_rows(path: Path, info: DataInfo, options: TableOptions) -> NewInputs:
    existing(path, "a table", "predict.input")
    recorded = info.preprocessing
    tests: MissingTests
    if "text" in recorded:
        fills = "fill" in recorded
        keys = [key for key in ("text", "second_text") if key in recorded]
        tests = {recorded[key]: is_missing_text for key in keys}
    else:
        fills = all("fill" in feature for feature in recorded["columns"])
        tests = missing_tests(recorded["columns"], fills or options.allows_missing)

    has_header = "no_header" not in recorded
    table = read_table(path, list(tests), attrs.evolve(options, header=has_header))
    if not has_header and table.delimiter is not None:
        table = _number_as_in_training(table, list(tests), recorded["no_header"])
    samples = read_samples(table, tests, options.decimal, "predict.input: ")
    if options.missing == "drop":
        samples = drop_missing(samples, list(tests))
    elif fills:
        report_filled(samples)
    else:
        refuse_missing([samples], _MISSING_FIX)

    column = samples.any_column
    names = [f"{column.unit} {line}" for line in column.lines]
    if "text" not in recorded:
        return unlabelled(encode(samples, recorded["columns"]), names)
    texts = [samples.columns[name].texts() for name in tests]
    length = info.input_shape[0]
    if recorded.get("padding") == "batch":
        return NewInputs(samples=tokenize(texts, recorded["tokenizer"], length), names=names)
    return unlabelled(tokenize_to_one_length(texts[0], recorded["tokenizer"], length), names)


def _number_as_in_training(table: Table, inputs: list[str], recorded: dict[str, Any]) -> Table:
    """Name a headerless file's columns: all of training's, all but the target, or the inputs."""
    everything = [str(index) for index in range(recorded["width"])]
    without_target = [name for name in everything if name != recorded["target"]]
    names_by_width = {len(names): names for names in (inputs, without_target, everything)}
    widths = {len(table.columns), len(table.without_empty_end().columns)} & names_by_width.keys()
    if not widths:
        raise UserError(
            f"predict.input: {table.file} has {len(table.columns)} column(s). Give the "
            f"{len(everything)} of the training file, with or without the target."
        )
    if len(widths) > 1:
        raise UserError(
            f"predict.input: every line of {table.file} ends with {table.delimiter!r}. If a value "
            "is missing there, write NaN. If not, remove that character."
        )
    pairs = zip(table.columns, names_by_width[widths.pop()], strict=False)
    columns = [attrs.evolve(column, name=name) for column, name in pairs]
    return attrs.evolve(table, columns=columns)
