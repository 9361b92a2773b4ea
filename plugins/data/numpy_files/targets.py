"""Tell what kind of task the `y` arrays make, and turn them into targets."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner.plugin_api import IGNORED, DataInfo, UserError, refuse

from .values import Named, family, to_tensor

log = logging.getLogger(__name__)
MAX_CLASSES = 2**20
_WHITE = 255


def read_targets(path: Path, ys: Named, x: NDArray[Any]) -> tuple[dict[str, Tensor], DataInfo]:
    """Return each split's targets, and what kind of task they make of the training inputs `x`."""
    y_train = ys["train"]
    input_shape = x.shape[1:] or (1,)
    one_per_sample = y_train.size == len(y_train)

    if y_train.dtype.kind == "f":
        if one_per_sample and (y_train == y_train.round()).all():
            log.warning("%s: y_train is float, so this is regression. Classes are integers.", path)
        values = {split: to_tensor(f"{path}: y_{split}", y, None) for split, y in ys.items()}
        count = y_train.size // len(y_train)
        return values, DataInfo(kind="regression", input_shape=input_shape, num_outputs=count)

    if _are_next_tokens(y_train, x):
        tokens = _checked_indices(path, ys, may_skip=True)
        count = 1 + max(int(x.max()), *(int(y.max()) for y in tokens.values()))
        return tokens, DataInfo(kind="language_model", input_shape=input_shape, num_outputs=count)

    if _are_masks(y_train, x):
        masks = _checked_indices(path, _numbered_masks(path, ys, x), may_skip=True)
        count = 1 + max(1, *(int(y.max()) for y in masks.values()))
        return masks, DataInfo(kind="segmentation", input_shape=input_shape, num_outputs=count)

    if y_train.dtype.kind not in "iubUS" or not one_per_sample:
        raise UserError(
            f"{path}: y_train is {y_train.dtype} {list(y_train.shape)}. Save one class for each "
            "sample (y.argmax(1) of one-hot rows), or floats for regression. Masks are "
            "[samples, height, width], for an x of [samples, channels, height, width]."
        )
    ys = {split: y.reshape(-1) for split, y in ys.items()}
    names = None
    if family(y_train) == "U":
        ys, names = _number_strings(path, ys)
    classes = _checked_indices(path, ys, may_skip=False)
    # Numbers need no look-up, and a few rows that calibrate a trained model may lack classes.
    for problem in _unseen_labels(path, {split: y.numpy() for split, y in classes.items()}):
        log.warning("%s", problem)
    count = 1 + max(1, *(int(y.max()) for y in classes.values()))
    info = DataInfo(
        kind="classification", input_shape=input_shape, num_outputs=count, class_names=names
    )
    return classes, info


def _are_next_tokens(y: NDArray[Any], x: NDArray[Any]) -> bool:
    if y.ndim != 2 or y.shape != x.shape or not family(x) == family(y) == "i":
        return False
    return y.shape[1] > 1 and bool(y.max() > 1)  # not one-hot rows


def _are_masks(y: NDArray[Any], x: NDArray[Any]) -> bool:
    """Tell whether `y` has a class for each pixel of `x`. Either may have an axis of channels."""
    if y.dtype.kind not in "iub" or x.ndim < 3:
        return False
    return y.shape[1:] in (_pixel_axes(x), (1, *_pixel_axes(x)))


def _pixel_axes(x: NDArray[Any]) -> tuple[int, ...]:
    if x.ndim == 3:
        return x.shape[1:]
    return x.shape[2:]


def _numbered_masks(path: Path, ys: Named, x: NDArray[Any]) -> Named:
    """Drop the masks' axis of channels, and read 255 as those who save masks mean it."""
    masks = {split: y.astype(np.int64).reshape(-1, *_pixel_axes(x)) for split, y in ys.items()}
    if max(y.max() for y in masks.values()) != _WHITE:
        return masks
    next_highest = max(y.max(where=y != _WHITE, initial=0) for y in masks.values())
    if next_highest == _WHITE - 1:
        return masks
    if next_highest == 0:
        log.info("%s: the masks are black and white, so 255 is class 1.", path)
        meaning = 1
    else:
        log.warning("%s: 255 in the masks is read as no label, and is not scored.", path)
        meaning = IGNORED
    return {split: np.where(y == _WHITE, meaning, y) for split, y in masks.items()}


def _number_strings(path: Path, ys: Named) -> tuple[Named, tuple[str, ...]]:
    """Replace text labels by their numbers, in sorted order. Return the names too."""
    labels = {}
    for split, y in ys.items():
        if y.dtype.kind == "S":
            y = np.char.decode(y, "utf-8")
        labels[split] = y
    refuse(_unseen_labels(path, labels))
    names = np.unique(labels["train"])
    numbers = {split: np.searchsorted(names, y) for split, y in labels.items()}
    return numbers, tuple(names.tolist())


def _checked_indices(path: Path, ys: Named, may_skip: bool) -> dict[str, Tensor]:
    """Convert classes or tokens to int64, and refuse those that no output can stand for."""
    indices = {}
    for split, y in ys.items():
        y = y.astype(np.int64)
        wrong = (y < 0) | (y >= MAX_CLASSES)
        if may_skip:
            wrong &= y != IGNORED
        if wrong.any():
            raise UserError(
                f"{path}: y_{split}[{np.argwhere(wrong)[0, 0]}] is {y[wrong][0]}. Number classes "
                f"from 0, below {MAX_CLASSES:,}, or save floats for regression."
            )
        indices[split] = torch.from_numpy(y)
    return indices


def _unseen_labels(path: Path, ys: Named) -> list[str]:
    """Name, for each split, the first label that the training split lacks."""
    problems = []
    for split, y in ys.items():
        rows = np.flatnonzero(~np.isin(y, ys["train"]))
        if len(rows):
            row = rows[0]
            problems.append(f'{path}: y_{split}[{row}] is "{y[row]}", a label that y_train lacks.')
    return problems
