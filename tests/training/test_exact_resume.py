"""An interrupted run must end as an uninterrupted one does, to the byte."""

import csv
import os
import signal

import pytest

from tests.benchmarks import kills
from tests.command import TOY, Running, make_project, run

OFTEN = "checkpoint.every_n_steps=2"


def troubled(project, trouble, *arguments, code=-signal.SIGKILL):
    return run(project, *TOY, *arguments, code=code, environment={"TROUBLE": trouble})


def rows(ended):
    with (ended.directory / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return run(make_project(tmp_path_factory.mktemp("plain")), *TOY)


SETUPS = {
    "workers, accumulation": (
        ("data.workers=1", "trainer.accumulate_grad_batches=3", "callbacks=[logging,lr_monitor]"),
        ("batch 8", "validation 2"),
    ),
    "plateau, early stopping": (
        (
            *("scheduler=plateau", "scheduler.patience=0", "scheduler.threshold=0.3"),
            *("callbacks=[logging,early_stopping]", "callbacks.early_stopping.min_delta=0.2"),
            *("trainer.max_epochs=20", "callbacks.logging.refresh_rate=5"),
        ),
        ("batch 12", "epoch 2", "test 1"),
    ),
    "max_steps, validation inside epochs, sampler": (
        ("trainer.max_steps=27", "trainer.val_check_interval=4", "data.order=weighted"),
        ("batch 16", "test 1"),
    ),
    "pretraining": (
        ("pretrain=[{epochs:1,model:{depth:1}},{epochs:1,model:{depth:2}}]", "+model.depth=3"),
        ("batch 8", "batch 8", "batch 8"),
    ),
    "weight averaging": (
        ("+callbacks.ema._target_=lightning.pytorch.callbacks.EMAWeightAveraging",),
        ("batch 16",),
    ),
    "own module": (("model._target_=toy.Lit", "objective.score=val/loss"), ("batch 16",)),
    "a schedule on a training mean, and checkpoints of the user's": (
        (
            "model._target_=toy.Layers",
            "+callbacks.own._target_=lightning.pytorch.callbacks.ModelCheckpoint",
            "+callbacks.own.dirpath=${hydra:runtime.output_dir}/checkpoints",
        ),
        ("batch 16",),
    ),
    "manual optimization": (
        ("model._target_=toy.Manual", "checkpoint.every_n_steps=1"),
        ("batch 6",),
    ),
    "iterable data": (("data.order=stream",), ("batch 16",)),
    "fine-tuning": (
        (
            *("optimization=prune", "optimization.global_config.quantize.bits=4"),
            *("optimization.finetune.epochs=2", "optimization.finetune.distillation=0.5"),
            "trainer.max_epochs=1",
        ),
        ("epoch 1", "validation 2", "batch 5"),
    ),
    "fine-tuning with a penalty on bits": (
        (
            "optimization=none",
            "optimization.global_config.quantize={algorithm:rate,step:0.5,penalty:0.1}",
            *("optimization.finetune.epochs=2", "trainer.max_epochs=1"),
        ),
        ("epoch 1", "validation 2", "batch 5"),
    ),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_kills_change_nothing(project, setup):
    arguments, moments = SETUPS[setup]
    whole = run(project, *TOY, *arguments, "output_root=whole", "checkpoint.every_n_steps=null")
    for moment in moments:
        troubled(project, f"{moment} SIGKILL", OFTEN, *arguments)
    resumed = run(project, *TOY, *arguments)
    assert resumed.packed == whole.packed
    assert rows(resumed) == rows(whole)
    assert resumed.result["stages"]["train"] in ("resumed", "reused")
    steps = [int(row["step"]) for row in rows(resumed)]
    assert steps == sorted(set(steps))
    if setup == "iterable data":
        assert "can't be entered mid-epoch" in resumed.output
    if setup == "plateau, early stopping":
        assert int(rows(whole)[-1]["epoch"]) < 20
    if setup == "pretraining":
        assert "pretrain epoch 2" in whole.output
        assert (whole.directory / "checkpoints/model.pretrain.002.ckpt").exists()
    if setup.startswith("fine-tuning"):
        assert resumed.result["stages"] == {"train": "reused", "optimize": "resumed"}


@pytest.mark.optional
def test_kills_at_random_moments(tmp_path):
    tally = kills.stress(tmp_path, "training", kills=3)
    assert tally.identical == tally.runs > 0


@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 143), ("SIGINT", 130)])
def test_a_signal_saves_at_the_next_step_and_skipped_batches_stay_unread(
    project, plain, name, code
):
    stopped = troubled(project, f"batch 27 {name}", code=code)
    assert "Traceback" not in stopped.output
    resumed = run(project, *TOY, environment={"LOADED": "loaded"})
    assert "at epoch 3, batch 5" in resumed.output
    # The six batches that are left, and the one whose digest shows that the data is the same.
    assert len((project / "loaded").read_text()) == (6 + 1) * 16
    assert resumed.packed == plain.packed


def test_a_damaged_checkpoint_is_set_aside(project, plain):
    troubled(project, "batch 25 SIGKILL")
    (newest,) = project.glob("outputs/*/checkpoints/model.002.ckpt")
    newest.write_bytes(newest.read_bytes()[:-500])
    resumed = run(project, *TOY)
    assert "model.002.ckpt is damaged" in resumed.output
    assert "at epoch 2, batch 0" in resumed.output
    assert resumed.packed == plain.packed


def test_a_full_disk_fails_the_run_and_keeps_what_was_there(project, plain):
    failed = troubled(project, "batch 15 full", code=1)
    assert "File too large" in failed.output
    assert [path.name for path in project.glob("outputs/*/checkpoints/*")] == ["model.001.ckpt"]
    assert run(project, *TOY).packed == plain.packed


def test_a_live_run_is_locked_and_a_dead_one_is_not(project, plain):
    first = Running(project, *TOY, OFTEN, environment={"TROUBLE": "batch 5 wait"})
    first.wait_for((project / "waiting").exists)
    assert "in use by another process" in run(project, *TOY, code=2).output
    os.kill(first.pid, signal.SIGKILL)
    first.wait()
    assert run(project, *TOY).packed == plain.packed


def test_ddp_resumes_exactly_and_scores_each_sample_once(project):
    arguments = ("trainer=ddp", "trainer.accelerator=cpu", "optimization=int8")
    whole = run(project, *TOY, *arguments, "output_root=whole")
    first = Running(project, *TOY, *arguments, OFTEN, environment={"TROUBLE": "batch 8 wait"})
    first.wait_for((project / "waiting").exists)
    os.kill(first.pid, signal.SIGKILL)
    first.wait()
    resumed = run(project, *TOY, *arguments)
    assert "at epoch 2, batch 1" in resumed.output
    assert resumed.packed == whole.packed
    assert rows(resumed) == rows(whole)
    assert rows(whole)[-1]["step"] == "15"
    hits = whole.result["optimized"]["score"] * 101
    assert hits == pytest.approx(round(hits), abs=1e-4)
    assert len(list(project.glob("outputs/run-*"))) == 1
