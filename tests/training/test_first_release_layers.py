"""The first release left recurrent and parametrized layers float, and its fits can be resumed."""

import lightning as L
import pytest
import torch
from torch.nn import functional as F

import runner
from runner.compression.attached.weights import compressed_weights
from tests.compression.zoo import normal
from tests.project.unusual import Mixed

RULE = {"quantize": {"bits": 4}}
BATCHES = [(normal(4, 1, 8, 8), torch.arange(4))] * 2


class Steps(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Mixed()

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch, index):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class SaveFirstEpoch(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == 0:
            trainer.save_checkpoint("first.ckpt")


def fit(rules, checkpoint=None):
    callback = runner.OptimizationCallback(rules | {"finetune": {"epochs": 2}}, BATCHES)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(max_epochs=2, callbacks=[callback, SaveFirstEpoch()], **quiet)
    trainer.fit(module := Steps(), torch.utils.data.DataLoader(BATCHES, None), ckpt_path=checkpoint)
    return module


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("began_with", "compressed"),
    [
        ({"module_name_configs": {"net.head": RULE}}, {"net.head"}),
        ({"global_config": RULE}, {"net", "net.first", "net.rnn", "net.head"}),
    ],
)
def test_a_fit_goes_on_with_the_layers_that_it_began_with(
    began_with, compressed, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    whole = fit(began_with)
    resumed = fit({"global_config": RULE}, "first.ckpt")
    assert {weight.name for weight in compressed_weights(resumed)} == compressed
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
