"""The Trainer and the ModelCheckpoint of a user's own Lightning project."""

import signal

import pytest
import torch
import yaml

from tests.command import TOY, run
from tests.project import toy

OWN_TRAINER = """
import lightning as L

class Trainer(L.Trainer):
    def __init__(self, greeting, **arguments):
        super().__init__(**arguments)
        self.greeting = greeting

    def fit(self, *arguments):
        print(self.greeting)
        super().fit(*arguments)
"""


def test_the_trainer_may_have_a_target(project):
    (project / "own.py").write_text(OWN_TRAINER)
    plain = run(project, *TOY, "trainer._target_=lightning.pytorch.trainer.Trainer")
    own = run(project, *TOY, "trainer._target_=own.Trainer", "trainer.greeting=Ahoy")
    assert "Ahoy" in own.output
    assert own.packed == plain.packed
    refused = run(project, *TOY, "trainer._target_=toy.Lit", code=2)
    assert "trainer._target_: toy.Lit is not lightning.Trainer" in refused.output


def with_checkpoints(project, **arguments):
    node = {
        "_target_": "lightning.pytorch.callbacks.ModelCheckpoint",
        "dirpath": "${hydra:runtime.output_dir}/checkpoints",
        "auto_insert_metric_name": False,
        **arguments,
    }
    (project / "my_conf/callbacks").mkdir()
    (project / "my_conf/callbacks/own.yaml").write_text(yaml.safe_dump({"own": node}))
    return (*TOY, "model._target_=toy.Layers")


def test_a_model_checkpoint_keeps_the_best_float_model_across_kills_and_fine_tuning(project):
    command = with_checkpoints(
        project, filename="epoch_{epoch:03d}", monitor="val_acc", mode="max", save_last=True
    )
    command += ("optimization=prune", "optimization.finetune.epochs=1")
    plain = run(project, *command, "output_root=plain")
    command += ("callbacks=[logging,own]",)
    run(project, *command, code=-signal.SIGKILL, environment={"TROUBLE": "batch 15 SIGKILL"})
    ended = run(project, *command)
    assert ended.packed == plain.packed

    folder = ended.directory / "checkpoints"
    ours = [torch.load(path, weights_only=True) for path in sorted(folder.glob("model.*"))]
    best = max(ours, key=lambda content: content["metrics"]["val_acc"])
    theirs = {path.name for path in folder.iterdir() if not path.name.startswith("model.")}
    assert theirs == {f"epoch_{best['epoch']:03d}.ckpt", "last.ckpt"}
    loaded = toy.Layers.load_from_checkpoint(folder / f"epoch_{best['epoch']:03d}.ckpt")
    assert torch.equal(loaded.body.weight, best["state_dict"]["body.weight"])


@pytest.mark.parametrize("filename", ["model.{epoch:03d}", "partial.{epoch}.{step}"])
def test_a_model_checkpoint_may_not_take_our_file_names(project, filename):
    command = with_checkpoints(project, filename=filename)
    refused = run(project, *command, "callbacks=[own]", code=2)
    assert "Choose another filename or dirpath" in refused.output
