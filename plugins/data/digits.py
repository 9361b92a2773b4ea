"""The 1,797 handwritten digits of 8 by 8 pixels that come with scikit-learn (UCI; Alpaydin)."""

from importlib.util import find_spec
from pathlib import Path

import attrs
import numpy as np
import torch

from runner.plugin_api import Count, DataInfo, DataSource, NewInputs, Positive, Splits

from .arrays import Arrays
from .images.pixels import Pixels
from .npz import read_images_or_arrays
from .splitting import divide

_LARGEST_VALUE = 16


@attrs.frozen(kw_only=True)
class Digits(DataSource):
    batch_size: Positive = 32
    num_workers: Count = 0

    def load(self) -> Splits:
        table = _table()
        images = torch.from_numpy(table[:, :-1]).reshape(-1, 1, 8, 8) / _LARGEST_VALUE
        labels = table[:, -1].astype(np.int64)
        samples = Arrays(images, torch.from_numpy(labels))
        train, val, test = map(samples.take, divide(labels, {"train": len(labels)}, "digits"))
        info = DataInfo(
            kind="classification",
            input_shape=(1, 8, 8),
            num_outputs=10,
            class_names=tuple("0123456789"),
            preprocessing=Pixels().as_dict(),
        )
        return Splits(train=train, val=val, test=test, info=info)

    def read_inputs(self, path: Path, info: DataInfo) -> NewInputs:
        return read_images_or_arrays(path, info)


def _table() -> np.ndarray:
    """A row for each digit: its pixels, then its label."""
    # Importing scikit-learn takes a second or two, so its file is read directly while it is there.
    spec = find_spec("sklearn")
    if spec and spec.origin:
        file = Path(spec.origin).parent / "datasets" / "data" / "digits.csv.gz"
        if file.is_file():
            return np.loadtxt(file, delimiter=",", dtype=np.float32)
    from sklearn.datasets import load_digits

    return np.column_stack(load_digits(return_X_y=True)).astype(np.float32)
