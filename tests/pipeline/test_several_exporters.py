"""Several exporters in one run, through the real command."""

import csv
import json
import shutil

import pytest

import runner
from runner.config.settings import check, resolved
from runner.runs.fingerprint import identity
from tests.command import make_project, run

TINY = ("model=mlp", "model.hidden=[64]", "trainer.max_epochs=1", "runtime.mode=default")
TINY += ("--config-dir", "my_conf")
ALL = "exporters=[pair,wrong,shelf,released]"


def with_exporters(folder):
    make_project(folder)
    (folder / "my_conf/exporters").mkdir()
    for name in ("pair", "wrong", "shelf", "released", "uninstalled"):
        text = f"{name}:\n  _target_: formats.{name.title()}\n"
        (folder / f"my_conf/exporters/{name}.yaml").write_text(text)
    return folder


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return run(with_exporters(tmp_path_factory.mktemp("several")), *TINY, ALL)


@pytest.fixture
def copy(first, tmp_path):
    """The project with its finished run, and that run's directory."""
    shutil.copytree(first.cwd, tmp_path, dirs_exist_ok=True)
    return tmp_path, tmp_path / first.directory.relative_to(first.cwd)


def size(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_each_file_has_its_own_figures(first):
    result, folder = first.result, first.directory
    pair, released = result["exports"]["pair"], result["exports"]["released"]
    assert (pair["file"], pair["parts"]) == ("pair/model.graph", ["pair/model.weights"])
    assert pair["bytes"] == size(folder / "pair")
    assert released["bytes"] == (folder / "model.pickle").stat().st_size
    assert released["score"] == result["packed"]["score"] == pytest.approx(pair["score"], abs=0.02)

    times = result["benchmark"]["latency_ms"]
    assert (pair["backend"], released["backend"]) == ("pickle", "pickle (released)")
    assert [pair["latency_ms"], released["latency_ms"]] == [
        times["pickle"],
        times["pickle (released)"],
    ]
    assert {"float pickle", "float pickle (released)", "float torch"} <= set(times)


def test_a_wrong_file_costs_only_its_own_row_and_leaves_nothing(first):
    assert "differ from the model's" in first.result["exports"]["wrong"]["error"]
    assert "The export to wrong/model.graph failed" in first.output
    assert not list(first.directory.glob("*wrong*"))
    assert not (first.directory / "model.onnx").exists()


def test_a_folder_without_a_runtime_is_sized_but_not_scored(first):
    shelf = first.result["exports"]["shelf"]
    assert (shelf["file"], shelf["bytes"]) == ("shelf", 102)
    assert "score" not in shelf and "speedup" not in shelf
    assert str(first.directory.relative_to(first.cwd) / "shelf") in first.output


def test_the_report_shows_every_file(copy, first):
    project, _ = copy
    output = run(project, "task=report").output
    page = (project / "outputs/report.html").read_text()
    for name in ("pair/model.graph", "shelf", "model.pickle", "export failed"):
        assert name in output and name in page
    (row,) = csv.DictReader((project / "outputs/report.csv").read_text().splitlines())
    assert row["status"] == "finished" and row["shelf_bytes"] == "102"
    assert int(row["pair_bytes"]) == size(first.directory / "pair")


def test_a_damaged_part_is_written_again(copy):
    project, folder = copy
    assert "This run is finished" in run(project, *TINY, ALL).output
    weights = folder / "pair/model.weights"
    weights.write_bytes(bytes(weights.stat().st_size))
    again = run(project, *TINY, ALL)
    assert "pair/model.graph is damaged" in again.output
    assert any(weights.read_bytes())


def test_other_exporters_take_the_packed_file_but_another_recipe_does_not(copy, first):
    project, folder = copy
    other = run(project, *TINY, "exporters=[shelf]")
    assert other.directory != folder and other.packed == first.packed
    assert other.result["stages"] == {"train": "reused", "optimize": "reused"}

    recalibrated = run(project, *TINY, "exporters=[]", "calibration.batches=1")
    assert recalibrated.result["stages"] == {"train": "reused", "optimize": "ran"}
    assert recalibrated.result["exports"] == {}


def test_a_damaged_packed_file_is_not_taken(copy, first):
    project, folder = copy
    (folder / "model.safetensors").write_bytes(first.packed[:-1] + b"?")
    other = run(project, *TINY, "exporter=none")
    assert other.result["stages"]["optimize"] == "ran" and other.packed == first.packed


def test_a_search_is_not_repeated_for_another_exporter(project):
    search = (*TINY, "optimization=auto", "optimization.candidates.size=[{quantize:{bits:4}}]")
    before = run(with_exporters(project), *search, "exporter=none")
    after = run(project, *search, "exporters=[shelf]")
    assert after.result["stages"]["optimize"] == "reused"
    assert after.result["search"] == before.result["search"]


def test_a_run_keeps_its_packed_file_when_its_exporters_change(copy, first):
    project, folder = copy
    again = run(project, f"run={folder}", "--config-dir", "my_conf", "exporters=[shelf]")
    assert again.result["stages"] == {"train": "reused", "optimize": "reused"}
    assert again.packed == first.packed and list(again.result["exports"]) == ["shelf"]
    assert not (folder / "pair").exists() and (folder / "archive/1/pair/model.weights").exists()


def test_task_export_writes_all_that_it_can_and_then_fails(copy):
    project, folder = copy
    ended = run(project, f"run={folder}", "task=export", "resume.load_epoch=1", code=2)
    assert "The export to wrong." in ended.output
    (pair,) = folder.glob("pair.*")
    assert {file.name for file in pair.iterdir()} == {"model.graph", "model.weights"}
    assert list(folder.glob("model.*.pickle"))
    assert pair.name in json.loads((folder / "run.json").read_text())["exported"]


def test_a_plan_names_the_layers_that_a_file_cannot_hold(copy):
    project, _ = copy
    plan = (*TINY, "task=plan", "exporters=[pair,shelf]")
    assert "Not exact" not in run(project, *plan).output
    output = " ".join(run(project, *plan, "optimization=int4").output.split())
    assert "Not exact in pair/model.graph: " in output and "(it has no groups of 32)." in output


def test_a_missing_extra_or_a_shared_file_is_refused_before_training(project):
    ended = run(with_exporters(project), *TINY, "exporters=[pair,uninstalled]", code=2)
    assert 'pip install ".[phones]"' in ended.output
    twin = "+exporters.twin._target_=formats.Pair"
    ended = run(project, *TINY, "exporters=[pair]", twin, code=2)
    assert "exporters.twin: pair is already the file of exporters.pair" in ended.output
    assert not list(project.rglob("*.ckpt"))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([], ["exporters=[onnx]"]),
        (["exporter=none"], ["exporters=[]"]),
        (["exporter=none"], ["exporters=null"]),
        (["exporter=onnx"], ["exporter=none", "exporters=[onnx]"]),
    ],
)
def test_both_spellings_mean_the_same_run(one, other):
    first, second = (identity(check(resolved(runner.compose(words)))) for words in (one, other))
    assert first == second
    assert not [key for key in first if key.startswith("exporters")]
