"""A project in the style of lightning-hydra-template runs through the real command."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from tests.command import run
from tests.test_docs import ROOT, commands

TEMPLATE = Path(__file__).parents[1] / "template_project"
WIDE = ("--config-dir", "configs", "experiment=wide", "exporter=none", "runtime.mode=default")
KILLER = """
import os
from pathlib import Path

from lightning import Callback


class Killer(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 31 and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), 9)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("PROJECT_ROOT", raising=False)
    return shutil.copytree(TEMPLATE, tmp_path / "project")


def test_the_manuals_commands_run_and_the_first_is_found_again(folder):
    first, *others = commands(ROOT / "docs/hydra-projects.md")
    trained = run(folder, *first)
    assert trained.result["metric"] == "acc"
    assert trained.result["optimized"]["score"] > 0.9
    assert (trained.directory / "model.onnx").exists()
    assert "save_hyperparameters" not in trained.output
    assert (trained.directory / "metrics.csv").exists()

    repeated = run(folder, *first)
    assert "This run is finished" in repeated.output
    assert repeated.directory == trained.directory

    outputs = [run(folder, *words, "exporter=none").output for words in others]
    assert [output for output in [trained.output, *outputs] if "Warning" in output] == []
    results = [json.loads(file.read_text()) for file in folder.glob("outputs/*/result.json")]
    assert len(results) == 6
    assert {result["metric"] for result in results} == {"acc"}
    assert not (folder / "logs").exists()


def test_a_killed_run_ends_as_an_uninterrupted_one(folder, tmp_path):
    whole = run(shutil.copytree(TEMPLATE, tmp_path / "whole"), *WIDE)

    (folder / "killer.py").write_text(KILLER)
    command = (*WIDE, "+callbacks.killer._target_=killer.Killer", "checkpoint.every_n_steps=5")
    run(folder, *command, code=-signal.SIGKILL)
    resumed = run(folder, *command)
    assert resumed.result["stages"]["train"] == "resumed"
    assert resumed.packed == whole.packed
    assert list(resumed.directory.glob("**/epoch_*.ckpt"))


def test_it_is_fine_tuned_with_its_own_optimizer_and_callbacks(folder):
    result = run(folder, *WIDE, "optimization=int4_qat", "optimization.finetune.epochs=1").result
    assert result["optimized"]["score"] > 0.9


def test_the_run_directory_reaches_the_data_module_and_the_predictions(folder):
    inside = "${hydra:runtime.output_dir}"
    ended = run(folder, *WIDE, "trainer.max_epochs=1", f"paths.data_dir={inside}/points")
    assert (ended.directory / "points/rings.pt").exists()
    run(folder, f"run={ended.directory}", "task=predict", f"predict.output={inside}/p.csv")
    assert len((ended.directory / "p.csv").read_text().splitlines()) == 1 + 96


def test_a_sweep_gives_its_loggers_one_time_and_each_its_number(folder):
    name = "logger.csv.name=${now:%H%M%S%f}-${hydra:job.num}"
    run(folder, "-m", *WIDE, "trainer.max_epochs=1", "seed=1,2", name)
    names = sorted(path.name for path in folder.glob("outputs/*/[0-9]*-[0-9]"))
    started = names[0].split("-")[0]
    assert names == [f"{started}-0", f"{started}-1"]
