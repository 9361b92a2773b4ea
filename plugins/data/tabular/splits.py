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

from ...models.hf.architecture import refuse_other_modality
from ..arrays import Arrays, target_scale
from ..locations import split_files
from ..splitting import Rows, divide, divide_unlabelled
from ..tokens import TokenizedTexts, is_missing_text, tokenize, tokenize_to_one_length
from . import features as feature_columns
from . import targets as target_column
from .columns import Table, system_memory
from .features import Feature
from .formats import read_table
from .options import TableOptions
from .samples import (
    TableSamples,
    drop_missing,
    has_missing,
    read_samples,
    refuse_missing,
    report_filled,
)

log = logging.getLogger(__name__)
_MISSING_FIX = (
    "Set data.missing=drop to leave such rows out, or data.missing=fill to fill them from the "
    "training rows. Or leave a column out with data.ignore."
)


@attrs.frozen
class _Roles:
    """What each column is for, by its name in the training file. Inputs are texts or features."""

    target: str | None
    texts: list[str]
    features: list[str]
    categorical: list[str]


@system_memory()
def load_splits(options: TableOptions, pads_to_one_length: bool) -> Splits:
    """Read the table. Texts are padded to their batch, unless `pads_to_one_length`."""
    # 1. Read the files, and give each column its role.
    paths = split_files(options.path, ".csv")
    if options.pretrained:
        refuse_other_modality(options.pretrained, "text", options.path)
    tables = _read_tables(list(paths.values()), options)
    roles = _assign_roles(tables[0], options)

    # 2. Read the numbers, and refuse or drop what is missing.
    files, features = _complete_samples(tables, roles, options)

    # 3. Split the rows, evenly over the classes.
    targets, class_names, split_rows = _split(paths, files, roles, options)

    # 4. Make the inputs, with statistics from the training rows only.
    samples: Arrays | TokenizedTexts
    if roles.texts:
        samples, width = _text_samples(files, roles.texts, targets, options, pads_to_one_length)
        preprocessing = _text_preprocessing(roles.texts, options, pads_to_one_length)
    else:
        inputs, preprocessing = _feature_inputs(files, features, split_rows[0], options)
        samples = Arrays(inputs, targets)
        width = inputs.shape[1]
    if options.header is False:
        preprocessing["no_header"] = {"width": len(tables[0].columns), "target": roles.target}

    train, val, test = (samples.take(rows) for rows in split_rows)
    info = DataInfo(
        kind="unlabelled", input_shape=(width,), num_outputs=0, preprocessing=preprocessing
    )
    if roles.target is None:
        log.info("%s: %d rows, without labels: data.target is not set", options.path, len(targets))
    else:
        info = attrs.evolve(
            info,
            kind="classification" if class_names else "regression",
            num_outputs=len(class_names or [roles.target]),
            class_names=class_names,
            target_scale=target_scale(targets, train.rows),
        )
        log.info('%s: %d rows, %s of "%s"', options.path, len(targets), info.kind, roles.target)
    return Splits(train=train, val=val or None, test=test, info=info)


def _split(
    paths: dict[str, Path], files: list[TableSamples], roles: _Roles, options: TableOptions
) -> tuple[Tensor, tuple[str, ...] | None, tuple[Rows, Rows, Rows]]:
    """Return the targets of all files, the class names, and the rows of each split."""
    counts = {split: len(samples) for split, samples in zip(paths, files, strict=True)}
    if roles.target is None:
        placeholders = torch.zeros(sum(counts.values()), dtype=torch.int64)
        return placeholders, None, divide_unlabelled(counts, paths["train"])

    pretrained = options.pretrained if roles.texts else None
    targets, class_names = target_column.read_targets(files, roles.target, options, pretrained)
    groups = np.zeros(len(targets))
    if class_names:
        groups = targets.numpy()
    return targets, class_names, divide(groups, counts, paths["train"])


