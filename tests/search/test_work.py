"""The counted work against torch's own count on the narrowed model."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from runner import OptimizationConfig
from runner.compression.slimming.coupling import find_channels
from runner.compression.slimming.refit import resized_copy
from runner.search.speed.cost_model import WORK
from runner.search.speed.work import WorkCounter
from runner_plugins.models.cnn import CNN
from runner_plugins.models.resnet import ResNet18


@pytest.mark.parametrize(
    "model", [CNN((1, 12, 12), 10), ResNet18((1, 12, 12), 10, width=8)], ids=["cnn", "resnet"]
)
def test_multiplications_and_weights_follow_the_widths(model):
    x = torch.rand(2, 1, 12, 12)
    channels = find_channels(model.eval(), x)
    counter = WorkCounter(model, OptimizationConfig(), channels, x)
    widths = {group.name: group.width // (2 + n % 3) for n, group in enumerate(channels.free)}
    counted = dict(zip(WORK, counter.amounts(widths).sum(axis=0), strict=True))

    narrow = resized_copy(model, channels, widths)
    with FlopCounterMode(display=False) as flops:
        narrow(x)
    assert len(widths) >= 4
    assert counted["multiplications"] == pytest.approx(flops.get_total_flops() / 2)
    matrices = [parameter for parameter in narrow.parameters() if parameter.dim() > 1]
    assert counted["weights"] == pytest.approx(sum(map(torch.numel, matrices)))
