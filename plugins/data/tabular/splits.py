"""From the files that `data.path` names to the splits that a model is trained and scored on."""

import logging
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner.plugin_api import DataInfo, Splits, UserError, suggest

from ..arrays import Arrays
from ..locations import split_files
from ..splitting import divide
from . import features as feature_columns
from . import targets as target_column
from .columns import Table, system_memory
from .features import Feature
from .formats import read_table
from .options import TableOptions
from .samples import (
    Samples,
    drop_missing,
    has_missing,
    read_samples,
    refuse_missing,
    report_filled,
)
from .tokens import is_missing_text, tokenize

log = logging.getLogger(__name__)
_MISSING_FIX = (
    "Set data.missing=drop to leave such rows out, or data.missing=fill to fill them from the "
    "training rows. Or leave a column out with data.ignore."
)


@attrs.frozen
class _Roles:
    """What each column is for, by its name in the training file. Inputs are texts or features."""

    target: str
    texts: list[str]
    features: list[str]
    categorical: list[str]


@system_memory()
def load_splits(options: TableOptions) -> Splits:
    # 1. Read the files, and give each column its role.
    paths = split_files(options.path, ".csv")
    tables = _read_tables(list(paths.values()), options)
    roles = _assign_roles(tables[0], options)

    # 2. Read the numbers, and refuse or drop what is missing.
    files, features = _complete_samples(tables, roles, options)

    # 3. Split the rows, evenly over the classes.
    pretrained = options.pretrained if roles.texts else None
    targets, class_names = target_column.read_targets(files, roles.target, options, pretrained)
    groups = np.zeros(len(targets))
    if class_names:
        groups = targets.numpy()
    counts = {split: len(samples) for split, samples in zip(paths, files, strict=True)}
    split_rows = divide(groups, counts, paths["train"])

    # 4. Make the inputs, with statistics from the training rows only.
    inputs: Tensor | dict[str, Tensor]
    if roles.texts:
        inputs, preprocessing = _text_inputs(files, roles.texts[0], options)
        width = inputs["input_ids"].shape[1]
    else:
        inputs, preprocessing = _feature_inputs(files, features, split_rows[0], options)
        width = inputs.shape[1]
    if options.header is False:
        preprocessing["no_header"] = {"width": len(tables[0].columns), "target": roles.target}

    train, val, test = map(Arrays(inputs, targets).take, split_rows)
    info = DataInfo(
        kind="classification" if class_names else "regression",
        input_shape=(width,),
        num_outputs=len(class_names or [roles.target]),
        class_names=class_names,
        target_scale=train.target_scale(),
        preprocessing=preprocessing,
    )
    log.info('%s: %d rows, %s of "%s"', options.path, len(targets), info.kind, roles.target)
    return Splits(train=train, val=val or None, test=test, info=info)


def _read_tables(paths: list[Path], options: TableOptions) -> list[Table]:
    if options.target is None:
        names = read_table(paths[0], [], options).names
        raise UserError(f"data.target: is not set. Name the column to predict.{suggest('', names)}")
    wanted = [str(options.target)]
    train = read_table(paths[0], wanted, options)
    if options.header is None:
        # The other files must have the same names, so their headers can't be samples.
        options = attrs.evolve(options, header=True)
    tables = [train, *(read_table(path, wanted, options) for path in paths[1:])]
    if all(table.delimiter is None for table in tables):
        _refuse_keys_of_delimited_text(train.file, options)
    if options.header is False:
        tables = [table.without_empty_end() for table in tables]
        train = tables[0]
    for table in tables:
        table.column(wanted[0], "data.target: ")
        if options.header is False and len(table.columns) != len(train.columns):
            raise UserError(
                f"{table.file}: has {len(table.columns)} columns, but {train.file} has "
                f"{len(train.columns)}. With data.header=false, all files need the same."
            )
    return tables


def _refuse_keys_of_delimited_text(file: Path, options: TableOptions) -> None:
    is_set = {
        "header": options.header is False,
        "delimiter": options.delimiter is not None,
        "quotes": options.quotes is not None,
        "decimal": options.decimal == "comma",
    }
    for key in is_set:
        if is_set[key]:
            raise UserError(f"data.{key}: is for CSV and TSV, which {file} is not. Leave it out.")


