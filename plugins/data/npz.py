"""NumPy archives. Pickled objects in them are never loaded."""

import logging
from pathlib import Path
from typing import Any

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
    refuse,
    suggest,
)

from .arrays import Arrays, unlabelled
from .images.pixels import Pixels
from .locations import existing
from .splitting import VAL_SHARE, hold_out

log = logging.getLogger(__name__)
MAX_BYTES = 16 * 2**30
MAX_CLASSES = 2**20
_SKIPPED_TOKEN = -100
Named = dict[str, NDArray[Any]]


@attrs.frozen(kw_only=True)
class Npz(DataSource):
    path: str | None = None
    batch_size: Positive = 64
    num_workers: Count = 0

    def load(self) -> Splits:
        path = existing(self.path, "an .npz file with x_train, y_train, x_test and y_test")
        arrays = _read(path)
        splits = ["train", "test"]
        if "x_val" in arrays or "y_val" in arrays:
            splits.append("val")
        _check_layout(path, arrays, splits)

        x_train = arrays["x_train"]
        ys = {split: arrays[f"y_{split}"] for split in splits}
        targets, info = _targets(path, ys, x_train)
        pixels = None
        if _family(x_train) == "pixels":
            pixels = Pixels()
            info = attrs.evolve(info, preprocessing=pixels.as_dict())
        sets = {}
        for split in splits:
            inputs = _to_tensor(f"{path}: x_{split}", arrays[f"x_{split}"], pixels)
            sets[split] = Arrays(inputs, targets[split], prepare=pixels)

        if "val" not in sets:
            groups = np.zeros(len(x_train))
            if info.kind == "classification":
                groups = targets["train"].numpy()
            kept, held = hold_out(groups, VAL_SHARE)
            sets["val"] = sets["train"].take(held)
            sets["train"] = sets["train"].take(kept)
        info = attrs.evolve(info, target_scale=sets["train"].target_scale())
        return Splits(train=sets["train"], val=sets["val"] or None, test=sets["test"], info=info)

    def read_inputs(self, path: Path, info: DataInfo) -> NewInputs:
        return read_images_or_arrays(path, info)


def read_images_or_arrays(path: Path, info: DataInfo) -> NewInputs:
    """Read an .npy or .npz file of samples or, for a model that takes pixels, image files."""
    existing(path, "an .npy or .npz file", "predict.input")
    pixels = None
    if "pixels" in info.preprocessing:
        pixels = Pixels(**info.preprocessing["pixels"])
    if pixels and path.suffix.lower() not in (".npy", ".npz"):
        from .images.pictures import read_pictures

        return read_pictures(path, info)
    arrays = _read(path)
    name = _input_name(path, arrays)
    array = arrays[name]
    shape = tuple(info.input_shape)
    # One sample needs no batch axis, and grey images need no channel axis.
    forms = [shape]
    if len(shape) == 3 and shape[0] == 1:
        forms.append(shape[1:])
    if not array.size or not (array.shape[1:] in forms or array.shape in forms):
        raise UserError(
            f"{path}: {name} has shape {list(array.shape)}, but the model takes samples of shape "
            f"{list(shape)}. Save one or more of those."
        )
    if pixels and array.dtype.kind in "iu":
        if array.min() < 0 or array.max() > 255:
            raise UserError(f"{path}: {name} has whole numbers that are not pixels from 0 to 255.")
        array = array.astype(np.uint8)
    else:
        pixels = None
    inputs = _to_tensor(f"{path}: {name}", array.reshape(-1, *shape), pixels)
    return unlabelled(inputs, [str(row) for row in range(len(inputs))], pixels)


def _input_name(path: Path, arrays: Named) -> str:
    for name in ("x", "x_test"):
        if name in arrays:
            return name
    if len(arrays) != 1:
        raise UserError(f"{path}: holds {', '.join(arrays) or 'nothing'}. Name the inputs x.")
    return next(iter(arrays))


def _read(path: Path) -> Named:
    try:
        with path.open("rb") as file:
            if not file.peek(6).startswith((b"PK", b"\x93NUMPY")):
                raise UserError(f"{path}: is not a NumPy file. Save it with numpy.savez.")
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return {"x": content}
            if sum(entry.file_size for entry in content.zip.infolist()) > MAX_BYTES:
                raise UserError(
                    f"{path}: unpacks to over {MAX_BYTES >> 30} GiB, the limit. "
                    "Read it lazily in a LightningDataModule."
                )
            return {name: np.asarray(content[name]) for name in content.files}
    except UserError:
        raise
    except Exception as error:  # numpy lets the errors of zipfile, zlib and tokenize through
        if "allow_pickle" in str(error):
            raise UserError(
                f"{path}: holds Python objects, which could run code and are not loaded. "
                "Save arrays of numbers, and text labels with .astype(str)."
            ) from error
        raise UserError(f"{path}: is truncated or damaged ({error}). Save it again.") from error


