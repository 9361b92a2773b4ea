"""A folder of images, or a folder of them for each class, read lazily."""

import json
import logging
from collections import Counter
from pathlib import Path
from statistics import median_low
from typing import Annotated, Any, Literal

import attrs

from runner.plugin_api import (
    Count,
    DataInfo,
    DataSource,
    GuideRequest,
    InputGuide,
    NewInputs,
    Positive,
    Range,
    Splits,
    UserError,
    refuse,
    track,
)

from ..models.hf.architecture import refuse_other_modality
from ..models.hub import from_pretrained
from .folders import FolderSamples, find_samples
from .guides.images import image_guide
from .images.pictures import IMAGES, decode, inspect, pictures, read_pictures, with_channels
from .images.pixels import Pixels
from .tabular.labels import Classes

log = logging.getLogger(__name__)
_LARGEST_DEFAULT_SIDE = 224
_LISTED_PROBLEMS = 10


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
        if self.pretrained:
            refuse_other_modality(self.pretrained, "images", self.path)
        samples = find_samples(self.path, IMAGES, self.classes, self.pretrained)
        shape, preprocessing = self._preprocessing(samples)
        log.info("%d images, prepared as %s", len(samples.files), list(shape))
        info = DataInfo(
            kind="classification" if samples.class_names else "unlabelled",
            input_shape=shape,
            num_outputs=len(samples.class_names or ()),
            class_names=samples.class_names,
            preprocessing=preprocessing,
        )
        train, val, test = (pictures(files, targets, info) for files, targets in samples.splits())
        return Splits(train=train, val=val or None, test=test, info=info)

    def input_guide(self, request: GuideRequest) -> InputGuide | None:
        return image_guide(request)

    def read_inputs(self, path: Path, info: DataInfo) -> NewInputs:
        return read_pictures(path, info)

    def _preprocessing(self, samples: FolderSamples) -> tuple[tuple[int, ...], dict[str, Any]]:
        """Return the shape of an input, and the value of `DataInfo.preprocessing`."""
        sizes, all_grey = _inspect_all(samples.files)
        if self.pretrained:
            return _pretrained_preprocessing(self.pretrained, samples, sizes)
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


def _pretrained_preprocessing(
    name: str, samples: FolderSamples, sizes: Counter[tuple[int, int]]
) -> tuple[tuple[int, ...], dict[str, Any]]:
    """Record the model's image processor, and the shape that it gives the first file."""
    processor = from_pretrained("AutoImageProcessor", name, "data.pretrained", backend="pil")
    config = from_pretrained("AutoConfig", name, "data.pretrained")
    image = with_channels(decode(samples.files[0]), getattr(config, "num_channels", 3))
    inputs = processor(image, return_tensors="pt")
    settings = json.loads(processor.to_json_string())
    recorded: dict[str, Any] = {
        "processor": {"class": type(processor).__name__, "settings": settings}
    }
    # Labelled images of one shape stay a plain tensor, which is what a classifier takes.
    shapes_differ = len({height / width for height, width in sizes}) > 1
    if "pixel_mask" in inputs and (shapes_differ or not samples.class_names):
        recorded["padding"] = "batch"
    return tuple(inputs["pixel_values"][0].shape), recorded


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
