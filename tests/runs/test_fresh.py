"""`fresh=true` archives a run's work, and reuses nothing."""

import json
import signal

import pytest
import yaml

from tests.runs.project import FLIPPED, is_repeat, stages


def test_it_archives_takes_nothing_from_others_and_is_not_saved(mine):
    # Nothing notices this change in the last rows, which is what `fresh` is for.
    mine.run("data.how=unseen", "name=donor")
    first = mine.run("data.how=unseen")
    earlier = first.result
    mine.write("shards/0.txt", (mine.folder / "shards/0.txt").read_text()[:48] + FLIPPED[48:])
    ended = mine.run("data.how=unseen", "fresh=true")
    assert (ended.directory, stages(ended)) == (first.directory, ("ran", "ran"))
    assert ended.result["baseline"]["score"] < earlier["baseline"]["score"]

    archive = ended.directory / "archive/1"
    assert json.loads((archive / "result.json").read_text()) == earlier
    assert (archive / "checkpoints/model.003.ckpt").exists()
    assert yaml.safe_load((ended.directory / "config.yaml").read_text())["fresh"] is False
    assert "fresh" not in ended.result["command"]
    assert is_repeat(mine.run("data.how=unseen"))


def test_a_killed_fresh_run_goes_on_with_its_own_work(mine):
    mine.run("name=donor")
    mine.run("fresh=true", code=-signal.SIGKILL, KILL="1")
    assert stages(mine.run()) == ("resumed", "ran")


def test_it_frees_a_chosen_directory_for_another_training(mine):
    mine.run("hydra.run.dir=here")
    assert "fresh=true" in mine.run("hydra.run.dir=here", "seed=1", code=2).output
    assert stages(mine.run("hydra.run.dir=here", "seed=1", "fresh=true")) == ("ran", "ran")


@pytest.mark.parametrize("task", ["plan", "eval", "predict", "export", "benchmark", "report"])
def test_other_tasks_refuse_it(mine, task):
    assert f"task={task} does none" in mine.run(f"task={task}", "fresh=true", code=2).output


def test_each_job_of_a_sweep_begins_again(mine):
    sweep = ("optimization=int8,none", "-m")
    mine.run(*sweep)
    mine.run(*sweep, "fresh=true")
    assert len(mine.directories()) == 2
    for directory in mine.directories():
        assert json.loads((directory / "result.json").read_text())["stages"]["train"] == "ran"
        assert (directory / "archive/1/result.json").exists()


def test_a_study_begins_again_and_keeps_its_old_trials(mine):
    optuna = pytest.importorskip("optuna")
    study = ("-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "seed=choice(0,1)")
    mine.run(*study)
    assert "1 trials to go" in mine.run(*study, "fresh=true").output
    summaries = optuna.get_all_study_summaries(f"sqlite:///{mine.folder}/outputs/optuna.db")
    assert [summary.n_trials for summary in summaries] == [1, 1]
