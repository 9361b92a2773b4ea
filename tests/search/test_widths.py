"""The divergence of each width, against slimming the model and measuring."""

import torch
from torch import nn

from runner.compression.slimming.coupling import find_channels
from runner.compression.slimming.refit import slimmed_copy
from runner.compression.slimming.statistics import measure_channels
from runner.search.cache import MeasurementCache
from runner.search.speed import widths
from runner_plugins.methods.slim import Slim
from tests.search.test_measuring import divergence, probe_data


def test_without_probes_of_their_own_groups_are_corrected_band_by_band(tmp_path, monkeypatch):
    """The last group's inputs are heard only outside calibration, which its errors can't know."""
    monkeypatch.setattr(widths, "FLOPS_IN_ALL", 0)
    torch.manual_seed(0)

    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.towers = nn.ModuleList(
                nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 5)) for _ in range(2)
            )

        def forward(self, x):
            return self.towers[0](x[:, :8]) + self.towers[1](x[:, 8:])

    model = Towers().eval()
    batches = list(torch.randn(12, 64, 16))
    for batch in batches[4:]:
        batch[:, 8:] *= 8
    channels = find_channels(model, batches[0])
    stats = measure_channels(model, channels, batches[:4], {g.name: Slim() for g in channels.free})
    cache = MeasurementCache(tmp_path)
    prober = widths.WidthProber(model, Slim(), lambda: stats, probe_data(batches), cache)

    real = []
    for group, own in zip(channels.free, prober.measure(channels.free), strict=True):
        (predicted,) = (entry.divergence for entry in own if entry.width == 16)
        real.append(divergence(model, slimmed_copy(model, stats, {group.name: 16}), batches[4:]))
        assert real[-1] / 2 < predicted < 2 * real[-1]
    assert real[1] > 20 * real[0]
