"""In random networks, removing channels gives what ignoring them gives."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import runner
from runner.compression.slimming.coupling import find_channels
from tests.compression.slimming.masking import answer, assert_sliced_equals_masked, randomized

SIDE = 4


class Function(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*inputs, *self.parts)


class Scale(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels))

    def forward(self, x):
        return x * (1 + self.gamma)[:, None, None]


def excite(x, squeeze, expand):
    batch, channels = x.shape[:2]
    gate = expand(squeeze(x.mean((2, 3))).relu()).sigmoid()
    return x * gate.view(batch, channels, 1, 1)


def gate(x, conv):
    value, switch = conv(x).chunk(2, dim=1)
    return value * F.silu(switch)


def channels_last(x, linear):
    return linear(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def shuffle(x):
    return x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def add_in_place(x, y, conv):
    result = conv(x)
    result += y
    return result.relu_()


# Each takes the channels of its input and a new number, and gives a module and its channels.
ONE_INPUT = [
    lambda old, new: (nn.Conv2d(old, new, 3, padding=1, bias=False), new),
    lambda old, new: (nn.Conv2d(old, new, 1, groups=2), new),
    lambda old, new: (nn.Conv2d(old, old, 3, padding=1, groups=old), old),
    lambda old, new: (nn.Conv2d(old, 2 * old, 1, groups=old), 2 * old),
    lambda old, new: (nn.Sequential(nn.MaxPool2d(2), nn.ConvTranspose2d(old, new, 2, 2)), new),
    lambda old, new: (nn.Sequential(nn.AvgPool2d(2), nn.Upsample(scale_factor=2)), old),
    lambda old, new: (nn.Sequential(nn.BatchNorm2d(old), nn.PReLU(old)), old),
    lambda old, new: (nn.GroupNorm(old // 2, old), old),
    lambda old, new: (nn.InstanceNorm2d(old, affine=True), old),
    lambda old, new: (Scale(old), old),
    lambda old, new: (Function(excite, nn.Linear(old, new), nn.Linear(new, old)), old),
    lambda old, new: (Function(gate, nn.Conv2d(old, 2 * new, 1)), new),
    lambda old, new: (Function(channels_last, nn.Linear(old, new)), new),
    lambda old, new: (Function(shuffle), old),
]
# Slimming would change the results of these.
TRAPS = [
    lambda x: x.softmax(1),
    lambda x: x.roll(1, 1),
    lambda x: x / x.shape[1],
    lambda x: x - x.mean(1, keepdim=True),
    lambda x: torch.cat([x[:, 2:], x[:, :2]], 1),
    lambda x: x * torch.arange(x.shape[1]).view(-1, 1, 1),
]


class Graph(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.nodes = nn.ModuleList([nn.Conv2d(2, 8, 1)])
        self.sources = [[0]]
        widths = [2, 8]
        for _ in range(9):
            last = len(widths) - 1
            other = draw.randrange(last)
            kind = draw.choices(["one", "add", "cat", "trap"], [12, 3, 3, 1])[0]
            if kind == "one":
                node, width = draw.choice(ONE_INPUT)(widths[last], draw.choice([4, 8, 12]))
            elif kind == "add":
                width = widths[other]
                node = Function(add_in_place, nn.Conv2d(widths[last], width, 1))
            elif kind == "cat":
                node, width = Function(lambda *xs: torch.cat(xs, 1)), widths[last] + widths[other]
            else:
                node, width = Function(draw.choice(TRAPS)), widths[last]
            self.nodes.append(node)
            self.sources.append([last, other] if kind in ("add", "cat") else [last])
            widths.append(width)
        self.head = nn.Sequential(nn.Linear(width * SIDE**2, 8), nn.Tanh(), nn.Linear(8, 3))

    def forward(self, x):
        values = [x]
        for node, sources in zip(self.nodes, self.sources, strict=True):
            values.append(node(*(values[source] for source in sources)))
        return self.head(values[-1].flatten(1))


def images(count):
    return torch.randn(count, 2, SIDE, SIDE)


def test_a_slimmed_graph_equals_the_masked_one():
    free = 0
    frozen = 0
    for seed in range(60):
        model = randomized(Graph(seed))
        channels = find_channels(model, images(2))
        assert_sliced_equals_masked(model, channels, images(3), seed)
        free += len(channels.free)
        frozen += len(channels.groups) - len(channels.free)
    # Freezing everything would be equal too.
    assert free > 1.5 * frozen


@pytest.mark.parametrize("seed", range(8))
def test_a_graph_is_refitted_quantized_and_loaded(seed, tmp_path):
    rule = {"slim": {"keep": 0.6, "multiple": 1}, "quantize": {"activation_bits": 8}}
    model = runner.compress(randomized(Graph(seed)), {"global_config": rule}, [images(32)])
    runner.save(model, tmp_path / "model.safetensors")
    loaded = runner.load(tmp_path / "model.safetensors", Graph(seed))
    inputs = images(3)
    assert loaded.head[0].out_features == 5
    assert torch.equal(answer(loaded, inputs), answer(model, inputs))
