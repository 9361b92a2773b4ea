"""Networks for 8 by 8 digits, whose weights are not those of plain layers."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F


class Recurrent(nn.Module):
    def __init__(self, kind="GRU", hidden=96, inputs=8, **options):
        super().__init__()
        self.rnn = getattr(nn, kind)(inputs, hidden, batch_first=True, **options)
        width = (self.rnn.proj_size or hidden) * (1 + self.rnn.bidirectional)
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        steps, _ = self.rnn(images[:, 0])
        return self.head(steps.mean(1))


class Cell(nn.Module):
    def __init__(self, kind="GRUCell", hidden=32):
        super().__init__()
        self.rnn = getattr(nn, kind)(8, hidden)
        self.head = nn.Linear(hidden, 10)

    def forward(self, images):
        state = None
        for row in images[:, 0, :3].unbind(1):
            state = self.rnn(row, state)
        return self.head(state[0] if isinstance(state, tuple) else state)


class Raw(nn.Module):
    """`offset` has the shape of a weight, and is none."""

    def __init__(self):
        super().__init__()
        self.filters = nn.Parameter(torch.randn(12, 1, 3, 3) / 3)
        self.matrix = nn.Parameter(torch.randn(48, 432) / 20)
        self.offset = nn.Parameter(torch.randn(6, 6))
        self.head = nn.Linear(48, 10)

    def forward(self, images):
        features = (F.conv2d(images, self.filters) + self.offset).relu()
        return self.head(F.linear(features.flatten(1), weight=self.matrix).relu())


class Experts(nn.Module):
    """Each image goes through all four experts. `up` is [out, in], and `down` is [in, out]."""

    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(4, 24, 64) / 8)
        self.down = nn.Parameter(torch.randn(4, 24, 10) / 5)

    def forward(self, images):
        hidden = torch.stack([F.linear(images.flatten(1), expert) for expert in self.up])
        return torch.bmm(hidden.relu(), self.down).mean(0)


class Normed(nn.Module):
    def __init__(self, wrap=nn.utils.parametrizations.weight_norm):
        super().__init__()
        self.first = wrap(nn.Conv1d(8, 64, 3, padding=1))
        self.second = wrap(nn.Conv1d(64, 96, 3))
        self.head = nn.Linear(96, 10)

    def forward(self, images):
        return self.head(self.second(self.first(images[:, 0]).relu()).relu().mean(2))


class Mixed(nn.Module):
    """One of each: a folded, a recurrent and a raw weight."""

    def __init__(self):
        super().__init__()
        self.first = nn.utils.weight_norm(nn.Linear(8, 16))
        self.rnn = nn.LSTM(16, 16, batch_first=True)
        self.experts = nn.Parameter(torch.randn(2, 16, 16) / 4)
        self.head = nn.Linear(16, 10)

    def forward(self, images):
        steps, _ = self.rnn(self.first(images[:, 0]))
        return self.head(steps[:, -1] @ self.experts[0] + steps[:, 3] @ self.experts[1])


class Typed(nn.Module):
    def __init__(self, dtype="float32"):
        super().__init__()
        self.conv = nn.Conv2d(1, 16, 3)
        self.head = nn.Linear(576, 10)
        self.to(getattr(torch, dtype))

    def forward(self, images):
        return self.head(self.conv(images).relu().flatten(1))


class TypedSteps(L.LightningModule):
    """Its steps call its child, and it has no `forward`."""

    def __init__(self):
        super().__init__()
        self.net = Typed("bfloat16")

    def training_step(self, batch, index):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_acc", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)
