import numpy as np
import torch
from PIL import Image

from runner_plugins.data import digits
from tests.plugins.data.samples import batch, everything, stored


def test_the_splits_are_scikit_learns_digits_once_each():
    from sklearn.datasets import load_digits

    splits = digits.Digits().load()
    images, labels = everything(splits)
    rows = torch.column_stack([images.flatten(1) * 16, labels])
    assert sorted(rows.tolist()) == sorted(np.column_stack(load_digits(return_X_y=True)).tolist())
    assert [len(splits.train), len(splits.val), len(splits.test)] == [1294, 144, 359]


def test_new_images_and_arrays_give_the_same_inputs(tmp_path):
    source = digits.Digits()
    splits = source.load()
    image = splits.test[0][0]
    Image.fromarray((image[0] * 255).round().byte().numpy()).save(tmp_path / "a.png")
    np.save(tmp_path / "a.npy", image[0].numpy())
    for name in ("a.png", "a.npy"):
        new = source.read_inputs(tmp_path / name, stored(splits.info))
        torch.testing.assert_close(batch(new.samples)[0], image[None], atol=0.002, rtol=0)
