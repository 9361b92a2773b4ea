import numpy as np
import pytest
import torch

from runner.errors import UserError
from runner_plugins.data.npz import Npz
from tests.plugins.data.samples import batch, stored

X = np.random.RandomState(0).randn(20, 3).astype(np.float32) * 100
Y = np.arange(20) % 3


def load(tmp_path, x=X, y=Y, **changes):
    arrays = {"x_train": x, "y_train": y, "x_test": x, "y_test": y} | changes
    np.savez(tmp_path / "d.npz", **{k: v for k, v in arrays.items() if v is not None})
    return Npz(path=str(tmp_path / "d.npz")).load()


@pytest.mark.parametrize("x", [X, X.astype(np.float64), X.astype(">f4"), np.asfortranarray(X)])
def test_floats_are_unchanged_and_validation_comes_from_training(tmp_path, x):
    splits = load(tmp_path, x, x_test=x + 1)
    assert torch.equal(batch(splits.test)[0], torch.from_numpy((x + 1).astype(np.float32)))
    assert len(splits.val) == 2
    assert sorted(batch(splits.train, splits.val)[0].tolist()) == sorted(X.tolist())
    torch.testing.assert_close(splits.val.fetch(torch.arange(2)), tuple(batch(splits.val)))


def test_a_given_validation_split_is_used(tmp_path):
    splits = load(tmp_path, x_val=X[:5], y_val=Y[:5])
    assert (len(splits.train), len(splits.val)) == (20, 5)


@pytest.mark.parametrize(
    ("y", "kind", "outputs", "expected"),
    [
        (Y.astype(np.uint8)[:, None], "classification", 3, Y),
        (Y == 1, "classification", 2, Y == 1),
        (np.array(["b", "c", "a"])[Y], "classification", 3, (Y + 1) % 3),
        (np.array([b"b", b"c", b"a"])[Y], "classification", 3, (Y + 1) % 3),
        (X[:, 0], "regression", 1, X[:, :1]),
        (X[:, :2], "regression", 2, X[:, :2]),
    ],
)
def test_targets(tmp_path, y, kind, outputs, expected):
    splits = load(tmp_path, y=y)
    assert (splits.info.kind, splits.info.num_outputs) == (kind, outputs)
    assert batch(splits.test)[1].tolist() == expected.tolist()


def test_regression_records_the_scale_of_its_training_targets(tmp_path):
    y = X[:, :2] * [1e4, 0] + 5
    splits = load(tmp_path, y=y, x_val=X, y_val=y * 2, y_test=y * 3)
    np.testing.assert_allclose(
        splits.info.target_scale, [[y[:, 0].mean(), y[:, 0].std()], [5, 1]], 1e-5
    )


def test_tokens_stay_whole_numbers(tmp_path):
    tokens = np.arange(100, dtype=np.int32).reshape(20, 5)
    splits = load(tmp_path, tokens[:, :-1], tokens[:, 1:])
    assert (splits.info.kind, splits.info.num_outputs) == ("language_model", 100)
    assert splits.test[1][0].dtype == torch.int64 and splits.test[1][0].tolist() == [5, 6, 7, 8]


def test_bytes_are_pixels_in_training_and_in_new_inputs(tmp_path):
    images = np.full((20, 4, 4), 51, np.uint8)
    splits = load(tmp_path, images)
    new = Npz().read_inputs(tmp_path / "d.npz", stored(splits.info))
    for samples in (splits.test, new.samples):
        torch.testing.assert_close(batch(samples)[0], torch.full((20, 4, 4), 0.2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_train": None, "X_train": X}, 'no array x_train. Did you mean "X_train"'),
        ({"x_val": X}, "no array y_val"),
        ({"y_test": Y[:5]}, "x_test has 20 rows, but y_test has 5"),
        ({"x_test": X[:, :2]}, r"x_test is float32 \[20, 2\]"),
        ({"x_test": X[:0]}, "needs a row"),
        ({"x_test": np.where(Y[:, None] == 2, np.nan, X)}, r"x_test\[2\] has NaN"),
        ({"y": Y - 1}, r"y_train\[0\] is -1"),
        ({"y": np.eye(3, dtype=int)[Y]}, "argmax"),
        ({"x": np.eye(3, dtype=int)[Y], "y": np.eye(3, dtype=int)[Y]}, "argmax"),
        ({"y": Y.astype(object)}, "Python objects"),
        ({"y": Y.astype(str), "y_test": (Y * 2).astype(str)}, r'y_test\[2\] is "4", a label'),
    ],
)
def test_bad_arrays_are_named(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, **changes)


def test_bad_files_are_named(tmp_path):
    info, path = load(tmp_path).info, tmp_path / "d.npz"
    np.save(tmp_path / "new.npy", X[:, :2])
    with pytest.raises(UserError, match=r"takes samples of shape \[3\]"):
        Npz().read_inputs(tmp_path / "new.npy", info)
    path.write_bytes(path.read_bytes()[:-30])
    for value, message in [(str(path), "truncated"), (None, "not set"), (f"{path}z", '"d.npz"')]:
        with pytest.raises(UserError, match=message):
            Npz(path=value).load()
