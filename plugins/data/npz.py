"""NumPy archives. Pickled objects in them are never loaded."""

import logging
from pathlib import Path

import attrs
import numpy as np
import torch

from runner.plugin_api import (
    Count,
    DataInfo,
    DataSource,
    GuideRequest,
    InputGuide,
    NewInputs,
    Positive,
    Splits,
    UserError,
    refuse,
    suggest,
)

from .arrays import Arrays, unlabelled
from .guides.images import image_guide
from .images.pixels import Pixels
from .locations import existing
from .numpy_files.targets import read_targets
from .numpy_files.values import Named, family, to_tensor
from .splitting import VAL_SHARE, divide_unlabelled, hold_out

log = logging.getLogger(__name__)
MAX_BYTES = 16 * 2**30


@attrs.frozen(kw_only=True)
class Npz(DataSource):
    path: str | None = None
    batch_size: Positive = 64
    num_workers: Count = 0

    def load(self) -> Splits:
        path = existing(self.path, "an .npz file with x_train, y_train, x_test and y_test")
        arrays = _read(path)
        if "x_train" in arrays and not any(name.lower().startswith("y") for name in arrays):
            return _unlabelled_splits(path, arrays)
        splits = ["train", "test"]
        if "x_val" in arrays or "y_val" in arrays:
            splits.append("val")
        _check_layout(path, arrays, splits, sides="xy")

        x_train = arrays["x_train"]
        ys = {split: arrays[f"y_{split}"] for split in splits}
        targets, info = read_targets(path, ys, x_train)
        pixels = None
        if family(x_train) == "pixels":
            pixels = Pixels()
            info = attrs.evolve(info, preprocessing=pixels.as_dict())
        sets = {}
        for split in splits:
            inputs = to_tensor(f"{path}: x_{split}", arrays[f"x_{split}"], pixels)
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

    def input_guide(self, request: GuideRequest) -> InputGuide | None:
        return image_guide(request)

    def read_inputs(self, path: Path, info: DataInfo) -> NewInputs:
        return read_images_or_arrays(path, info)


def _unlabelled_splits(path: Path, arrays: Named) -> Splits:
    given = [split for split in ("train", "val", "test") if f"x_{split}" in arrays]
    _check_layout(path, arrays, given, sides="x")
    x_train = arrays["x_train"]
    info = DataInfo(kind="unlabelled", input_shape=x_train.shape[1:] or (1,), num_outputs=0)
    pixels = None
    if family(x_train) == "pixels":
        pixels = Pixels()
        info = attrs.evolve(info, preprocessing=pixels.as_dict())

    parts = {
        split: to_tensor(f"{path}: x_{split}", arrays.pop(f"x_{split}"), pixels) for split in given
    }
    counts = {split: len(part) for split, part in parts.items()}
    inputs = torch.cat(list(parts.values()))
    samples = Arrays(inputs, torch.zeros(len(inputs), dtype=torch.int64), prepare=pixels)
    train, val, test = map(samples.take, divide_unlabelled(counts, path))
    return Splits(train=train, val=val or None, test=test, info=info)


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
    inputs = to_tensor(f"{path}: {name}", array.reshape(-1, *shape), pixels)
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


def _check_layout(path: Path, arrays: Named, splits: list[str], sides: str) -> None:
    """Check the arrays of each split. `sides` is "xy", or "x" without labels."""
    names = [f"{side}_{split}" for split in splits for side in sides]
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
        y = arrays.get(f"y_{split}", x)
        if len(x) != len(y):
            problems.append(f"{path}: x_{split} has {len(x)} rows, but y_{split} has {len(y)}.")
        for side in sides:
            array = arrays[f"{side}_{split}"]
            train = arrays[f"{side}_train"]
            if (array.shape[1:], family(array)) != (train.shape[1:], family(train)):
                problems.append(
                    f"{path}: {side}_{split} is {array.dtype} {list(array.shape)}, but "
                    f"{side}_train is {train.dtype} {list(train.shape)}. Save both alike."
                )
    refuse(problems)
