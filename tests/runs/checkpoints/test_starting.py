"""Each kind of outcome of the resume rules, through the real command."""

import json
import shutil
import signal

import pytest
import torch

from tests.command import TOY, make_project, run

KEEP = (*TOY, "checkpoint.keep_last=9")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return run(make_project(tmp_path_factory.mktemp("trained")), *KEEP)


@pytest.fixture
def copy(trained, tmp_path):
    """The project with its finished run, and that run's directory."""
    shutil.copytree(trained.cwd, tmp_path, dirs_exist_ok=True)
    return tmp_path, tmp_path / trained.directory.relative_to(trained.cwd)


def test_a_rewind_archives_applies_once_and_repeats_the_same_training(copy, trained):
    project, directory = copy
    rewind = (*KEEP, "resume.start_epoch=2")
    killed = run(
        project, *rewind, code=-signal.SIGKILL, environment={"TROUBLE": "batch 13 SIGKILL"}
    )
    assert "(epoch 1) at epoch 2" in killed.output
    archived = {path.name for path in (directory / "archive/1").rglob("*")}
    assert {"result.json", "model.safetensors", "model.002.ckpt", "model.003.ckpt"} <= archived
    again = run(project, *rewind)
    assert "at epoch 3, batch 0" in again.output
    assert again.packed == trained.packed
    assert "This run is finished" in run(project, *rewind).output
    assert run(project, *KEEP, "name=other").result["stages"]["train"] == "ran"


def test_starting_over_from_an_own_epochs_weights(copy, trained):
    ended = run(copy[0], *KEEP, "resume.start_epoch=1", "resume.load_epoch=3")
    assert "(epoch 3) at epoch 1, batch 0" in ended.output
    assert ended.packed != trained.packed


def test_start_batch_enters_the_checkpoints_own_epoch(copy):
    assert "(epoch 3) at epoch 3, batch 4" in run(copy[0], *KEEP, "resume.start_batch=4").output
    assert "has 11 batches" in run(copy[0], *KEEP, "resume.start_batch=11", code=2).output


def test_load_continues_an_outside_checkpoints_state(project, trained):
    source = trained.directory / "checkpoints/model.002.ckpt"
    ended = run(project, *KEEP, f"resume.load={source}")
    assert "at epoch 3, batch 0" in ended.output
    assert ended.packed == trained.packed


def test_weights_beat_load_and_that_is_said(project, trained):
    source = trained.directory / "checkpoints/model.002.ckpt"
    ended = run(project, *KEEP, f"resume.load={source}", f"weights={source}")
    assert "from weights at epoch 1, batch 0 (ignoring resume.load)" in ended.output


def test_a_missing_epoch_is_an_error_that_changes_nothing(copy, trained):
    project, directory = copy
    assert "Epochs on disk: 1, 2, 3" in run(project, *KEEP, "resume.start_epoch=6", code=2).output
    late = run(project, *KEEP, "resume.start_epoch=9", "resume.load_epoch=2", code=2)
    assert "after the last epoch" in late.output
    assert "epoch 7" in run(project, *KEEP, "resume.load_epoch=7", code=2).output
    assert json.loads((directory / "result.json").read_text()) == trained.result


def test_evaluation_takes_the_packed_model_or_the_chosen_checkpoint(copy, trained):
    project, directory = copy

    def score(*arguments):
        ended = run(project, *arguments, "task=eval")
        return ended.output, json.loads((directory / "eval.json").read_text())

    packed = score(f"run={directory}")[1]
    assert packed["score"] == trained.result["optimized"]["score"]
    output, early = score(*KEEP, "resume.load_epoch=1")
    assert "model.001.ckpt" in output
    assert early["test_loss"] > packed["test_loss"]
    assert "no checkpoint" in run(project, *KEEP, "task=eval", "seed=5", code=2).output


def test_a_checkpoint_that_cannot_be_read_fails_the_command_and_stays(copy):
    project, directory = copy
    # Reading a folder fails with an OSError, even for root.
    unreadable = directory / "checkpoints/model.002.ckpt"
    unreadable.unlink()
    unreadable.mkdir()
    failed = run(project, *KEEP, "task=eval", "resume.load_epoch=1", code=1)
    assert "model.002.ckpt" in failed.output
    assert unreadable.exists()
    assert not list(directory.rglob("*.damaged*"))


def test_a_pinned_directory_continues_with_more_epochs_and_refuses_other_changes(copy, trained):
    project, directory = copy
    pinned = (*KEEP, f"hydra.run.dir={directory}")
    refused = run(project, *pinned, "optimizer.lr=0.5", "seed=1", code=2)
    assert "optimizer.lr: 0.03 -> 0.5" in refused.output
    assert "seed: 0 -> 1" in refused.output

    longer = run(project, *pinned, "trainer.max_epochs=6")
    assert longer.result["stages"] == {"train": "resumed", "optimize": "ran"}
    assert (directory / "archive/1/model.safetensors").read_bytes() == trained.packed
    optimizer = torch.optim.AdamW([torch.zeros(1)], 0.03)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=66)
    for _ in range(44):
        optimizer.step()
        schedule.step()
    fourth = torch.load(directory / "checkpoints/model.004.ckpt", weights_only=True)
    assert fourth["optimizer_states"][0]["param_groups"][0]["lr"] == schedule.get_last_lr()[0]

    old_config = run(project, *KEEP)
    assert old_config.directory != directory
    assert old_config.packed == trained.packed
