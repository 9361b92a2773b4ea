"""The report lists what it can't use, and changes nothing."""

import json

import pytest

from runner.report.sweep_table import show_report
from tests.report.made_up import make_file, write_run
from tests.report.page import report
from tests.sweeps.project import rows


def rewrite(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("model.safetensors", lambda path: path.unlink()),
        ("model.safetensors", lambda path: path.write_bytes(b"\1" * path.stat().st_size)),
        ("model.onnx", lambda path: path.unlink()),
        ("model.onnx", lambda path: path.write_bytes(b"\0")),
    ],
)
def test_a_run_whose_file_is_damaged_or_missing_is_listed_as_damaged(root, capsys, name, spoil):
    write_run(root, "good", onnx=make_file())
    spoil(write_run(root, "spoilt", "int4", onnx=make_file()) / name)
    show_report(root)
    assert f"spoilt: {name} is damaged or missing" in capsys.readouterr().out
    good, spoilt = rows(root.parent)
    assert (good["status"], spoilt["status"], spoilt["bytes"]) == ("finished", "damaged", "")
    assert spoilt["command"] == "runner optimization=int4 seed=0"
    assert list(report(root).table()) == ["int8", "float model"]


def test_a_newer_result_is_listed_as_such_and_left_alone(root):
    path = write_run(root, "a") / "result.json"
    rewrite(path, lambda content: content.update(format=2))
    stored = path.read_bytes()
    text = report(root).text
    assert "A newer release" in text and "is damaged" not in text
    assert rows(root.parent)[0]["status"] == "newer" and path.read_bytes() == stored


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("run.json", lambda content: content.update(identity=None)),
        ("run.json", lambda content: content.update(format=2)),
        ("result.json", lambda content: content.pop("notes")),
        ("result.json", lambda content: content["baseline"].update(score=float("nan"))),
    ],
)
def test_a_lacking_record_leaves_the_figures_standing(root, name, change):
    rewrite(write_run(root, "a") / name, change)
    assert report(root).table()["int8"]["accuracy"] == "0.9000"


def test_a_result_that_lost_its_notes_does_not_stop_the_report(root):
    path = write_run(root, "a") / "result.json"
    rewrite(path, lambda content: (content.pop("notes"), content.update(note_kinds=["other"])))
    write_run(root, "b", "int4")
    assert "int4" in report(root).table() and len(rows(root.parent)) == 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[:100],
        lambda text: "",
        lambda text: "\0" * 500,
        lambda text: "[" * 100_000,
        lambda text: text.replace('"bytes": 100', '"bytes": 0'),
        lambda text: text.replace('"latency_ms": 1.0', '"latency_ms": NaN'),
        lambda text: text.replace('"score": 0.9,', '"score": "good",'),
        lambda text: json.dumps({**json.loads(text), "modules": [1]}),
    ],
)
def test_a_damaged_result_is_listed_as_such(root, spoil):
    write_run(root, "good")
    result = write_run(root, "spoilt") / "result.json"
    result.write_text(spoil(result.read_text()))
    (write_run(root, "stopped") / "result.json").unlink()
    assert "result.json is damaged" in report(root).text
    assert [row["status"] for row in rows(root.parent)] == ["finished", "damaged", "unfinished"]


@pytest.mark.parametrize(
    "name", ["run.json", "config.yaml", "metrics.csv", "optimization/search.json"]
)
@pytest.mark.parametrize("content", [b"", b"\xff\0{", b"name: [", b'{"format": 1, "identity": 3}'])
def test_other_damaged_files_leave_the_result_standing(root, name, content):
    path = write_run(root, "a") / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    assert "0.9000" in report(root).text
