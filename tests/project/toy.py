"""A user's models and data: three classes of points in eight dimensions."""

import os
import random

import lightning as L
import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler


def points(count, seed):
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


def network(width=16, depth=1):
    hidden = [layer for _ in range(depth - 1) for layer in (nn.Linear(width, width), nn.ReLU())]
    first = [nn.Linear(8, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2)]
    return nn.Sequential(*first, nn.Sequential(*hidden), nn.Linear(width, 3))


class Points(Dataset):
    """With `noise`, each sample draws from all three global generators."""

    def __init__(self, count, seed, noise=0.0, form="pair"):
        self.x, self.y = points(count, seed)
        self.noise, self.form = noise, form

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        x, y = self.x[index], self.y[index]
        if self.noise:
            x = x + self.noise * (torch.randn(8) + np.random.rand() - random.random())
            if "LOADED" in os.environ:
                with open(os.environ["LOADED"], "a") as file:  # noqa: PTH123
                    file.write(".")
        return {
            "pair": (x, y),
            "dict": {"left": x[:4], "right": x[4:], "label": y, "id": f"point {index}"},
            "triple": (x[:4], x[4:], y),
            "value": (x, x[0] - x[1]),
            "tokens": ((x > 0).long() + 2 * torch.arange(8), (x[0] > 0).long()),
        }[self.form]


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[int(index)] for index in torch.randperm(len(self.samples)))


class Data(L.LightningDataModule):
    def __init__(self, form="pair", workers=0, order="shuffle"):
        super().__init__()
        self.form, self.workers, self.order = form, workers, order

    def setup(self, stage):
        self.train = Points(176, 0, 0.1, self.form)

    def train_dataloader(self):
        if self.order == "stream":
            return DataLoader(Stream(self.train), 16)
        if self.order == "weighted":
            sampler = WeightedRandomSampler(self.train.y + 1.0, 176, generator=torch.Generator())
            return DataLoader(self.train, 16, sampler=sampler)
        return DataLoader(self.train, 16, shuffle=True, num_workers=self.workers)

    def val_dataloader(self):
        return DataLoader(Points(50, 1, form=self.form), 16)

    def test_dataloader(self):
        return DataLoader(Points(101, 2, form=self.form), 16)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, left, right):
        return {"size": left.norm(dim=1), "logits": self.net(torch.cat([left, right], 1))}


class Value(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.LazyLinear(1)

    def forward(self, x):
        return self.fc(x).squeeze(1), x


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.fc = nn.Embedding(16, 4), nn.Linear(32, 1)

    def forward(self, ids):
        return self.fc(self.table(ids).flatten(1))


class Unexportable(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 3)

    def forward(self, x):
        return self.fc(x if x.detach().numpy().std() > 0 else -x)


class Lit(L.LightningModule):
    """It builds its layers anew in every `setup`, has no forward, and counts its epochs."""

    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.register_buffer("epochs", torch.zeros(()))

    def setup(self, stage):
        self.net = network()

    def on_train_epoch_start(self):
        self.epochs += 1

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1]) / self.epochs
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.log("val/loss", F.cross_entropy(logits, batch[1]))
        self.log("val/hits", (logits.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)]


class Manual(L.LightningModule):
    """Two optimizers, stepped by hand on every other batch."""

    automatic_optimization = False

    def __init__(self):
        super().__init__()
        self.body = self.head = None

    def configure_model(self):
        if self.body is None:
            self.body, self.head = nn.Linear(8, 16), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.body(x).relu())

    def training_step(self, batch, batch_idx):
        self.manual_backward(F.cross_entropy(self(batch[0] * 2), batch[1]))
        for optimizer in self.optimizers() if batch_idx % 2 else ():
            optimizer.step()
            optimizer.zero_grad()

    def test_step(self, batch):
        self.log("test_acc", (self(batch[0] * 2).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.05) for part in (self.body, self.head)]


class Shifted(Manual):
    """Its step subtracts a buffer that training changes, before it calls the network."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(8))

    def on_train_epoch_end(self):
        self.shift[0] = 2.0

    def test_step(self, batch):
        hits = self(batch[0] - self.shift).argmax(1) == batch[1]
        self.log("test_acc", hits.float().mean())


class Layers(L.LightningModule):
    """Its step calls the layers itself, and uses much of what a Trainer offers."""

    def __init__(self, skip=False):
        super().__init__()
        self.head, self.act, self.body = nn.Linear(8, 3), nn.ReLU(), nn.Linear(8, 8)
        self.skip, self.hits = skip, torchmetrics.Accuracy("multiclass", num_classes=3)

    def logits(self, x):
        hidden = self.act(self.body(x * 20))
        return self.head(hidden + x if self.skip else hidden)

    def on_train_start(self):
        assert len(self.trainer.train_dataloader.dataset) == 176

    def training_step(self, batch, batch_idx):
        logits = self.logits(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.hits(logits, batch[1])
        self.log_dict({"train_loss": loss, "train_acc": self.hits}, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("val_acc", (self.logits(batch[0]).argmax(1) == batch[1]).float().mean())
        if self._trainer:
            self.logger.experiment.add_histogram("x", batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.03)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.6)
        return [optimizer], [{"scheduler": plateau, "monitor": "train_loss"}]


class Augmenting(Data):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return (batch[0] + 0.01 * torch.randn(8) * self.trainer.training, batch[1])


class Adapted(nn.Linear):
    """A LoRA layer, which merges its update into its weight in eval mode."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.down = nn.Parameter(torch.randn(2, inputs))
        self.up = nn.Parameter(torch.randn(outputs, 2))
        self.merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).detach()
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        y = nn.functional.linear(x, self.weight, self.bias)
        return y if self.merged else y + x @ self.down.T @ self.up.T


class Forgetful(nn.Module):
    """Takes a statistic from the first inputs that it sees, and keeps it outside its state dict."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 3)
        self.centre = None

    def forward(self, x):
        if self.centre is None:
            self.centre = x.mean(0)
        return self.head(x - self.centre)


class Tagger(nn.Module):
    """Has its classes on axis 1 of a sequence, and takes its mask through **kwargs."""

    def __init__(self):
        super().__init__()
        self.tag = nn.Conv1d(3, 3, 1)

    def forward(self, signal, **kwargs):
        return self.tag(signal * kwargs["mask"][:, None])


class Tags(L.LightningDataModule):
    def train_dataloader(self):
        x = torch.randn(64, 3, 20, generator=torch.Generator().manual_seed(0))
        samples = [{"signal": row, "mask": torch.ones(20), "labels": row.argmax(0)} for row in x]
        return DataLoader(samples, 16)

    val_dataloader = test_dataloader = train_dataloader


class Unlabelled(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(points(256, 0)[0], 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(points(120, 1)[0], 16)

    def test_dataloader(self):
        return DataLoader(points(101, 2)[0], 16)


def counted_network():
    with open("builds.txt", "a") as file:  # noqa: PTH123
        file.write("built\n")
    return network()


class Masks(L.LightningDataModule):
    def train_dataloader(self):
        x = torch.randn(64, 3, 6, 6, generator=torch.Generator().manual_seed(0))
        return DataLoader([(image, image.argmax(0)) for image in x], 16)

    val_dataloader = test_dataloader = train_dataloader


def per_pixel():
    return nn.Conv2d(3, 3, 1)
