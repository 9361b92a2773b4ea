"""Slimming inside a user's own Trainer."""

import copy

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

import runner
from tests.project import toy

RULE = {"slim": {"keep": 0.5}, "quantize": {"bits": 8}}
TRAINED = {"global_config": RULE, "finetune": {"epochs": 2}}
POINTS = toy.points(32, 5)[0]


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = toy.network()
        self.net[3].p = 0  # A user's own Trainer does not restore random numbers.

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)


def trainer_with(config, *callbacks):
    return L.Trainer(
        max_epochs=2,
        logger=False,
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        accelerator="cpu",
        callbacks=[runner.OptimizationCallback(config), *callbacks],
    )


def loader():
    return DataLoader(toy.Points(256, 0), 16)


@pytest.mark.parametrize("config", [TRAINED, {"global_config": RULE}])
def test_the_fit_ends_with_a_slim_model_that_has_learned(config, tmp_path):
    model = Net()
    trainer_with(config).fit(model, loader())
    runner.save(model, tmp_path / "model.safetensors")
    loaded = runner.load(tmp_path / "model.safetensors", Net()).eval()
    assert loaded.net[0].weight.shape == (8, 8)
    x, y = toy.points(200, 1)
    assert (loaded(x).argmax(1) == y).float().mean() > 0.8


def test_a_checkpoint_of_the_fit_resumes_and_validates(tmp_path):
    start = Net()
    whole = copy.deepcopy(start)
    every_epoch = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    trainer = trainer_with(TRAINED, every_epoch)
    trainer.fit(whole, loader())

    resumed = Net()
    trainer_with(TRAINED).fit(resumed, loader(), ckpt_path=tmp_path / "epoch=0.ckpt")
    assert torch.equal(resumed.eval()(POINTS), whole.eval()(POINTS))

    last = tmp_path / "epoch=1.ckpt"
    (same_module,) = trainer.validate(whole, loader(), ckpt_path=last, verbose=False)
    (fresh,) = trainer_with(TRAINED).validate(Net(), loader(), ckpt_path=last, verbose=False)
    assert fresh == same_module


def test_validating_before_the_fit_scores_the_float_model():
    model = Net()
    trainer = trainer_with(TRAINED)
    trainer.validate(model, loader(), verbose=False)
    assert model.net[0].out_features == 16
    trainer.fit(model, loader())
    assert model.net[0].out_features == 8
