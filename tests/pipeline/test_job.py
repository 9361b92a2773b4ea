"""The Python API."""

import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

import runner
from runner.errors import UserError
from tests.command import QUICK, run
from tests.project import toy


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return runner.Runner(runner.compose(QUICK))


def test_the_public_names():
    assert sorted(runner.__all__) == [
        *("Codec", "Kernel", "ModuleOptimizationConfig", "OptimizationCallback"),
        *("OptimizationConfig", "PackedWeight", "Pruner", "Runner", "RuntimeMode"),
        *("TrainerArgumentsCache", "UserError", "change_mode", "compose", "compress", "convert"),
        *("export", "kernel_report", "load"),
        *("pause_wrapping", "register_kernel", "register_method", "save"),
    ]
    assert all(getattr(runner, name).__doc__ for name in runner.__all__)


def test_only_the_callback_needs_lightning():
    code = (
        "import runner, sys; assert 'torch' not in sys.modules;"
        "[getattr(runner, n) for n in runner.__all__ if n != 'OptimizationCallback'];"
        "sys.exit('lightning' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_fit_test_and_predict_share_one_trainer_and_the_commands_directory(job, tmp_path):
    metrics = job.train(max_epochs=3)
    score, outputs = job.test()["score"], job.predict()
    assert job.trainer_builds == 1
    assert outputs.shape == (359, 10)
    assert not (job.directory / "result.json").exists()
    job.optimize()
    ended = run(tmp_path, *QUICK, "trainer.max_epochs=3")
    assert ended.directory == tmp_path / job.directory
    assert ended.result["stages"] == {"train": "reused", "optimize": "reused"}
    assert ended.result["baseline"]["score"] == score
    assert ended.result["baseline"]["val_score"] == metrics["val_accuracy"]


def test_a_second_fit_gets_a_new_trainer_and_really_trains(job):
    first = job.train()
    assert job.train() == first
    assert job.train(max_epochs=4)["val_loss"] < first["val_loss"]
    assert job.trainer_builds == 2
    assert not (job.directory / "checkpoints/model.002.ckpt").exists()
    repeated = runner.Runner(runner.compose(QUICK))
    repeated.train()
    repeated.train(max_epochs=4)
    assert (repeated.trainer_builds, repeated.directory) == (0, job.directory)
    directory = job.directory
    job.train(accumulate_grad_batches=2, deterministic=True)
    assert job.trainer_builds == 3
    assert job.directory != directory
    assert (job.directory / "checkpoints/model.004.ckpt").exists()
    assert not torch.are_deterministic_algorithms_enabled()


def test_callback_objects_are_called_and_a_wrong_argument_changes_nothing(job):
    epochs = []
    with pytest.raises(UserError, match="max_epochs"):
        job.train(max_epoch=1)
    callback = L.pytorch.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: epochs.append(1))
    job.train(callbacks=[callback])
    assert len(epochs) == 2
    assert "test_accuracy" in run(Path.cwd(), f"run={job.directory.absolute()}", "task=eval").output


@pytest.mark.parametrize("finetune", [0, 2])
def test_optimization_callback_in_a_trainer_of_ones_own(tmp_path, finetune):
    rule = {"prune": {"sparsity": 0.5}, "quantize": {"bits": 4, "activation_bits": 8}}
    config = {"module_name_configs": {"net.0": rule}, "finetune": {"epochs": finetune}}
    model, loader = toy.Lit(), DataLoader(toy.Points(176, 0), 16)
    trainer = L.Trainer(
        max_epochs=2,
        logger=False,
        default_root_dir=tmp_path,
        enable_progress_bar=False,
        callbacks=[runner.OptimizationCallback(config)],
    )
    trainer.fit(model, loader)
    best = "best" if finetune else None
    assert trainer.validate(model, loader, best, verbose=False)[0]["val/hits"] > 0.7
    weight = model.net[0].weight
    assert (weight == 0).float().mean() >= 0.5
    assert len(weight[0].unique()) <= 16
    runner.save(model, tmp_path / "m.safetensors")
    fresh = toy.Lit()
    fresh.setup("fit")
    x = toy.points(9, 1)[0]
    loaded = runner.load(tmp_path / "m.safetensors", fresh).eval()
    assert torch.equal(loaded.net(x), model.eval().net(x))