def _assign_roles(table: Table, options: TableOptions) -> _Roles:
    target = table.column(str(options.target)).name
    ignored = [table.column(str(name), "data.ignore: ").name for name in options.ignore]
    inputs = [name for name in table.names if name != target and name not in ignored]
    if not inputs:
        raise UserError(f'{table.file}: has no column to predict "{target}" from. Add one.')
    categorical = [
        table.column(str(name), "data.categorical: ").name for name in options.categorical
    ]

    if options.text is not None:
        if not options.pretrained:
            raise UserError(
                f"data.text={options.text}: needs a tokenizer. Use model=hf_text_classifier, or "
                "set data.pretrained to a Hugging Face model."
            )
        inputs = [table.column(str(options.text), "data.text: ").name]
    if not options.pretrained:
        return _Roles(target, texts=[], features=inputs, categorical=categorical)
    if len(inputs) > 1:
        raise UserError(
            f"data.text: is not set. Name the column that {options.pretrained} reads, or set "
            f"data.pretrained=null.{suggest('', inputs)}"
        )
    return _Roles(target, texts=inputs, features=[], categorical=categorical)


def _complete_samples(
    tables: list[Table], roles: _Roles, options: TableOptions
) -> tuple[list[Samples], list[Feature]]:
    """Apply `data.missing`. The gaps that remain are in inputs, and are to be filled."""
    files, features = _read_all_samples(tables, roles, options, options.allows_missing)
    if not options.allows_missing:
        if has_missing(files):
            # In a table with gaps, an NA among categories is one too. Name those as well.
            files, _ = _read_all_samples(tables, roles, options, has_gaps=True)
            refuse_missing(files, _MISSING_FIX)
        return files, features

    required = [roles.target]  # a made-up target would make a made-up score
    if options.missing == "drop":
        required += roles.texts + roles.features
    files = [drop_missing(samples, required) for samples in files]
    for samples in files:
        report_filled(samples)
    for feature in features:
        if "categories" in feature:  # some may have gone with the dropped rows
            column = files[0].columns[feature["name"]]
            feature["categories"] = feature_columns.remaining_categories(feature, column)
    return files, features


def _read_all_samples(
    tables: list[Table], roles: _Roles, options: TableOptions, has_gaps: bool
) -> tuple[list[Samples], list[Feature]]:
    columns = list(tables[0].select(roles.features).values())
    features = feature_columns.describe(columns, roles.categorical, has_gaps)
    tests = feature_columns.missing_tests(features, has_gaps)
    for name in roles.texts:
        tests[name] = is_missing_text
    target = tables[0].column(roles.target)
    is_categorical = roles.target in roles.categorical
    tests[roles.target] = target_column.missing_test(target, is_categorical, options)
    return [read_samples(table, tests, options.decimal) for table in tables], features


def _text_inputs(
    files: list[Samples], name: str, options: TableOptions
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tokens of all files, and the value of `DataInfo.preprocessing`."""
    texts = [text for samples in files for text in samples.columns[name].texts()]
    preprocessing = {"text": name, "tokenizer": options.pretrained}
    if options.missing == "fill":
        preprocessing["fill"] = ""
    return tokenize(texts, str(options.pretrained), options.length), preprocessing


def _feature_inputs(
    files: list[Samples],
    features: list[Feature],
    train_rows: NDArray[np.int64],
    options: TableOptions,
) -> tuple[Tensor, dict[str, Any]]:
    """Return the inputs of all files, and the value of `DataInfo.preprocessing`."""
    categorical = [feature["name"] for feature in features if "categories" in feature]
    if categorical:
        log.info("Columns read as categories: %s", ", ".join(categorical))
    if options.missing == "fill":
        feature_columns.fit_fill_values(features, files[0], train_rows)
    if options.standardize:
        feature_columns.fit_scales(features, files[0], train_rows)
    inputs = torch.cat([feature_columns.encode(samples, features) for samples in files])
    return inputs, {"columns": features}
