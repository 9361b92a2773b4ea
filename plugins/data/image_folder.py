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
        return Splits(train=train, val=val if len(val) else None, test=test, info=info)

    def read_inputs(self, path: Path, info: DataInfo) -> NewInputs:
        return read_pictures(path, info)

    def _preprocessing(self, files: list[str]) -> tuple[tuple[int, ...], dict[str, Any]]:
        sizes, grey = _inspect_all(files)
        if self.pretrained:
            key = "data.pretrained"
            processor = from_pretrained("AutoImageProcessor", self.pretrained, key, backend="pil")
            grey = (
                getattr(from_pretrained("AutoConfig", self.pretrained, key), "num_channels", 3) == 1
            )
            shape = process(processor, decode(files[0]).convert("L" if grey else "RGB")).shape
            settings = json.loads(processor.to_json_string())
            recorded = {"class": type(processor).__name__, "settings": settings}
            return tuple(shape), {"processor": recorded}
        channels = self.channels or (1 if grey else 3)
        refuse(
            f"data.{key}={list(values)}: needs 1 value, or one for each of {channels} channel(s)."
            for key, values in (("mean", self.mean), ("std", self.std))
            if values is not None and len(values) not in (1, channels)
        )
        size = next(iter(sizes))
        if self.size or len(sizes) > 1 or max(size) > _LARGEST_DEFAULT_SIDE:
            side = self.size or min(median_low(map(min, sizes.elements())), _LARGEST_DEFAULT_SIDE)
            size = side, side
        return (channels, *size), Pixels(self.mean or (0.0,), self.std or (1.0,)).as_dict()


def _split_folders(root: Path) -> dict[str, Path]:
    folders = [entry for entry in visible(root) if entry.is_dir()]
    splits = named_splits(folders)
    # A class may be called "train", too: beside "plane" and "car", and with no folders in it.
    if not splits or (len(splits) == 1 and not any(e.is_dir() for e in visible(splits["train"]))):
        if nested := [f for f in folders if f.name.lower() in ("test", "testing", "training")]:
            inner = visible(nested[0])
            if inner and all(entry.is_dir() for entry in inner):
                raise UserError(
                    f"{nested[0]}: looks like a split, but there is no folder named train. Name "
                    "the splits train, val and test, or give this folder as data.path."
                )
        return {"train": root}
    if others := [folder.name for folder in folders if folder not in splits.values()]:
        log.warning("%s: %s not used. Splits are named train, val, test.", root, ", ".join(others))
    return splits


def _class_images(folder: Path, strays: list[str]) -> dict[str, list[str]]:
    by_class = {}
    for entry in visible(folder):
        if not entry.is_dir():
            strays.append(str(entry))
        elif images := find_images(entry, strays):
            by_class[entry.name] = images
        else:
            # Skipping it would shift the numbers of the classes after it.
            raise UserError(f"{entry}: has no images. Add some, or remove the folder.")
    if not by_class:
        raise UserError(f"{folder}: has no class folders. Give {_LAYOUT}, as in cat/1.jpg.")
    return by_class


def _inspect_all(files: list[str]) -> tuple[Counter[tuple[int, int]], bool]:
    """How many images have each size, and whether all are grey. Unreadable ones are named."""
    sizes: Counter[tuple[int, int]] = Counter()
    all_grey, problems = True, []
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
