"""Find, decode and prepare image files, one at a time."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.utils.data import Dataset

from runner.plugin_api import DataInfo, NewInputs, UserError, require

from ..arrays import first_sample
from ..folders import FileType, find_new_files
from .pixels import Pixels

MAX_PIXELS = 80_000_000
MAX_ASPECT = 100  # resizing by the shorter side would blow a thinner image up
# Pillow's other formats include some that start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_EXTENSIONS = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm"),
}
IMAGES = FileType("images", frozenset(_EXTENSIONS), "cat/1.jpg")


@attrs.frozen(eq=False, slots=False)
class Pictures(Dataset[Any]):
    """Files that are decoded when asked for, and prepared as `info` records."""

    files: Sequence[str]
    labels: Sequence[int]
    info: DataInfo

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        channels, height, width = self.info.input_shape
        image = with_channels(decode(self.files[index]), channels)
        if "processor" in self.info.preprocessing:
            inputs = process(self._processor, image)
            if inputs.shape != (channels, height, width):
                raise UserError(
                    f"{self.files[index]}: the model's image processor makes it "
                    f"{list(inputs.shape)}, unlike the others. Crop all images to one shape."
                )
            return inputs, self.labels[index]
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.array(image)).view(height, width, channels).permute(2, 0, 1)
        scale = Pixels(**self.info.preprocessing["pixels"])
        return scale(pixels.contiguous()), self.labels[index]

    @cached_property
    def _processor(self) -> Any:
        recorded = self.info.preprocessing["processor"]
        transformers = require("transformers", "hf")
        # The name comes from a file, so it may pick nothing but an image processor.
        kind = getattr(transformers, recorded["class"], None)
        if not (isinstance(kind, type) and issubclass(kind, transformers.BaseImageProcessor)):
            raise UserError(f"transformers has no image processor {recorded['class']}. Upgrade it.")
        processor: Any = kind
        return processor.from_dict(dict(recorded["settings"]))


class PaddedPictures(Pictures):
    """For a processor that keeps each image's shape, pads a batch, and marks the real pixels."""

    def __getitem__(self, index: int) -> Any:
        return first_sample(self.fetch(torch.tensor([index])))

    def fetch(self, indices: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Return a whole batch of inputs and targets."""
        rows = indices.tolist()
        channels = self.info.input_shape[0]
        images = [with_channels(decode(self.files[row]), channels) for row in rows]
        batch = self._processor(images, return_tensors="pt")
        inputs = {"pixel_values": batch["pixel_values"].float(), "pixel_mask": batch["pixel_mask"]}
        return inputs, torch.tensor([self.labels[row] for row in rows])


def pictures(files: Sequence[str], labels: Sequence[int], info: DataInfo) -> Pictures:
    if info.preprocessing.get("padding") == "batch":
        return PaddedPictures(files, labels, info)
    return Pictures(files, labels, info)


def with_channels(image: Image.Image, channels: int) -> Image.Image:
    return image.convert("L" if channels == 1 else "RGB")


def process(processor: Any, image: Image.Image) -> Tensor:
    """Run a Hugging Face image processor. Returns [channels, height, width]."""
    inputs: Tensor = processor(image, return_tensors="pt")["pixel_values"][0]
    return inputs.float()


def read_pictures(path: Path, info: DataInfo) -> NewInputs:
    files, names = find_new_files(path, IMAGES)
    for file in files:
        inspect(file)
    return NewInputs(samples=pictures(files, [0] * len(files), info), names=names)


def inspect(file: str) -> tuple[tuple[int, int], bool]:
    """Check that the whole file decodes. Return its upright (height, width), and if it is grey."""
    with _opened(file) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # a JPEG is still read to its end, at an eighth of the size
        stored = image.size
        upright = _eight_bit(image)
        grey = upright.mode == "L"
        if upright.size != stored:  # turned by its EXIF data
            return (width, height), grey
        return (height, width), grey


def decode(file: str) -> Image.Image:
    """Read an image: upright, in 8-bit grey or RGB, with what is transparent on white."""
    with _opened(file) as image:
        return _eight_bit(image)


@contextmanager
def _opened(file: str) -> Iterator[Image.Image]:
    try:
        # Pillow warns of odd metadata, and of sizes that are refused here anyway.
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if max(image.size) > MAX_ASPECT * min(image.size):
                raise ValueError(f"one side is over {MAX_ASPECT} times the other")
            yield image
    except Image.DecompressionBombError as error:
        raise UserError(
            f"{file}: is over the limit of {MAX_PIXELS:,} pixels. Shrink it."
        ) from error
    except Exception as error:  # Pillow's decoders raise many kinds
        cause = str(error)
        if isinstance(error, UnidentifiedImageError):
            cause = "unknown format"
        raise UserError(
            f"{file}: can't be read as an image ({cause}). Replace or remove it."
        ) from error


def _eight_bit(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns a 16-bit image white.
        values = np.asarray(image)
        white = 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= white):
            raise ValueError(f"its values are not all from 0 to {white}")
        scaled = values * np.float32(255 / white)
        return Image.fromarray(scaled.round().astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    if image.mode != mode:
        image = image.convert(mode)
    return image
