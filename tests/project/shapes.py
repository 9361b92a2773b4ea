"""Models and data whose inputs are not one tensor of one size with its samples on axis 0."""

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Batches(LightningDataModule):
    """Ready batches, with the given shapes of inputs. The class is the sign of their mean."""

    def __init__(self, train=((12, 6, 4),) * 2, test=None):
        super().__init__()
        self.train, self.test = train, test or train

    def loader(self, shapes):
        inputs = [noise(*shape, seed=seed) for seed, shape in enumerate(shapes)]
        return DataLoader([(x, (x.flatten(1).mean(1) > 0).long()) for x in inputs], None)

    def train_dataloader(self):
        return self.loader(self.train)

    val_dataloader = train_dataloader

    def test_dataloader(self):
        return self.loader(self.test)


class Steps(LightningModule):
    def training_step(self, batch, _):
        return F.cross_entropy(self.logits(batch), batch[-1])

    def validation_step(self, batch, _):
        self.log("val_acc", (self.logits(batch).argmax(1) == batch[-1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Graph(Steps):
    def __init__(self):
        super().__init__()
        self.embed, self.classify = nn.Linear(4, 16), nn.Linear(16, 2)

    def forward(self, nodes, edges):
        states = self.embed(nodes).tanh()
        return self.classify(states.index_add(0, edges[1], states[edges[0]]))

    def logits(self, batch):
        return self(*batch[:2])

    @staticmethod
    def graph(count):
        nodes = noise(count, 4, seed=count)
        edges = noise(2, 3 * count, count, seed=count).argmax(2)
        return nodes, edges, (nodes[:, 0] > 0).long()

    def train_dataloader(self):
        return DataLoader([self.graph(count) for count in (9, 14, 11)], None)

    val_dataloader = test_dataloader = train_dataloader


class Streaming(Steps):
    def __init__(self):
        super().__init__()
        self.gru, self.classify = nn.GRU(4, 8, 2, batch_first=True), nn.Linear(8, 2)

    def forward(self, frames, state):
        outputs, state = self.gru(frames, state)
        return self.classify(outputs.mean(1)), state

    def logits(self, batch):
        return self(batch[0], torch.zeros(2, len(batch[0]), 8))[0]


class TimeFirst(Steps):
    def __init__(self):
        super().__init__()
        self.embed, self.classify = nn.Linear(4, 16), nn.Linear(16, 2)

    def forward(self, frames):
        return self.classify(self.embed(frames).cumsum(0).tanh().mean(0))

    def logits(self, batch):
        return self(batch[0].transpose(0, 1))


def pooled(dimensions):
    convolution, pool = [(nn.Conv1d, nn.AdaptiveAvgPool1d), (nn.Conv2d, nn.AdaptiveAvgPool2d)][
        dimensions - 1
    ]
    return nn.Sequential(convolution(2, 8, 3), nn.ReLU(), pool(1), nn.Flatten(), nn.Linear(8, 2))


class EarlyExit(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(24, 2), nn.Linear(2, 2)

    def forward(self, x):
        guess = self.first(x.flatten(1))
        if guess.abs().min() > 50:
            return guess
        return self.second(guess)


class Levels(nn.Module):
    """Takes a list with any number of tensors."""

    def __init__(self):
        super().__init__()
        self.classify = nn.Linear(4, 2)

    def forward(self, levels, gain):
        return self.classify(sum(levels) * gain)


class GrowingLists(Batches):
    def loader(self, shapes):
        batches = [
            (
                [noise(6, 4, seed=level) for level in range(count)],
                torch.ones(1),
                torch.arange(6) % 2,
            )
            for count in shapes
        ]
        return DataLoader(batches, None)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.classify = nn.Embedding(20, 8), nn.Linear(8, 2)

    def forward(self, input_ids, attention_mask):
        return self.classify((self.embed(input_ids) * attention_mask[..., None]).sum(1))


class Texts(Batches):
    """Each batch is given by its texts' lengths, and padded on the left to the longest."""

    def loader(self, shapes):
        batches = []
        for lengths in shapes:
            mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(list(lengths))[:, None]
            ids = (mask.cumsum(1) + 3) * mask
            labels = torch.arange(len(lengths)) % 2
            batches.append({"input_ids": ids, "attention_mask": mask.long(), "labels": labels})
        return DataLoader(batches, None)
