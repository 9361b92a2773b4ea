"""A user's classes that are right only if each transfer hook is called once, and in order."""

from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

MEAN = 3.0


def points(count, seed):
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


class Parcel:
    """A batch that Lightning can't move by itself."""

    def __init__(self, samples):
        self.x, self.y = torch.utils.data.default_collate(samples)
        self.hooks = []


class Loaders:
    def _loader(self, count, seed):
        return DataLoader(TensorDataset(*points(count, seed)), 16, collate_fn=Parcel)

    def train_dataloader(self):
        return self._loader(128, 0)

    def val_dataloader(self):
        return self._loader(32, 1)

    def test_dataloader(self):
        return self._loader(48, 2)


class Transfer:
    """These change the batch in place, as the examples in Lightning's manual do."""

    def on_before_batch_transfer(self, batch, dataloader_idx):
        assert batch.hooks == [] and batch.x.is_cpu
        batch.hooks.append("before")
        return batch

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        assert batch.hooks == ["before"]
        batch.hooks.append(device.type)
        batch.x = batch.x.to(device)
        batch.y = batch.y.to(device)
        return batch


class Unpack:
    def on_after_batch_transfer(self, batch, dataloader_idx):
        assert batch.hooks == ["before", batch.x.device.type]
        batch.hooks.append("after")
        with Path("hooks.txt").open("a") as file:
            file.write(f"{batch.x.device.type}\n")
        noise = 0.01 * torch.randn_like(batch.x) * self.trainer.training
        return batch.x + MEAN + noise, batch.y


class Data(Loaders, Transfer, Unpack, L.LightningDataModule):
    pass


class DataThatOnlyMoves(Loaders, Transfer, L.LightningDataModule):
    pass


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))

    def forward(self, x):
        return self.net(x - MEAN)


class Centring(L.LightningModule):
    """Its step uses a buffer before it calls the network."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
        self.register_buffer("mean", torch.full((8,), MEAN))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0] - self.mean), batch[1])

    def validation_step(self, batch, batch_idx):
        hits = self(batch[0] - self.mean).argmax(1) == batch[1]
        self.log("val_acc", hits.float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)


class Unpacking(Unpack, Centring):
    """With `Data`, which has this hook too, Lightning calls only the data module's."""


class SelfContained(Loaders, Transfer, Unpack, Centring):
    pass
