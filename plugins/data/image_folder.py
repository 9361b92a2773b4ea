"""A folder of images for each class, read lazily."""

import json
import logging
from collections import Counter
from pathlib import Path
from statistics import median_low
from typing import Annotated, Any, Literal

import attrs
import numpy as np

from runner.plugin_api import (
    Count,
    DataInfo,
    DataSource,
    NewInputs,
    Positive,
    Range,
    Splits,
    UserError,
    refuse,
    track,
)

from ..models.hub import from_pretrained
from .images.pictures import (
    Pictures,
    decode,
    find_images,
    inspect,
    process,
    read_pictures,
    report_strays,
    with_channels,
)
from .images.pixels import Pixels
from .locations import existing, visible
from .splitting import divide, named_splits
from .tabular.labels import Classes, number_labels

log = logging.getLogger(__name__)
_LARGEST_DEFAULT_SIDE = 224
_LISTED_PROBLEMS = 10
_LAYOUT = "a folder with a folder of images for each class"


@attrs.frozen(kw_only=True)
class ImageFolder(DataSource):
    path: str | None = None
    size: Annotated[int, Range(1, 4096)] | None = None
    channels: Literal[1, 3] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[Annotated[float, Range(above=0)], ...] | None = None
    classes: Classes = None
    pretrained: str | None = None
    batch_size: Positive = 32
    num_workers: Count = 0

    def __attrs_post_init__(self) -> None:
        own = [key for key in ("size", "channels", "mean", "std") if getattr(self, key) is not None]
        if own and self.pretrained:
            raise UserError(
                f"data.{own[0]} is set, but the images are prepared as {self.pretrained} expects. "
                "Leave it out, or set data.pretrained=null."
            )

    def load(self) -> Splits:
        root = existing(self.path, _LAYOUT)
        if not root.is_dir():
            raise UserError(f"data.path={root}: is a file. Give {_LAYOUT}.")
        files: list[str] = []
        labels: list[str] = []
        strays: list[str] = []
        places: dict[str, str] = {}
        counts = {}
        for split, folder in _split_folders(root).items():
            by_class = _class_images(folder, strays)
            counts[split] = sum(map(len, by_class.values()))
            for label, images in by_class.items():
                places.setdefault(label, str(folder / label))
                files += images
                labels += [label] * len(images)
        report_strays(strays)
        trained = sorted(set(labels[: counts["train"]]))
        names, numbers = number_labels(places, trained, self.classes, self.pretrained)
        targets = np.array([numbers[label] for label in labels])
        parts = divide(targets, counts, f"data.path={root}")
        shape, preprocessing = self._preprocessing(files)
        log.info("%d images, prepared as %s", len(files), list(shape))
        info = DataInfo(
            kind="classification",
            input_shape=shape,
            num_outputs=len(names),
            class_names=names,
            preprocessing=preprocessing,
        )
        train, val, test = (
            Pictures([files[row] for row in rows], targets[rows].tolist(), info) for rows in parts
        )
        return Splits(train=train, val=val or None, test=test, info=info)

    def read_inputs(self, path: Path, info: DataInfo) -> NewInputs:
        return read_pictures(path, info)

    def _preprocessing(self, files: list[str]) -> tuple[tuple[int, ...], dict[str, Any]]:
        """Return the shape of an input, and the value of `DataInfo.preprocessing`."""
        sizes, all_grey = _inspect_all(files)
        if self.pretrained:
            return _pretrained_preprocessing(self.pretrained, files[0])
        channels = self.channels or (1 if all_grey else 3)
        refuse(
            f"data.{key}={list(values)}: needs 1 value, or one for each of {channels} channel(s)."
            for key, values in (("mean", self.mean), ("std", self.std))
            if values is not None and len(values) not in (1, channels)
        )
        size = next(iter(sizes))
        if self.size or len(sizes) > 1 or max(size) > _LARGEST_DEFAULT_SIDE:
            median_side = median_low(map(min, sizes.elements()))
            side = self.size or min(median_side, _LARGEST_DEFAULT_SIDE)
            size = (side, side)
        pixels = Pixels(self.mean or (0.0,), self.std or (1.0,))
        return (channels, *size), pixels.as_dict()


def _pretrained_preprocessing(name: str, example: str) -> tuple[tuple[int, ...], dict[str, Any]]:
    """Record the model's image processor, and the shape that it gives the `example` file."""
    processor = from_pretrained("AutoImageProcessor", name, "data.pretrained", backend="pil")
    config = from_pretrained("AutoConfig", name, "data.pretrained")
    image = with_channels(decode(example), getattr(config, "num_channels", 3))
    shape = process(processor, image).shape
    settings = json.loads(processor.to_json_string())
    return tuple(shape), {"processor": {"class": type(processor).__name__, "settings": settings}}


def _split_folders(root: Path) -> dict[str, Path]:
    """Return the folder of each split. Without split folders, `root` is the training split."""
    folders = [entry for entry in visible(root) if entry.is_dir()]
    splits = named_splits(folders)
    # A class may be called "train", too: beside "plane" and "car", and with no folders in it.
    if len(splits) == 1 and not any(entry.is_dir() for entry in visible(splits["train"])):
        splits = {}
    if not splits:
        _refuse_split_without_train(folders)
        return {"train": root}
    unused = [folder.name for folder in folders if folder not in splits.values()]
    if unused:
        log.warning("%s: %s not used. Splits are named train, val, test.", root, ", ".join(unused))
    return splits


def _refuse_split_without_train(folders: list[Path]) -> None:
    for folder in folders:
        if folder.name.lower() not in ("test", "testing", "training"):
            continue
        entries = visible(folder)
        if entries and all(entry.is_dir() for entry in entries):
            raise UserError(
                f"{folder}: looks like a split, but there is no folder named train. Name "
                "the splits train, val and test, or give this folder as data.path."
            )
        return


def _class_images(folder: Path, strays: list[str]) -> dict[str, list[str]]:
    """Return the image files of each class. Other files are added to `strays`."""
    by_class = {}
    for entry in visible(folder):
        if not entry.is_dir():
            strays.append(str(entry))
            continue
        images = find_images(entry, strays)
        if not images:
            # Skipping it would shift the numbers of the classes after it.
            raise UserError(f"{entry}: has no images. Add some, or remove the folder.")
        by_class[entry.name] = images
    if not by_class:
        raise UserError(f"{folder}: has no class folders. Give {_LAYOUT}, as in cat/1.jpg.")
    return by_class


def _inspect_all(files: list[str]) -> tuple[Counter[tuple[int, int]], bool]:
    """Count the images of each size, and tell whether all are grey. Refuse unreadable ones."""
    sizes: Counter[tuple[int, int]] = Counter()
    all_grey = True
    problems = []
    for file in track(files, "Checking images"):
        try:
            size, grey = inspect(file)
        except UserError as error:
            problems.append(str(error))
            if len(problems) == _LISTED_PROBLEMS:
                break
        else:
            sizes[size] += 1
            all_grey &= grey
    refuse(problems)
    return sizes, all_grey
