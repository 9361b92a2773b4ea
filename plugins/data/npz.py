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
        splits = ["train", "test", *(["val"] if arrays.keys() & {"x_val", "y_val"} else [])]
        _check_layout(path, arrays, splits)
        first = arrays["x_train"]
        pixels = Pixels() if first.dtype == np.uint8 and first.ndim in (3, 4) else None
        targets, info = _targets(path, {s: arrays[f"y_{s}"] for s in splits}, first)
        info = attrs.evolve(info, preprocessing=pixels.as_dict() if pixels else {})
        sets = {
            s: Arrays(
                _inputs(f"{path}: x_{s}", arrays[f"x_{s}"], pixels), targets[s], prepare=pixels
            )
            for s in splits
        }
        if "val" not in sets:
            classes = info.kind == "classification"
            groups = targets["train"].numpy() if classes else np.zeros(len(first))
            sets["train"], sets["val"] = map(sets["train"].take, hold_out(groups, VAL_SHARE))
        info = attrs.evolve(info, target_scale=sets["train"].target_scale())
        val = sets["val"] if len(sets["val"]) else None
        return Splits(train=sets["train"], val=val, test=sets["test"], info=info)

    def read_inputs(self, path: Path, info: DataInfo) -> NewInputs:
        return read_images_or_arrays(path, info)


def read_images_or_arrays(path: Path, info: DataInfo) -> NewInputs:
    """An .npy or .npz file of samples or, for a model that was given pixels, image files."""
    existing(path, "an .npy or .npz file", "predict.input")
    pixels = Pixels(**info.preprocessing["pixels"]) if "pixels" in info.preprocessing else None
    if pixels and path.suffix.lower() not in (".npy", ".npz"):
        from .images.pictures import read_pictures

        return read_pictures(path, info)
    arrays = _read(path)
    name = next((n for n in ("x", "x_test") if n in arrays), next(iter(arrays), ""))
    if name not in ("x", "x_test") and len(arrays) != 1:
        raise UserError(f"{path}: holds {', '.join(arrays) or 'nothing'}. Name the inputs x.")
    array, shape = arrays[name], tuple(info.input_shape)
    # One sample needs no batch axis, and grey images need no channel axis.
    forms = (shape, shape[1:]) if len(shape) == 3 and shape[0] == 1 else (shape,)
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
    inputs = _inputs(f"{path}: {name}", array.reshape(-1, *shape), pixels)
    return unlabelled(inputs, [str(row) for row in range(len(inputs))], pixels)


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
        x, y = arrays[f"x_{split}"], arrays[f"y_{split}"]
        if len(x) != len(y):
            problems.append(f"{path}: x_{split} has {len(x)} rows, but y_{split} has {len(y)}.")
        for side, array in (("x", x), ("y", y)):
            model = arrays[f"{side}_train"]
            if (array.shape[1:], _family(array)) != (model.shape[1:], _family(model)):
                problems.append(
                    f"{path}: {side}_{split} is {array.dtype} {list(array.shape)}, but "
                    f"{side}_train is {model.dtype} {list(model.shape)}. Save both alike."
                )
    refuse(problems)


def _family(array: NDArray[Any]) -> str:
    if array.dtype == np.uint8 and array.ndim in (3, 4):
        return "pixels"
    return {"u": "i", "S": "U"}.get(array.dtype.kind, array.dtype.kind)


def _inputs(where: str, array: NDArray[Any], pixels: Pixels | None) -> Tensor:
    array = array[:, None] if array.ndim == 1 else array
    if array.dtype.kind in "iu":
        return torch.from_numpy(np.ascontiguousarray(array, np.uint8 if pixels else np.int64))
    if array.dtype.kind not in "fb":
        raise UserError(f"{where} holds {array.dtype}. Save real numbers.")
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(array, np.float32)
    if not (np.isfinite(array.min()) and np.isfinite(array.max())):
        row = np.argmin(np.isfinite(array).reshape(len(array), -1).all(1))
        raise UserError(f"{where}[{row}] has NaN or infinity. Fill it in, or drop that row.")
    return torch.from_numpy(array)


def _targets(path: Path, ys: Named, x: NDArray[Any]) -> tuple[dict[str, Tensor], DataInfo]:
    shape, first = x.shape[1:] or (1,), ys["train"]
    if first.dtype.kind == "f":
        if first.size == len(first) and (first == first.round()).all():
            log.warning("%s: y_train is float, so this is regression. Classes are integers.", path)
        values = {s: _inputs(f"{path}: y_{s}", y, None) for s, y in ys.items()}
        count = first.size // len(first)
        return values, DataInfo(kind="regression", input_shape=shape, num_outputs=count)
    tokens = first.ndim == 2 and first.shape == x.shape and _family(x) == _family(first) == "i"
    tokens = tokens and first.shape[1] > 1 and bool(first.max() > 1)  # not one-hot rows
    if first.dtype.kind not in "iubUS" or not (tokens or first.size == len(first)):
        raise UserError(
            f"{path}: y_train is {first.dtype} {list(first.shape)}. Save one class for each sample "
            "(y.argmax(1) of one-hot rows), or floats for regression."
        )
    ys = ys if tokens else {split: y.reshape(-1) for split, y in ys.items()}
    names = None
    if _family(first) == "U":
        ys = {s: np.char.decode(y, "utf-8") if y.dtype.kind == "S" else y for s, y in ys.items()}
        names = np.unique(ys["train"])
        refuse(_unseen(path, ys))
        ys = {split: np.searchsorted(names, y) for split, y in ys.items()}
    ys = {split: y.astype(np.int64) for split, y in ys.items()}
    for split, y in ys.items():
        wrong = ((y < 0) | (y >= MAX_CLASSES)) & ~(tokens & (y == _SKIPPED_TOKEN))
        if wrong.any():
            raise UserError(
                f"{path}: y_{split}[{np.argwhere(wrong)[0, 0]}] is {y[wrong][0]}. Number classes "
                f"from 0, below {MAX_CLASSES:,}, or save floats for regression."
            )
    # Numbers need no look-up, and a few rows that calibrate a trained model may lack classes.
    for problem in [] if tokens else _unseen(path, ys):
        log.warning("%s", problem)
    info = DataInfo(
        kind="language_model" if tokens else "classification",
        input_shape=shape,
        num_outputs=1 + int(max(x.max() if tokens else 1, *(y.max() for y in ys.values()))),
        class_names=None if names is None else tuple(names.tolist()),
    )
    return {split: torch.from_numpy(y) for split, y in ys.items()}, info


def _unseen(path: Path, ys: Named) -> list[str]:
    rows = {split: np.flatnonzero(~np.isin(y, ys["train"])) for split, y in ys.items()}
    return [
        f'{path}: y_{split}[{found[0]}] is "{ys[split][found[0]]}", a label that y_train lacks.'
        for split, found in rows.items()
        if len(found)
    ]
