"""The 1,797 handwritten digits of 8 by 8 pixels that come with scikit-learn (UCI; Alpaydin)."""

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
)

from .arrays import Arrays
from .guides.images import image_guide
from .images.pixels import Pixels
from .npz import read_images_or_arrays
from .splitting import divide

_LARGEST_VALUE = 16


@attrs.frozen(kw_only=True)
class Digits(DataSource):
    batch_size: Positive = 32
    num_workers: Count = 0

    def load(self) -> Splits:
        from sklearn.datasets import load_digits  # slow to import, and `read_inputs` needs none

        pixels, labels = load_digits(return_X_y=True)
        images = torch.from_numpy(pixels).float().reshape(-1, 1, 8, 8) / _LARGEST_VALUE
        labels = labels.astype(np.int64)
        samples = Arrays(images, torch.from_numpy(labels))
        split_rows = divide(labels, {"train": len(labels)}, "digits")
        train, val, test = map(samples.take, split_rows)
        info = DataInfo(
            kind="classification",
            input_shape=(1, 8, 8),
            num_outputs=10,
            class_names=tuple("0123456789"),
            preprocessing=Pixels().as_dict(),
        )
        return Splits(train=train, val=val, test=test, info=info)

    def input_guide(self, request: GuideRequest) -> InputGuide | None:
        return image_guide(request)

    def read_inputs(self, path: Path, info: DataInfo) -> NewInputs:
        return read_images_or_arrays(path, info)
