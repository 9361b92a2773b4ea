"""Turn the target column into class numbers or amounts."""

import logging
import re
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from runner.plugin_api import UserError

from .columns import Column
from .features import MAX_CATEGORIES
from .labels import number_labels
from .numbers import MISSING, Numbers, is_numeric, share_of_numbers
from .options import TableOptions
from .samples import TableSamples

log = logging.getLogger(__name__)
_FEW_CLASSES = 20
# 2, +2 and 2.0 are one label, which pandas writes as 2.0 as soon as its column has a gap.
_PLAIN_WHOLE_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,14})([.,]0*)?")


def missing_test(
    column: Column, categorical: bool, options: TableOptions
) -> Callable[[str], bool] | None:
    """Say how `read_samples` is to read the target column."""
    if not categorical and _holds_numbers(column, options):
        return None
    doubtful = {"NA", "?"}
    if isinstance(options.classes, tuple):
        doubtful -= set(map(str, options.classes))
    return lambda cell: cell.casefold() in MISSING or cell in doubtful


def _holds_numbers(column: Column, options: TableOptions) -> bool:
    if options.kind == "regression":
        return True
    if options.kind == "classification" or options.classes:
        return share_of_numbers(column) == 1
    return is_numeric(column)


def read_targets(
    files: list[TableSamples], name: str, options: TableOptions, pretrained: str | None
) -> tuple[Tensor, tuple[str, ...] | None]:
    """Return the targets of all files, and the class names; None for regression.

    The first file is the training file.
    """
    train = files[0]
    numeric = name in train.numbers
    if numeric and _is_regression(train.columns[name], train.numbers[name], options):
        values = np.concatenate([samples.numbers[name] for samples in files])
        return torch.from_numpy(values).float().unsqueeze(1), None

    labels = [samples.columns[name].texts() for samples in files]
    if numeric:
        labels = _numeric_labels(labels, [samples.numbers[name] for samples in files], options)
        value_of = dict(zip(labels[0], train.numbers[name].tolist(), strict=True))
        trained = sorted(value_of, key=lambda label: (value_of[label], label))
    else:
        trained = sorted(set(labels[0]))
    most_classes = min(MAX_CATEGORIES, max(len(train) / 2, _FEW_CLASSES))
    if options.kind is None and len(trained) > most_classes:
        raise UserError(
            f'{train.columns[name].place(0)}: "{labels[0][0][:50]}" is one of {len(trained)} '
            "different labels. Check data.target or, if they are classes, set "
            "data.kind=classification."
        )

    places: dict[str, str] = {}
    for samples, file_labels in zip(files, labels, strict=True):
        for row, label in enumerate(file_labels):
            if label not in places:
                places[label] = samples.columns[name].place(row)
    names, numbers = number_labels(places, trained, options.classes, pretrained)
    return torch.tensor([numbers[label] for part in labels for label in part]), names


def _numeric_labels(
    written: list[list[str]], values: list[Numbers], options: TableOptions
) -> list[list[str]]:
    """Keep labels such as 007 and 1.10 as written, but spell plain whole numbers in one way."""
    different = set().union(*written)
    by_value = all(map(_PLAIN_WHOLE_NUMBER.fullmatch, different))
    # Adding 0 turns -0 into 0.
    plain = [[f"{value + 0:.15g}" for value in part.tolist()] for part in values]
    if isinstance(options.classes, tuple):
        # The user's list decides, if it has the labels in only one of the two forms.
        listed = set(map(str, options.classes))
        if different <= listed:
            return written
        by_value = by_value or set().union(*plain) <= listed
    return plain if by_value else written


def _is_regression(column: Column, values: Numbers, options: TableOptions) -> bool:
    if options.kind or options.classes:
        return options.kind == "regression"
    distinct = np.unique(values)
    few = len(distinct) <= _FEW_CLASSES
    repeated = 2 * len(distinct) <= len(values)
    if (distinct != distinct.round()).any():
        return not (few and repeated and _has_version_numbers(column, values))
    if few and repeated:
        return False
    counts_up = distinct[0] in (0, 1) and bool((np.diff(distinct) == 1).all())
    if counts_up and not few:
        raise UserError(
            f'{column.file}, column "{column.name}": the whole numbers {distinct[0]:g} to '
            f"{distinct[-1]:g} may be classes or amounts. Set data.kind=classification or "
            "data.kind=regression."
        )
    return not counts_up


def _has_version_numbers(column: Column, values: Numbers) -> bool:
    """Tell whether two cells are one fraction but for zeros at the end, as 1.1 and 1.10 are."""
    cells, _ = column.filter(values != values.round()).distinct()
    seen: dict[str, str] = {}
    for cell in cells:
        twin = seen.setdefault(cell.rstrip("0"), cell)
        if twin != cell:
            log.warning(
                '%s, column "%s": has both %s and %s, so it is read as classes. If it holds '
                "amounts, set data.kind=regression.",
                column.file,
                column.name,
                twin,
                cell,
            )
            return True
    return False
