"""A project from before the `lightning` package, with its loaders in the module."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.core.module import LightningModule
from torch.utils.data import DataLoader
from toy import Points, network

assert LightningModule is pl.LightningModule


class Classifier(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)

    def train_dataloader(self):
        return DataLoader(Points(176, 0), 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Points(50, 1), 16)
