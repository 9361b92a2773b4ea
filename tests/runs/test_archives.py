"""What describes a model is archived with it."""

import json

import pytest

from tests.runs.project import FLIPPED, SAME, stages


@pytest.mark.optional
def test_another_recipe_is_another_tracker_run_and_has_no_old_answers(mine):
    pytest.importorskip("mlflow")
    first = mine.run("logger=mlflow")
    assert "not found. Creating it" not in first.output
    directory = first.directory
    ids = json.loads((directory / "trackers.json").read_text())
    mine.run(f"run={directory}", "task=eval")
    mine.run(f"run={directory}", "optimization=int4")
    assert json.loads((directory / "archive/1/trackers.json").read_text()) == ids
    assert json.loads((directory / "trackers.json").read_text()) != ids
    assert (directory / "archive/1/eval.json").exists()
    assert not (directory / "eval.json").exists()


def test_curves_go_with_their_training(mine):
    directory = mine.run("logger=tensorboard").directory
    events = {path.name for path in directory.glob("tensorboard/events*")}
    mine.run("logger=tensorboard", "fresh=true")
    assert events
    assert {path.name for path in directory.glob("archive/1/tensorboard/events*")} == events
    assert events.isdisjoint(path.name for path in directory.glob("tensorboard/events*"))


def test_work_from_before_a_fresh_start_never_comes_back(mine):
    mine.run()
    mine.run("name=donor")
    mine.write("shards/0.txt", FLIPPED)
    mine.run()
    mine.run("fresh=true")
    mine.write("shards/0.txt", SAME)
    assert stages(mine.run()) == ("ran", "ran")
