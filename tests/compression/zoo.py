"""One small model with every kind of layer, and recipes that reach every method."""

import torch
from torch import nn

from runner import OptimizationConfig
from runner.compression.lifecycle import attach, calibrate
from runner.compression.recipe.plan import make_plan


class Conv1D(nn.Module):
    """Stands in for Hugging Face's, which takes seconds to import. The weight is [in, out]."""

    __module__ = "transformers.pytorch_utils"

    def __init__(self, outputs, inputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) * 0.2)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


class Zoo(nn.Module):
    def __init__(self, transposed_linear=True):
        super().__init__()
        self.embed = nn.Embedding(11, 12)
        self.bag = nn.EmbeddingBag(11, 12)
        self.block = nn.TransformerEncoderLayer(12, 2, 20, dropout=0.0, batch_first=True)
        self.cross = nn.MultiheadAttention(12, 2, kdim=5, vdim=7, batch_first=True)
        self.gpt = Conv1D(18, 12) if transposed_linear else nn.Linear(12, 18)
        self.conv1d = nn.Conv1d(6, 4, 3, padding=1)
        self.conv2d = nn.Conv2d(4, 6, 3, padding=1, groups=2)
        self.norm = nn.BatchNorm2d(6)
        self.conv3d = nn.Conv3d(2, 4, 2, padding=1, stride=2)
        self.up1d = nn.ConvTranspose1d(4, 3, 2)
        self.up2d = nn.ConvTranspose2d(4, 2, 2, groups=2)
        self.up3d = nn.ConvTranspose3d(4, 1, 2)
        self.mix = nn.Linear(51 + 50 + 45, 12)
        self.head = nn.Linear(12, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.block(self.embed(tokens)) + self.bag(tokens)[:, None]
        x = x + self.cross(x, x[..., :5], x[..., 5:])[0]
        x = self.conv1d(self.gpt(x))
        x = self.norm(self.conv2d(x.reshape(-1, 4, 3, 6)))
        x = self.conv3d(x.reshape(-1, 2, 3, 3, 6))
        parts = self.up1d(x.flatten(2)), self.up2d(x.flatten(2, 3)), self.up3d(x)
        return self.head(self.mix(torch.cat([part.flatten(1) for part in parts], 1)).tanh())


def zoo(seed=0, **options):
    torch.manual_seed(seed)
    return Zoo(**options).eval()


def token_batches(count=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(11, (8, 6), generator=generator) for _ in range(count)]


def mlp(seed=0, widths=(16, 24, 4)):
    torch.manual_seed(seed)
    layers = {"fc": nn.Linear(*widths[:2]), "relu": nn.ReLU(), "head": nn.Linear(*widths[1:])}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model.eval()


def everywhere(**methods):
    return {"global_config": methods}


def linear(weight):
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight.data.copy_(weight)
    return layer


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def for_training(model, config, batches=None):
    attach(model, make_plan(model, OptimizationConfig.from_dict(config), has_calibration=True))
    calibrate(model, batches, training=True)
    return model.train()
