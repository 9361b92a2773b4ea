"""`runner.export`, for a model that the user holds."""

import logging

import onnxruntime
import pytest
import torch
from torch import nn

import runner
from tests.project.formats import Pair, Released, Shelf, Wrong

INT8 = {"global_config": {"quantize": {"bits": 8, "activation_bits": 8}}}


def compressed():
    model = nn.Sequential(nn.Conv1d(2, 8, 3), nn.Flatten(), nn.Dropout(), nn.Linear(48, 4))
    batches = [torch.randn(64, 2, 8)]
    return runner.compress(model.eval(), INT8, batches), batches


def test_the_suffix_finds_the_exporter_and_one_sample_frees_the_batch(tmp_path, caplog):
    model, batches = compressed()
    x = batches[0]
    with torch.no_grad():
        expected = model(x)
    path = runner.export(model.train(), x[:1], str(tmp_path / "new/m.onnx"), calibration=batches)

    assert list(path.parent.iterdir()) == [tmp_path / "new/m.onnx"]
    (actual,) = onnxruntime.InferenceSession(path).run(None, {"input": x.numpy()})
    assert (torch.from_numpy(actual) - expected).norm() < 0.02 * expected.norm()
    assert model.training and torch.equal(model.eval()(x), expected)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


class Collecting(Shelf):
    def export(self, model, example, calibration, path, signature=None):
        self.readings = [list(calibration), list(calibration)]
        return super().export(model, example, calibration, path, signature)


def test_calibration_takes_the_labelled_batches_that_compress_takes(tmp_path):
    x = torch.randn(5, 3)
    exporter = Collecting()
    labelled = iter([[x, torch.zeros(5)], x])
    runner.export(nn.Linear(3, 2), x, tmp_path / "m", exporter=exporter, calibration=labelled)
    torch.testing.assert_close(exporter.readings, [[x, x], [x, x]])


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (iter([]), "no batches in it"),
        (torch.ones(4, 3), "this is one batch"),
        ([(torch.ones(4, 3),) * 3], "a batch has 3 tensor"),
    ],
)
def test_calibration_that_cannot_serve_is_refused(tmp_path, calibration, message):
    with pytest.raises(runner.UserError, match=message):
        runner.export(
            nn.Linear(3, 2), torch.ones(1, 3), tmp_path / "m.onnx", calibration=calibration
        )
    assert not list(tmp_path.iterdir())


def test_parts_lie_beside_the_file_and_a_wrong_file_replaces_nothing(tmp_path, caplog):
    model, (x,) = compressed()
    runner.export(model, x[:2], tmp_path / "m.graph", exporter=Pair())
    assert "Pass calibration=" in caplog.text
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    assert set(before) == {"m.graph", "m.weights"}
    with pytest.raises(RuntimeError, match="differ from the model's"):
        runner.export(model, x, tmp_path / "m.graph", exporter=Wrong())
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_an_exporter_of_the_first_release_serves(tmp_path):
    path = runner.export(nn.Linear(3, 2), torch.ones(1, 3), tmp_path / "m", exporter=Released())
    assert torch.load(path, weights_only=False).out_features == 2


@pytest.mark.parametrize(
    ("example", "name", "exporter", "message"),
    [
        (torch.ones(1, 3), "m.onx", None, r'Did you mean "\.onnx"'),
        (torch.ones(1, 3), "m.onnx", "onx", 'Did you mean "onnx"'),
        (torch.ones(1, 4), "m.onnx", None, "example: a copy of Linear can't run on it"),
        (torch.ones(1, 3), "mine", Shelf(), "is a folder with files in it"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_lost(tmp_path, example, name, exporter, message):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes").touch()
    with pytest.raises(runner.UserError, match=message):
        runner.export(nn.Linear(3, 2), example, tmp_path / name, exporter=exporter)
    assert [path.name for path in tmp_path.rglob("*")] == ["mine", "notes"]