def _check_layout(path: Path, arrays: Named, splits: list[str]) -> None:
    names = [f"{side}_{split}" for split in splits for side in "xy"]
    others = [name for name in arrays if name not in names]
    refuse(f"{path}: has no array {n}.{suggest(n, others)}" for n in names if n not in arrays)
    if others:
        log.warning("%s: %s not used. Validation arrays are x_val, y_val.", path, ", ".join(others))
    refuse(
        f"{path}: {name} has shape {list(arrays[name].shape)}. It needs a row for each sample."
        for name in names
        if not arrays[name].size or not arrays[name].ndim
    )
    problems = []
    for split in splits:
        x = arrays[f"x_{split}"]
        y = arrays[f"y_{split}"]
        if len(x) != len(y):
            problems.append(f"{path}: x_{split} has {len(x)} rows, but y_{split} has {len(y)}.")
        for side, array in (("x", x), ("y", y)):
            train = arrays[f"{side}_train"]
            if (array.shape[1:], _family(array)) != (train.shape[1:], _family(train)):
                problems.append(
                    f"{path}: {side}_{split} is {array.dtype} {list(array.shape)}, but "
                    f"{side}_train is {train.dtype} {list(train.shape)}. Save both alike."
                )
    refuse(problems)


def _family(array: NDArray[Any]) -> str:
    """Return "pixels", or numpy's kind with all integers as "i" and all strings as "U"."""
    if array.dtype == np.uint8 and array.ndim in (3, 4):
        return "pixels"
    return {"u": "i", "S": "U"}.get(array.dtype.kind, array.dtype.kind)


def _to_tensor(where: str, array: NDArray[Any], pixels: Pixels | None) -> Tensor:
    """Convert to uint8 for pixels, int64 for other integers, and float32 for the rest."""
    if array.ndim == 1:
        array = array[:, None]
    if array.dtype.kind in "iu":
        dtype = np.uint8 if pixels else np.int64
        return torch.from_numpy(np.ascontiguousarray(array, dtype))
    if array.dtype.kind not in "fb":
        raise UserError(f"{where} holds {array.dtype}. Save real numbers.")
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(array, np.float32)
    if not (np.isfinite(array.min()) and np.isfinite(array.max())):
        row = np.argmin(np.isfinite(array).reshape(len(array), -1).all(1))
        raise UserError(f"{where}[{row}] has NaN or infinity. Fill it in, or drop that row.")
    return torch.from_numpy(array)


def _targets(path: Path, ys: Named, x: NDArray[Any]) -> tuple[dict[str, Tensor], DataInfo]:
    """Return each split's targets, and what kind of task they make of the training inputs `x`."""
    y_train = ys["train"]
    input_shape = x.shape[1:] or (1,)
    one_per_sample = y_train.size == len(y_train)

    if y_train.dtype.kind == "f":
        if one_per_sample and (y_train == y_train.round()).all():
            log.warning("%s: y_train is float, so this is regression. Classes are integers.", path)
        values = {split: _to_tensor(f"{path}: y_{split}", y, None) for split, y in ys.items()}
        count = y_train.size // len(y_train)
        return values, DataInfo(kind="regression", input_shape=input_shape, num_outputs=count)

    if _are_next_tokens(y_train, x):
        tokens = _checked_indices(path, ys, may_skip=True)
        count = 1 + max(int(x.max()), *(int(y.max()) for y in tokens.values()))
        return tokens, DataInfo(kind="language_model", input_shape=input_shape, num_outputs=count)

    if y_train.dtype.kind not in "iubUS" or not one_per_sample:
        raise UserError(
            f"{path}: y_train is {y_train.dtype} {list(y_train.shape)}. Save one class for each "
            "sample (y.argmax(1) of one-hot rows), or floats for regression."
        )
    ys = {split: y.reshape(-1) for split, y in ys.items()}
    names = None
    if _family(y_train) == "U":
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
    if y.ndim != 2 or y.shape != x.shape or not _family(x) == _family(y) == "i":
        return False
    return y.shape[1] > 1 and bool(y.max() > 1)  # not one-hot rows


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
            wrong &= y != _SKIPPED_TOKEN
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