def _read_tables(paths: list[Path], options: TableOptions) -> list[Table]:
    wanted = options.text_columns
    if options.target is not None:
        wanted = [str(options.target)]
    train = read_table(paths[0], wanted, options)
    if options.target is None and (options.kind or options.classes):
        hint = suggest("", train.names)
        raise UserError(f"data.target: is not set. Name the column to predict.{hint}")
    if options.header is None:
        # The other files must have the same names, so their headers can't be samples.
        options = attrs.evolve(options, header=True)
    tables = [train, *(read_table(path, wanted or train.names, options) for path in paths[1:])]
    if all(table.delimiter is None for table in tables):
        _refuse_keys_of_delimited_text(train.file, options)
    if options.header is False:
        tables = [table.without_empty_end() for table in tables]
        train = tables[0]
    for table in tables:
        if options.target is not None:
            table.column(str(options.target), "data.target: ")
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
    target = None
    if options.target is not None:
        target = table.column(str(options.target)).name
    ignored = [table.column(str(name), "data.ignore: ").name for name in options.ignore]
    inputs = [name for name in table.names if name != target and name not in ignored]
    if not inputs and target is None:
        raise UserError(f"data.ignore: leaves no column of {table.file}. List fewer.")
    if not inputs:
        raise UserError(f'{table.file}: has no column to predict "{target}" from. Add one.')
    categorical = [
        table.column(str(name), "data.categorical: ").name for name in options.categorical
    ]

    if options.text is not None:
        if not options.pretrained:
            raise UserError(
                f"data.text={options.text}: needs a tokenizer. Use model=hf, or "
                "set data.pretrained to a Hugging Face model."
            )
        inputs = [table.column(name, "data.text: ").name for name in options.text_columns]
    if not options.pretrained:
        return _Roles(target, texts=[], features=inputs, categorical=categorical)
    if options.text is None and len(inputs) > 1:
        raise UserError(
            f"data.text: is not set. Name the column that {options.pretrained} reads, or set "
            f"data.pretrained=null.{suggest('', inputs)}"
        )
    return _Roles(target, texts=inputs, features=[], categorical=categorical)


def _complete_samples(
    tables: list[Table], roles: _Roles, options: TableOptions
) -> tuple[list[TableSamples], list[Feature]]:
    """Apply `data.missing`. The gaps that remain are in inputs, and are to be filled."""
    files, features = _read_all_samples(tables, roles, options, options.allows_missing)
    if not options.allows_missing:
        if has_missing(files):
            # In a table with gaps, an NA among categories is one too. Name those as well.
            files, _ = _read_all_samples(tables, roles, options, has_gaps=True)
            refuse_missing(files, _MISSING_FIX)
        return files, features

    required = []
    if roles.target is not None:
        required.append(roles.target)  # a made-up target would make a made-up score
    if options.missing == "drop":
        required += roles.texts + roles.features
    if required:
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
) -> tuple[list[TableSamples], list[Feature]]:
    columns = list(tables[0].select(roles.features).values())
    features = feature_columns.describe(columns, roles.categorical, has_gaps)
    tests = feature_columns.missing_tests(features, has_gaps)
    for name in roles.texts:
        tests[name] = is_missing_text
    if roles.target is not None:
        target = tables[0].column(roles.target)
        is_categorical = roles.target in roles.categorical
        tests[roles.target] = target_column.missing_test(target, is_categorical, options)
    return [read_samples(table, tests, options.decimal) for table in tables], features


def _text_samples(
    files: list[TableSamples],
    names: list[str],
    targets: Tensor,
    options: TableOptions,
    pads_to_one_length: bool,
) -> tuple[Arrays | TokenizedTexts, int]:
    """Return the tokens of all files with their targets, and the most tokens that a text keeps."""
    pretrained = str(options.pretrained)
    columns = [[text for file in files for text in file.columns[name].texts()] for name in names]
    if pads_to_one_length:
        inputs = tokenize_to_one_length(columns[0], pretrained, options.length)
        return Arrays(inputs, targets), inputs["input_ids"].shape[1]
    tokens = tokenize(columns, pretrained, options.length, targets)
    return tokens, tokens.length


def _text_preprocessing(
    names: list[str], options: TableOptions, pads_to_one_length: bool
) -> dict[str, Any]:
    """Return the value of `DataInfo.preprocessing`."""
    preprocessing = {"text": names[0], "tokenizer": options.pretrained}
    if len(names) == 2:
        preprocessing["second_text"] = names[1]
    if not pads_to_one_length:
        preprocessing["padding"] = "batch"
    if options.missing == "fill":
        preprocessing["fill"] = ""
    return preprocessing


def _feature_inputs(
    files: list[TableSamples],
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
