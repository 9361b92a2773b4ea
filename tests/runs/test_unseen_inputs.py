"""Inputs that are more than a file read where it was: absent, copied, or written by the run."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from runner.runs.inputs import record
from tests.runs.project import FLIPPED, SAME, Project, is_repeat, stages

KILLED = {"code": -signal.SIGKILL, "KILL": "1"}
SAMPLE = Path(__file__).parents[1] / "samples" / "inputs-1.json"


@pytest.mark.parametrize("how", ["exists", "is_file", "tried"])
def test_a_file_that_was_looked_for_appears(mine, how):
    mine.run(f"data.how={how}")
    assert is_repeat(mine.run(f"data.how={how}"))
    mine.write("fixed.txt", FLIPPED)
    ended = mine.run(f"data.how={how}")
    assert "fixed.txt has appeared" in ended.output
    assert stages(ended) == ("ran", "ran")


def test_a_relative_path_out_of_the_project_follows_a_copy(tmp_path):
    first = Project(tmp_path / "first/project")
    first.write("../rows.txt", SAME)
    first.run("data.how=given", ROWS="../rows.txt")
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    copy = Project(tmp_path / "copy/project")
    first.write("../rows.txt", FLIPPED)
    assert is_repeat(copy.run("data.how=given"))
    first.write("../rows.txt", SAME)
    copy.write("../rows.txt", FLIPPED)
    assert stages(copy.run("data.how=given", ROWS="../rows.txt")) == ("ran", "ran")


@pytest.mark.parametrize(("how", "edited"), [("given", "first"), ("beside", "copy")])
def test_an_absolute_path_in_a_copied_project_is_checked_where_it_leads(tmp_path, how, edited):
    rows = str(tmp_path / "first/shards/0.txt")
    Project(tmp_path / "first").run(f"data.how={how}", ROWS=rows)
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    copy = Project(tmp_path / "copy")
    assert is_repeat(copy.run(f"data.how={how}"))
    (tmp_path / edited / "shards/0.txt").write_text(FLIPPED)
    assert stages(copy.run(f"data.how={how}", ROWS=rows)) == ("ran", "ran")


def test_a_change_of_a_file_that_the_config_names_is_said(mine):
    evaluation = (f"run={mine.run('data.root=shards').directory}", "task=eval")
    assert "other inputs" not in mine.run(*evaluation).output
    mine.write("shards/0.txt", FLIPPED)
    assert "other inputs: what data.root names changed" in mine.run(*evaluation).output

    mine.write("new.txt", SAME)
    ended = mine.run("data.root=shards", EDIT="new.txt")
    assert "While this run was working, what data.root names changed" in ended.output


def test_a_cache_that_torch_saves_at_each_start_is_no_change(mine):
    assert "While this run was working" not in mine.run("data.how=saved").output
    assert is_repeat(mine.run("data.how=saved"))


def test_a_killed_job_resumes_on_a_new_copy_of_lazily_read_files(mine):
    for index in range(96):
        mine.write(f"samples/{index}.txt", str(index % 2))
        os.utime(mine.folder / f"samples/{index}.txt", (1, 1))
    mine.run("data.how=lazy", **KILLED)
    for path in mine.folder.glob("samples/*"):
        path.touch()
    assert stages(mine.run("data.how=lazy")) == ("resumed", "ran")


def test_a_killed_run_that_logs_into_a_named_folder_keeps_its_directory(mine):
    mine.write("shards/steps.log", "")
    logging = {"LOG": "shards/steps.log"}
    mine.run("data.root=shards", **logging, **KILLED)
    mine.run("data.root=shards", **logging, **KILLED)
    assert stages(mine.run("data.root=shards", **logging)) == ("resumed", "ran")
    assert is_repeat(mine.run("data.root=shards"))
    assert len(mine.directories()) == 1


def test_its_own_log_does_not_hide_other_changes_from_a_killed_run(mine):
    mine.run("data.root=shards", LOG="shards/steps.log", **KILLED)
    mine.write("shards/0.txt", SAME[:-6] + "0 1 0\n")
    assert stages(mine.run("data.root=shards")) == ("ran", "ran")
    assert len(mine.directories()) == 2


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="there is no /dev/shm")
def test_data_in_shared_memory_counts_but_may_go_away(mine):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        rows = Path(folder, "rows.txt")
        rows.write_text(SAME)
        mine.run("data.how=given", ROWS=str(rows))
        rows.write_text(FLIPPED)
        assert stages(mine.run("data.how=given", ROWS=str(rows))) == ("ran", "ran")
    assert is_repeat(mine.run("data.how=given"))


def test_a_stored_record_of_format_1_is_read_and_compared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shards").mkdir()
    Path("shards/0.txt").write_text(SAME)
    inputs = record.read(SAMPLE).float_model
    assert set(inputs.libraries) == {"lightning", "numpy", "torch"}
    assert set(inputs.batches) == {"train", "val"}

    inputs.libraries.clear()
    assert inputs.changes() == ["mine.py is gone"]
    Path("fixed.txt").touch()
    Path("shards/0.txt").write_text(FLIPPED)
    Path("shards/1.txt").touch()
    assert set(inputs.changes()) == {
        "mine.py is gone",
        "fixed.txt has appeared",
        "shards/0.txt changed",
        "shards/*.txt matches other files",
    }
