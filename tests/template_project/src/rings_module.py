import torch
from lightning import LightningModule
from torch import nn
from torchmetrics import MaxMetric, MeanMetric
from torchmetrics.classification import MulticlassAccuracy


class DenseNet(nn.Sequential):
    def __init__(self, width):
        super().__init__(
            nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3)
        )


class RingsModule(LightningModule):
    """`optimizer` and `scheduler` are partial: they still lack the parameters and the optimizer."""

    def __init__(self, net, optimizer, scheduler, compile=False):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net
        splits = ("train", "val", "test")
        self.losses = nn.ModuleList(MeanMetric() for _ in splits)
        self.accuracies = nn.ModuleList(MulticlassAccuracy(3, average="micro") for _ in splits)
        self.best_accuracy = MaxMetric()

    def forward(self, points):
        return self.net(points)

    def on_train_start(self):
        # The sanity check has validated once already.
        self.best_accuracy.reset()

    def shared_step(self, batch, split, index):
        points, rings = batch
        logits = self.forward(points)
        loss = nn.functional.cross_entropy(logits, rings)
        self.losses[index](loss)
        self.accuracies[index](logits, rings)
        self.log(f"{split}/loss", self.losses[index], on_step=False, on_epoch=True)
        self.log(f"{split}/acc", self.accuracies[index], on_step=False, on_epoch=True)
        return loss

    def training_step(self, batch, batch_idx):
        return self.shared_step(batch, "train", 0)

    def validation_step(self, batch, batch_idx):
        self.shared_step(batch, "val", 1)

    def on_validation_epoch_end(self):
        self.best_accuracy(self.accuracies[1].compute())
        self.log("val/acc_best", self.best_accuracy.compute())

    def test_step(self, batch, batch_idx):
        self.shared_step(batch, "test", 2)

    def setup(self, stage):
        if self.hparams.compile and stage == "fit":
            self.net = torch.compile(self.net)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        scheduler = self.hparams.scheduler(optimizer=optimizer)
        schedule = {"scheduler": scheduler, "monitor": "val/loss", "interval": "epoch"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}
