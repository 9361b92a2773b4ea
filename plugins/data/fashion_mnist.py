"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017): 70,000 grey pictures of clothes, 28 by 28."""

import gzip
import hashlib
import logging
import os
import zlib
from pathlib import Path

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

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
    atomic_path,
)

from .arrays import Arrays
from .guides.images import image_guide
from .images.pixels import Pixels
from .locations import existing
from .npz import read_images_or_arrays
from .splitting import hold_out

log = logging.getLogger(__name__)
DEBIAN = Path("/usr/share/datasets/fashion-mnist")
URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
# Of the unpacked content, which stays the same when a distribution recompresses the files.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_MAX_BYTES = 64 * 2**20
_PIXELS = Pixels((0.286,), (0.353,))
_SIDE = 28
_SHIFT = 2
_VAL_SHARE = 1 / 12  # 5,000 of 60,000


@attrs.frozen(kw_only=True)
class FashionMNIST(DataSource):
    path: str | None = None
    augment: bool = False
    batch_size: Positive = 128
    num_workers: Count = 0

    def load(self) -> Splits:
        folder = self._folder()
        train = _read_split(folder, "train")
        test = _read_split(folder, "t10k")
        train, val = map(train.take, hold_out(train.targets.numpy(), _VAL_SHARE))
        if self.augment:
            train = attrs.evolve(train, prepare=_flip_and_shift)
        info = DataInfo(
            kind="classification",
            input_shape=(1, _SIDE, _SIDE),
            num_outputs=len(CLASSES),
            class_names=CLASSES,
            preprocessing=_PIXELS.as_dict(),
        )
        return Splits(train=train, val=val or None, test=test, info=info)

    def input_guide(self, request: GuideRequest) -> InputGuide | None:
        return image_guide(request)

    def read_inputs(self, path: Path, info: DataInfo) -> NewInputs:
        return read_images_or_arrays(path, info)

    def _folder(self) -> Path:
        if self.path is not None:
            return existing(self.path, "the folder with Fashion-MNIST's four files")
        if all((DEBIAN / f"{name}.gz").is_file() for name in SHA256):
            return DEBIAN
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = cache / "shrink-runner" / "fashion-mnist"
        for name in SHA256:
            if not (folder / f"{name}.gz").is_file():
                _download(name, folder)
        return folder


def _download(name: str, folder: Path) -> None:
    from http.client import HTTPException
    from urllib.request import urlopen

    url = f"{URL}{name}.gz"
    log.info("Downloading %s to %s", url, folder)
    try:
        with atomic_path(folder / f"{name}.gz") as partial, urlopen(url, timeout=30) as response:
            partial.write_bytes(response.read(_MAX_BYTES))
            with gzip.open(partial) as file:
                if hashlib.sha256(file.read(_MAX_BYTES)).hexdigest() != SHA256[name]:
                    raise OSError("its checksum is wrong")
    except (OSError, EOFError, HTTPException, zlib.error) as error:
        raise UserError(
            f"data=fashion_mnist: can't download {url} ({error}). Install Debian's "
            "dataset-fashion-mnist, or give the folder with the four files as data.path."
        ) from error


def _read_split(folder: Path, split: str) -> Arrays:
    images = _read_idx(folder / f"{split}-images-idx3-ubyte", (_SIDE, _SIDE))
    labels = _read_idx(folder / f"{split}-labels-idx1-ubyte", ())
    if len(images) != len(labels) or labels.max() >= len(CLASSES):
        raise UserError(
            f"{folder}: the {split} files have {len(images)} images and {len(labels)} labels up to "
            f"{int(labels.max())}. Each image needs one label from 0 to 9."
        )
    return Arrays(images.unsqueeze(1), labels.long(), prepare=_PIXELS)


def _read_idx(path: Path, shape: tuple[int, ...]) -> Tensor:
    """Read an IDX file of bytes: a magic number, the size of each axis, then the values."""
    if not path.is_file():
        path = path.with_suffix(".gz")
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            header = file.read(8 + 4 * len(shape))
            magic, count, *sides = np.frombuffer(header, ">u4").tolist()
            if (magic, *sides) != (0x801 + len(shape), *shape):
                raise ValueError("its header is wrong")
            if not 0 < count * _SIDE**2 <= _MAX_BYTES:
                raise ValueError(f"it declares {count} samples")
            values = np.empty((count, *shape), np.uint8)
            # In parts, because gzip makes a copy of whatever is read at once.
            parts = np.array_split(values.reshape(-1), 64)
            bytes_read = sum(file.readinto(part.data) for part in parts)
            if bytes_read != values.size or file.read(1):
                raise ValueError("its length is wrong")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(
            f"{path}: is missing or damaged ({getattr(error, 'strerror', None) or error}). "
            "Copy Fashion-MNIST's four files there again, or leave data.path out."
        ) from error
    return torch.from_numpy(values)


def _flip_and_shift(images: Tensor) -> Tensor:
    """Flip half of the [batch, 1, 28, 28] images, and shift each by a few pixels."""
    count = len(images)
    offsets = torch.randint(2 * _SHIFT + 1, (2, count, 1))
    rows, columns = offsets + torch.arange(_SIDE)
    flipped = torch.rand(count, 1) < 0.5
    columns = torch.where(flipped, columns.flip(1), columns)
    padded = functional.pad(images[:, 0], (_SHIFT,) * 4)
    samples = torch.arange(count)
    moved = padded[samples[:, None, None], rows[:, :, None], columns[:, None, :]]
    return _PIXELS(moved.unsqueeze(1))
