"""Tables: a target column, and either numbers and categories or one column of text."""

import logging
from pathlib import Path
from typing import Any, Literal

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner.plugin_api import (
    Count,
    DataInfo,
    DataSource,
    NewInputs,
    Positive,
    Splits,
    UserError,
    suggest,
)

from .arrays import Arrays, unlabelled
from .locations import existing, split_files
from .splitting import divide
from .tabular.features import MAX_CATEGORIES, Feature, describe, encode, filled, tokenize
from .tabular.labels import Classes, number_labels
from .tabular.numbers import Decimal, is_numeric, missing_value, read_numbers
from .tabular.table import Column, Table, read_table

log = logging.getLogger(__name__)
_FEW_CLASSES = 20
Numbers = dict[str, NDArray[np.float64]]
Name = str | int  # a column called 7 reaches the config as a number


@attrs.frozen(kw_only=True)
class Csv(DataSource):
    path: str | None = None
    target: Name | None = None
    kind: Literal["classification", "regression"] | None = None
    classes: Classes = None
    ignore: tuple[Name, ...] = ()
    categorical: tuple[Name, ...] = ()
    standardize: bool = True
    encoding: str | None = None
    decimal: Decimal | None = None
    text: Name | None = None
    length: Positive | None = None
    pretrained: str | None = None
    batch_size: Positive = 32
    num_workers: Count = 0

    def load(self) -> Splits:
        files = split_files(self.path, ".csv")
        target = self._target_name(files["train"])
        tables = [
            read_table(file, [target], "data.target: ", self.encoding) for file in files.values()
        ]
        first = tables[0]
        columns = self._input_columns(first, target)
        text = self._text_column(first, columns)
        categorical = [first.column(str(n), "data.categorical: ").name for n in self.categorical]
        features = [] if text else [describe(c, c.name in categorical) for c in columns]
        numeric = first.column(target).name not in categorical and self._has_numbers(first, target)
        numbers = [self._numbers(table, features, [target] if numeric else []) for table in tables]
        targets, names = self._targets(
            [table.column(target) for table in tables],
            [values[target] for values in numbers] if numeric else None,
            self.pretrained if text else None,
        )
        counts = {split: len(table.lines) for split, table in zip(files, tables, strict=True)}
        groups = targets.numpy() if names else np.zeros(len(targets))
        parts = divide(groups, counts, files["train"])
        inputs: Tensor | dict[str, Tensor]
        preprocessing: dict[str, Any]
        if text and self.pretrained:
            inputs = tokenize(
                [table.column(text) for table in tables], self.pretrained, self.length
            )
            width = inputs["input_ids"].shape[1]
            preprocessing = {"text": text, "tokenizer": self.pretrained}
        else:
            self._fit(features, numbers[0], parts[0])
            inputs = torch.cat(
                [encode(t, features, n) for t, n in zip(tables, numbers, strict=True)]
            )
            width, preprocessing = inputs.shape[1], {"columns": features}
        train, val, test = map(Arrays(inputs, targets).take, parts)
        info = DataInfo(
            kind="classification" if names else "regression",
            input_shape=(width,),
            num_outputs=len(names) if names else 1,
            class_names=names,
            target_scale=train.target_scale(),
            preprocessing=preprocessing,
        )
        log.info('%s: %d rows, %s of "%s"', self.path, len(targets), info.kind, target)
        return Splits(train=train, val=val if len(val) else None, test=test, info=info)

    def read_inputs(self, path: Path, info: DataInfo) -> NewInputs:
        existing(path, "a .csv file", "predict.input")
        recorded = info.preprocessing
        inputs: Tensor | dict[str, Tensor]
        if "text" in recorded:
            table = read_table(path, [recorded["text"]], "predict.input: ", self.encoding)
            texts = [table.column(recorded["text"])]
            inputs = tokenize(texts, recorded["tokenizer"], info.input_shape[0])
        else:
            features = recorded["columns"]
            table = read_table(
                path, [feature["name"] for feature in features], "predict.input: ", self.encoding
            )
            inputs = encode(table, features, self._numbers(table, features, []))
        return unlabelled(inputs, [f"line {line}" for line in table.lines])

    def _target_name(self, file: Path) -> str:
        if self.target is None:
            names = [
                column.name
                for column in read_table(file, [], encoding=self.encoding).columns.values()
            ]
            raise UserError(
                f"data.target: is not set. Name the column to predict.{suggest('', names)}"
            )
        return str(self.target)

    def _has_numbers(self, table: Table, target: str) -> bool:
        cells = table.column(target).cells
        if self.kind == "classification" or (self.kind is None and self.classes):
            return all(is_numeric([cell]) for cell in set(cells))
        return self.kind == "regression" or is_numeric(cells)

    def _input_columns(self, table: Table, target: str) -> list[Column]:
        left_out = {table.column(str(name), "data.ignore: ").name for name in self.ignore}
        left_out.add(table.column(target).name)
        if columns := [c for c in table.columns.values() if c.name not in left_out]:
            return columns
        raise UserError(f'{table.file}: has no column to predict "{target}" from. Add one.')

    def _text_column(self, table: Table, columns: list[Column]) -> str | None:
        if self.text is not None:
            if not self.pretrained:
                raise UserError(
                    f"data.text={self.text}: needs a tokenizer. Use model=hf_text_classifier, or "
                    "set data.pretrained to a Hugging Face model."
                )
            return table.column(str(self.text), "data.text: ").name
        if self.pretrained and len(columns) > 1:
            raise UserError(
                f"data.text: is not set. Name the column that {self.pretrained} reads, or set "
                f"data.pretrained=null.{suggest('', [column.name for column in columns])}"
            )
        return columns[0].name if self.pretrained else None

    def _numbers(self, table: Table, features: list[Feature], more: list[str]) -> Numbers:
        names = [feature["name"] for feature in features if "categories" not in feature] + more
        columns = [table.column(name) for name in names]
        fix = " Correct it or, if the column holds categories, list it in data.categorical."
        values = read_numbers(columns, self.decimal, table.delimiter, fix)
        return dict(zip(names, values, strict=True))

    def _fit(self, features: list[Feature], numbers: Numbers, rows: NDArray[np.int64]) -> None:
        if categories := [feature["name"] for feature in features if "categories" in feature]:
            log.info("Columns read as categories: %s", ", ".join(categories))
        for feature in features:
            if self.standardize and "mean" in feature:
                values = numbers[feature["name"]][rows]
                spread = float(values.std()) if np.ptp(values) else 1.0
                feature.update(mean=float(values.mean()), std=spread)

    def _targets(
        self,
        columns: list[Column],
        values: list[NDArray[np.float64]] | None,
        pretrained: str | None,
    ) -> tuple[Tensor, tuple[str, ...] | None]:
        """Targets of all files, and the class names unless they are for regression."""
        if values is not None and self._is_regression(columns[0], values[0]):
            return torch.from_numpy(np.concatenate(values)).float().unsqueeze(1), None
        if values is None:
            labels = [list(filled(column)) for column in columns]
            trained = sorted(set(labels[0]))
        else:
            labels = [[f"{value + 0:.15g}" for value in part] for part in values]
            trained = sorted(set(labels[0]), key=float)
        places: dict[str, str] = {}
        for column, part in zip(columns, labels, strict=True):
            for row, label in enumerate(part):
                if label in ("NA", "?") and not isinstance(self.classes, tuple):
                    raise missing_value(column, row)
                if label not in places:
                    places[label] = column.place(row)
        if self.kind is None and len(trained) > min(
            MAX_CATEGORIES, max(len(labels[0]) / 2, _FEW_CLASSES)
        ):
            raise UserError(
                f'{columns[0].place(0)}: "{labels[0][0][:50]}" is one of {len(trained)} different '
                "labels. Check data.target or, if they are classes, set data.kind=classification."
            )
        names, numbers = number_labels(places, trained, self.classes, pretrained)
        return torch.tensor([numbers[label] for part in labels for label in part]), names

    def _is_regression(self, column: Column, values: NDArray[np.float64]) -> bool:
        if self.kind or self.classes:
            return self.kind == "regression"
        distinct = np.unique(values)
        if (distinct != distinct.round()).any():
            return True
        repeated = 2 * len(distinct) <= len(values)
        if len(distinct) <= _FEW_CLASSES and repeated:
            return False
        if distinct[0] in (0, 1) and (np.diff(distinct) == 1).all():
            if len(distinct) <= _FEW_CLASSES:
                return False
            raise UserError(
                f'{column.file}, column "{column.name}": the whole numbers {distinct[0]:g} to '
                f"{distinct[-1]:g} may be classes or amounts. Set data.kind=classification or "
                "data.kind=regression."
            )
        return True
