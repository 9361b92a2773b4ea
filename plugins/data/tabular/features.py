"""Turn columns of numbers and categories into inputs, by a description kept with the model."""

import logging
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner.plugin_api import UserError, suggest

from .columns import Column, column_key
from .numbers import MISSING, is_numeric
from .samples import TableSamples

log = logging.getLogger(__name__)
MAX_CATEGORIES = 1000
MAX_INPUTS = 2**30  # rows times inputs, with a category as one input each
_IDENTIFIER_ROWS = 20  # from here on, text that hardly ever repeats is no category
# In a column of text, these are categories unless the table is known to have gaps.
_MAYBE_MISSING = frozenset({"na", "?"})
_TWO_LETTER_CODE = re.compile("[A-Z]{2}")
# {"name"} and either {"categories"} or, for numbers, {"mean", "std"}.
# With `data.missing=fill`, also {"fill"}: the number or category that stands in for a gap.
Feature = dict[str, Any]


def describe(columns: list[Column], categorical: list[str], has_gaps: bool) -> list[Feature]:
    """Decide which columns are numbers, and list the categories of the others."""
    features: list[Feature] = []
    problems = {}
    for column in columns:
        declared = column.name in categorical
        if not declared and is_numeric(column):
            features.append({"name": column.name, "mean": 0.0, "std": 1.0})
            continue
        categories = _list_categories(column, has_gaps)
        features.append({"name": column.name, "categories": categories})
        filled = column.filter(~column.where(_is_missing_category(categories, has_gaps)))
        rows = len(filled)
        is_identifier = not declared and rows >= _IDENTIFIER_ROWS and len(categories) > 0.9 * rows
        if is_identifier or len(categories) > MAX_CATEGORIES:
            problems[column_key(column.name)] = (
                f'{filled.place(0)}: "{filled.cell(0)[:50]}" is not a number, and '
                f"{len(categories)} different values in {rows} rows are too many for categories."
            )
    if problems:
        raise UserError(
            "\n".join(problems.values())
            + f" Use data.ignore=[{','.join(problems)}], or give running text as data.text."
        )
    return features


def _list_categories(column: Column, has_gaps: bool) -> list[str]:
    cells, _ = column.distinct()
    categories = {_category(cell) for cell in cells} - MISSING
    if has_gaps:
        # Beside EU or US, NA is North America or Namibia.
        has_codes = any(cell != "NA" and _TWO_LETTER_CODE.fullmatch(cell) for cell in cells)
        categories.discard("?")
        if not has_codes:
            categories.discard("na")
    return sorted(categories)


def remaining_categories(feature: Feature, column: Column) -> list[str]:
    """Return those of the feature's categories that the column still has."""
    cells, _ = column.distinct()
    present = {_category(cell) for cell in cells}
    return [category for category in feature["categories"] if category in present]


def missing_tests(
    features: list[Feature], has_gaps: bool
) -> dict[str, Callable[[str], bool] | None]:
    """Say how `read_samples` is to read each feature's column."""
    tests: dict[str, Callable[[str], bool] | None] = {}
    for feature in features:
        tests[feature["name"]] = None
        if "categories" in feature:
            tests[feature["name"]] = _is_missing_category(feature["categories"], has_gaps)
    return tests


def _is_missing_category(categories: list[str], has_gaps: bool) -> Callable[[str], bool]:
    markers = MISSING
    if has_gaps:
        markers |= _MAYBE_MISSING.difference(categories)
    return lambda cell: cell.casefold() in markers


def _category(cell: str) -> str:
    return " ".join(cell.casefold().split())


def fit_fill_values(
    features: list[Feature], samples: TableSamples, rows: NDArray[np.int64]
) -> None:
    """Give each feature the median, or the most common category, of the training `rows`."""
    for feature in features:
        name = feature["name"]
        known = rows[~samples.missing[name][rows]]
        if not len(known):
            raise UserError(
                f'{samples.any_column.file}, column "{name}": has no value in any training row '
                f"to fill the others from. Leave it out with data.ignore=[{column_key(name)}]."
            )
        if "categories" in feature:
            indices = _category_indices(samples.columns[name], feature["categories"])
            feature["fill"] = feature["categories"][np.bincount(indices[known]).argmax()]
        else:
            feature["fill"] = float(np.median(samples.numbers[name][known]))


def fit_scales(features: list[Feature], samples: TableSamples, rows: NDArray[np.int64]) -> None:
    """Give each numeric feature the mean and the deviation of the training `rows`."""
    for feature in features:
        if "categories" in feature:
            continue
        values = _filled_numbers(feature, samples)[rows]
        feature["mean"] = float(values.mean())
        if np.ptp(values):
            feature["std"] = float(values.std())


def encode(samples: TableSamples, features: list[Feature]) -> Tensor:
    """Return [rows, inputs]: column by column, a scaled number or a category's 1 among 0s."""
    widths = [_width(feature) for feature in features]
    if len(samples) * sum(widths) > MAX_INPUTS:
        raise UserError(
            f"{samples.any_column.file}: {len(samples):,} rows of {sum(widths):,} inputs are over "
            f"the limit of {MAX_INPUTS:,} values. Leave columns of many categories out with "
            "data.ignore."
        )
    inputs = np.zeros((len(samples), sum(widths)), np.float32)
    start = 0
    for feature, width in zip(features, widths, strict=True):
        if "categories" in feature:
            indices = _filled_category_indices(feature, samples)
            known = indices >= 0
            inputs[known, start + indices[known]] = 1
        else:
            values = _filled_numbers(feature, samples)
            inputs[:, start] = (values - feature["mean"]) / feature["std"]
        start += width
    return torch.from_numpy(inputs)


def _width(feature: Feature) -> int:
    if "categories" in feature:
        return len(feature["categories"])
    return 1


def _filled_numbers(feature: Feature, samples: TableSamples) -> NDArray[np.float64]:
    values = samples.numbers[feature["name"]]
    if "fill" in feature:
        return np.where(samples.missing[feature["name"]], feature["fill"], values)
    return values


def _category_indices(column: Column, categories: list[str]) -> NDArray[np.int64]:
    """Return each row's index among the categories, or -1."""
    index_of = {category: index for index, category in enumerate(categories)}
    cells, rows = column.distinct()
    indices = np.array([index_of.get(_category(cell), -1) for cell in cells])
    return indices[rows]


def _filled_category_indices(feature: Feature, samples: TableSamples) -> NDArray[np.int64]:
    column = samples.columns[feature["name"]]
    categories = feature["categories"]
    indices = _category_indices(column, categories)
    if "fill" in feature:
        indices[samples.missing[feature["name"]]] = categories.index(feature["fill"])
    unseen = np.flatnonzero(indices < 0)
    if len(unseen):
        cell = column.cell(unseen[0])
        log.warning(
            '%s: "%s" was not seen in training. %d such cell(s) count as no category.%s',
            column.place(unseen[0]),
            cell,
            len(unseen),
            suggest(cell, categories),
        )
    return indices
