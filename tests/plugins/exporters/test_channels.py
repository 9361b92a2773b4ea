"""Small channels beside large ones: the exporter keeps them, and the check sees if it does not."""

import math

import pytest
import torch
from torch import nn

from runner.exporting.channels import worst_channel
from runner.exporting.check import CheckedBatch, check_outputs
from runner.exporting.contract import Signature
from runner_plugins.exporters.onnx import heads
from tests.plugins.exporters.networks import build
from tests.project.shapes import noise


class Detector(nn.Module):
    """One convolution gives two sizes of about 300 pixels and the logit of a score."""

    def __init__(self):
        super().__init__()
        self.features, self.head = nn.Conv2d(2, 8, 3), nn.Conv2d(8, 3, 1)
        with torch.no_grad():
            self.head.weight *= torch.tensor([400, 400, 5]).view(3, 1, 1, 1)
            self.head.bias.copy_(torch.tensor([300, 300, 0]))

    def forward(self, x):
        sizes, logits = self.head(self.features(x).relu()).split(2, 1)
        return torch.cat([sizes, logits.sigmoid()], 1).flatten(1)

    @staticmethod
    def batch(rows):
        return torch.randn(rows, 2, 6, 6)


@pytest.fixture
def export_detector(exporters, path):
    model, batches = build(Detector, {"quantize": {"activation_bits": 8}})

    def export():
        signature = Signature(batch=(0,), checks=(batches[1],))
        report = exporters[Detector].export(model, batches[0][:2], batches, path, signature)
        return model, report, exporters[Detector].open(path, 1)

    return export


def test_scores_beside_pixels_stay_right_on_an_integer_kernel(export_detector):
    model, report, session = export_detector()
    x = Detector.batch(50)
    error = (session(x)[0] - model(x)).abs()
    assert error[:, 32:].max() < 0.02
    assert error[:, :32].mean() < 2
    assert report.kernels["head"] == "QLinearConv"


def test_a_file_with_ruined_scores_is_discarded(export_detector, path, monkeypatch):
    monkeypatch.setattr(heads, "_UNEVEN_FROM", math.inf)
    with pytest.raises(RuntimeError, match=r'channel (3[2-9]|4\d) on axis 1 of "output"'):
        export_detector()
    assert not path.exists()


@pytest.mark.parametrize(
    ("shape", "axis"), [((64, 9), 1), ((2, 50, 9), 2), ((2, 9, 50), 1), ((2, 9, 6, 6), 1)]
)
def test_one_small_wrong_channel_is_found(shape, axis):
    expected = 100 * noise(*shape)
    expected.select(axis, 4).fill_(0.5)
    actual = expected.clone()
    assert worst_channel([actual], [expected], [expected], 0.05) is None
    actual.select(axis, 4).fill_(0.75)
    found = worst_channel([actual], [expected], [expected], 0.05)
    assert (found.axis, found.index, found.error) == (axis, 4, pytest.approx(0.5))


@pytest.mark.parametrize("finish", [torch.clone, torch.relu, lambda x: (3 * x).softmax(1)])
@pytest.mark.parametrize("rows", [5, 64])
def test_rounding_noise_ruins_no_channel_by_chance(finish, rows):
    exact = noise(rows, 5000)
    actual, expected = (finish(exact + 0.05 * noise(rows, 5000, seed=seed)) for seed in (1, 2))
    assert worst_channel([actual], [expected], [finish(exact)], 0.15) is None


def test_copies_of_one_sample_are_no_evidence_against_its_smallest_logits():
    expected = torch.linspace(0.001, 1, 1000)[None].repeat(16, 1)
    actual = expected + 0.001 * (expected < 0.0015)

    def check(inputs):
        batch = CheckedBatch(inputs=inputs, actual=[actual], expected=[expected], unrounded=None)
        return check_outputs([batch], ["logits"], runtime_rounds=True, forward="")

    assert check(torch.ones(16, 3)) < 0.001
    with pytest.raises(RuntimeError, match=r"channel [01] on axis 1"):
        check(torch.randn(16, 3))
