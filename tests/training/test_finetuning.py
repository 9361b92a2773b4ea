import lightning as L
import pytest
from torch.utils.data import DataLoader

import runner
from runner.errors import UserError
from tests.command import TOY, run
from tests.project import toy


def fit(loader, **limits):
    config = {"global_config": {"prune": {"sparsity": 0.5}}, "finetune": {"epochs": 1}}
    trainer = L.Trainer(
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        callbacks=[runner.OptimizationCallback(config)],
        **limits,
    )
    model = toy.Lit()
    trainer.fit(model, loader)
    return model


@pytest.mark.parametrize("limits", [{"max_epochs": -1}, {"max_time": {"seconds": 5}}])
def test_an_endless_fit_is_refused_with_the_fix(limits):
    with pytest.raises(UserError, match="Give the Trainer max_epochs or max_steps"):
        fit(DataLoader(toy.Points(64, 0), 16), **limits)


def test_a_loader_without_a_length_needs_max_steps():
    loader = DataLoader(toy.Stream(toy.Points(64, 0)), 16)
    with pytest.raises(UserError, match="Give the Trainer max_steps"):
        fit(loader, max_epochs=1)
    model = fit(loader, max_epochs=-1, max_steps=6)
    assert (model.net[0].weight == 0).float().mean() == 0.5


AUTOENCODER = """
import lightning as L
import torch
import toy
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

class Layers(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(8, 16), nn.Linear(16, 8)

    def loss(self, x):
        return F.mse_loss(self.decoder(self.encoder(x)), x)

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)

class Forward(Layers):
    def forward(self, x):
        return self.decoder(self.encoder(x))

    def loss(self, x):
        return F.mse_loss(self(x), x)

class Data(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(toy.points(176, 0)[0], 16)

    def val_dataloader(self):
        return DataLoader(toy.points(48, 1)[0], 16)
"""


@pytest.mark.parametrize("module", ["Forward", "Layers"])
def test_distillation_needs_no_labels(project, module):
    (project / "autoencoder.py").write_text(AUTOENCODER)
    arguments = (
        *TOY,
        f"model._target_=autoencoder.{module}",
        "data._target_=autoencoder.Data",
        "optimization=prune",
        "optimization.finetune.epochs=1",
    )
    plain = run(project, *arguments, "optimization.finetune.distillation=0")
    distilled = run(project, *arguments, "optimization.finetune.distillation=0.9")
    assert distilled.packed != plain.packed
    # The inputs have unit variance, so a model that had learned nothing would score 1.
    assert distilled.result["optimized"]["score"] < 0.5
