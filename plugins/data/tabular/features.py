"""From a table's columns to a model's inputs, by a description that is kept with the model."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner.plugin_api import UserError, suggest

from ...models.hub import from_pretrained, load_tokenizer
from .numbers import is_missing, is_numeric, missing_value
from .table import Column, Table, column_key

log = logging.getLogger(__name__)
MAX_CATEGORIES = 1000
MAX_INPUTS = 2**30  # rows times inputs, with a category as one input each
_IDENTIFIER_ROWS = 20  # from here on, text that hardly ever repeats is no category
_LONGEST_DEFAULT = 512
# {"name"} and either {"categories"} or, for numbers, {"mean", "std"}.
Feature = dict[str, Any]


def describe(column: Column, categorical: bool) -> Feature:
    if not categorical and is_numeric(column.cells):
        return {"name": column.name, "mean": 0.0, "std": 1.0}
    categories = sorted(set(map(_category, filled(column))))
    rows = len(column.cells)
    unique = not categorical and rows >= _IDENTIFIER_ROWS and len(categories) > 0.9 * rows
    if unique or len(categories) > MAX_CATEGORIES:
        raise UserError(
            f'{column.place(0)}: "{column.cells[0][:50]}" is not a number, and {len(categories)} '
            f"different values in {rows} rows are too many for categories. Leave the column out "
            f"with data.ignore=[{column_key(column.name)}], or give running text as data.text."
        )
    return {"name": column.name, "categories": categories}


def filled(column: Column) -> Sequence[str]:
    for row, cell in enumerate(column.cells):
        if is_missing(cell):
            raise missing_value(column, row)
    return column.cells


def _category(cell: str) -> str:
    return " ".join(cell.casefold().split())


def encode(
    table: Table, features: list[Feature], numbers: dict[str, NDArray[np.float64]]
) -> Tensor:
    """[rows, inputs]: a standardized number, or a 1 among 0s for a category, column by column."""
    widths = [len(feature.get("categories", [0])) for feature in features]
    if len(table.lines) * sum(widths) > MAX_INPUTS:
        raise UserError(
            f"{table.file}: {len(table.lines):,} rows of {sum(widths):,} inputs are over the limit "
            f"of {MAX_INPUTS:,} values. Leave columns of many categories out with data.ignore."
        )
    inputs = np.zeros((len(table.lines), sum(widths)), np.float32)
    for feature, start in zip(features, np.cumsum([0, *widths]), strict=False):
        if "categories" not in feature:
            inputs[:, start] = (numbers[feature["name"]] - feature["mean"]) / feature["std"]
            continue
        column = table.column(feature["name"])
        index = {category: number for number, category in enumerate(feature["categories"])}
        found = np.array([index.get(_category(cell), -1) for cell in filled(column)])
        inputs[found >= 0, start + found[found >= 0]] = 1
        if len(unseen := np.flatnonzero(found < 0)):
            cell = column.cells[unseen[0]]
            log.warning(
                '%s: "%s" was not seen in training. %d such cell(s) count as no category.%s',
                *(column.place(unseen[0]), cell, len(unseen), suggest(cell, index)),
            )
    return torch.from_numpy(inputs)


def tokenize(columns: list[Column], pretrained: str, length: int | None) -> dict[str, Tensor]:
    """Token ids and an attention mask, [rows, length]. By default the longest text just fits."""
    tokenizer = load_tokenizer(pretrained)
    config = from_pretrained("AutoConfig", pretrained, "data.pretrained").get_text_config()
    most = min(
        tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 2**20
    )
    if length and not tokenizer.num_special_tokens_to_add() < length <= most:
        raise UserError(
            f"data.length={length}: {pretrained} takes from "
            f"{tokenizer.num_special_tokens_to_add() + 1} to {most} tokens."
        )
    if tokenizer.pad_token is None:
        if getattr(config, "pad_token_id", None) is None:
            raise UserError(
                f"data.pretrained={pretrained}: has no padding token, so texts can't share a "
                "batch. Save the model to a folder with pad_token_id set in its config."
            )
        tokenizer.pad_token_id = config.pad_token_id
    for column in columns:
        if "" in column.cells:
            raise missing_value(column, column.cells.index(""))
    texts = [cell for column in columns for cell in column.cells]
    chunks = [texts[start : start + 1024] for start in range(0, len(texts), 1024)]
    counts = [len(ids) for chunk in chunks for ids in tokenizer(chunk, verbose=False)["input_ids"]]
    length = length or min(-(-max(counts) // 8) * 8, most, _LONGEST_DEFAULT)
    if cut := sum(count > length for count in counts):
        log.warning("%d of %d texts are cut to data.length=%d tokens.", cut, len(texts), length)
    options = {"max_length": length, "padding": "max_length", "truncation": True}
    parts = [
        tokenizer(c, return_attention_mask=True, return_tensors="pt", **options) for c in chunks
    ]
    return {
        key: torch.cat([part[key] for part in parts]) for key in ("input_ids", "attention_mask")
    }
