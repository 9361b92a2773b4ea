import json

from runner.report import sweep_table as terminal
from runner.report.write import write_report
from tests.command import run
from tests.report.made_up import write_run
from tests.report.page import report
from tests.sweeps.project import rows

HOSTILE = ["<script>alert(1)</script>", "=1+1", "../../up", "x " * 150 + "x", '"><img src=x>']


def test_seeds_are_averaged_and_the_front_is_marked(root):
    for seed, score in enumerate([0.90, 0.92, 0.94]):
        write_run(root, f"a{seed}", "int8", score=score, size=100, latency=1.0, seed=seed)
    write_run(root, "b", "int4", score=0.85, size=50, latency=4.0, contended=True)
    write_run(root, "c", "prune", score=0.80, size=60, latency=0.5)
    table = report(root).table()
    assert (table["int8"]["accuracy"], table["int8"]["Seeds"]) == ("0.9200 sd 0.0200", "3")
    assert (table["int4"]["Smaller"], table["int4"]["Speed"]) == ("8.00×", "*0.50×")  # noqa: RUF001
    assert {recipe: row["Pareto front"] for recipe, row in table.items()} == {
        "int4": "size",
        "prune": "speed",
        "int8": "size speed",
        "float model": "size speed",
    }
    assert table["float model"]["Seeds"] == "3"
    assert [row["score"] for row in rows(root.parent)] == ["0.9", "0.92", "0.94", "0.85", "0.8"]


def test_a_lower_score_is_better_where_the_result_says_so(root):
    write_run(root, "a", "small", score=30, size=50, metric="perplexity", mode="min")
    write_run(root, "b", "worse", score=40, size=60, metric="perplexity", mode="min")
    assert report(root).table()["worse"]["Pareto front"] == ""


def test_other_data_or_another_metric_is_compared_apart(root):
    write_run(root, "a", **{"data.path": "(content 1)", "data.batch_size": 8})
    write_run(root, "b", "int4", **{"data.path": "(content 1)", "data.batch_size": 16})
    write_run(root, "c", **{"data.path": "(content 2)"})
    write_run(root, "d", metric="f1", **{"data.path": "(content 2)"})
    page = report(root)
    assert len(page.tables) == 3
    assert page.table()["int4"]["data.batch_size"] == "16"
    assert "data.path" not in page.table()["int4"]


def test_a_models_own_data_and_another_loss_are_compared_apart(root):
    own = {"data._target_": None, "model._target_": "nets.A"}
    write_run(root, "a", **own, **{"model.width": 8})
    write_run(root, "b", "int4", **own, **{"model.width": 16})
    write_run(root, "c", **{**own, "model._target_": "nets.B"})
    write_run(root, "d", **own, **{"model.folder": "pets (content 1)"})
    for loss in ("L1Loss", "MSELoss"):
        write_run(root, loss, metric="loss", **{"objective.loss._target_": loss})
    page = report(root)
    assert len(page.tables) == 5 and "from_model" in page.text


def test_a_search_without_a_result_is_named_by_its_budget(root):
    keys = {"max_drop": None, "max_bytes": 10, "candidates.size.0.quantize.bits": 2}
    path = write_run(root, "a", **{f"optimization.{key}": value for key, value in keys.items()})
    (path / "result.json").unlink()
    assert "candidates" not in report(root).text
    assert rows(root.parent)[0]["optimization"] == 'auto recipe="int8" max_bytes=10'


def test_the_terminal_tells_of_float_modules_and_of_each_note_once(root, capsys):
    for folder in "ab":
        path = write_run(root, folder) / "result.json"
        result = json.loads(path.read_text())
        result["modules"][0]["methods"] = []
        path.write_text(
            json.dumps({**result, "notes": ["The export failed."], "note_kinds": ["other"]})
        )
    terminal.show_runs(
        [terminal.ListedRun(r.folder, r.status, r.result) for r in write_report(root)]
    )
    output = capsys.readouterr().out
    assert output.count("3 of 4") == 2 and "Note on a and 1 more: The export failed." in output


def test_users_text_stays_text(root):
    for number, text in enumerate(HOSTILE):
        write_run(root, f"r{number}", name=text, module=text, metric=text, **{"model.x": text})
    page = report(root)
    assert all(text in page.text for text in HOSTILE)
    tags = [tag for tag, _ in page.tags]
    assert tags.count("script") == 1 and "img" not in tags
    links = [value for _, attrs in page.tags for k, value in attrs.items() if k in ("src", "href")]
    assert all(link.startswith(("#", "data:")) for link in links)
    table = rows(root.parent)
    assert [row["name"] for row in table] == [t.replace("=1", "'=1") for t in HOSTILE]
    assert not any(cell.startswith("=") for row in table for cell in row.values())


def test_a_search_shows_its_curve_and_each_module(root):
    candidates = [
        {"label": "quantize <4>", "bytes": 40, "divergence": 0.003},
        {"label": "float", "bytes": 320, "divergence": 0.0},
    ]
    search = {
        "format": 1,
        "met": True,
        "baseline": {"val_score": 0.95, "bytes": 400},
        "curve": [{"bytes": 77, "val_score": 0.9471, "met": True, "chosen": True}],
        "modules": [{"names": ["wte", "lm_head"], "chosen": 0, "candidates": candidates}],
    }
    folder = write_run(root, "a", "auto") / "optimization"
    folder.mkdir()
    (folder / "search.json").write_text(json.dumps(search))
    text = report(root).text
    assert all(
        x in text for x in ("wte, lm_head", "quantize <4>: 0.003 at 40 bytes", "0.9471 at 77 bytes")
    )


def test_the_task_reports_on_all_runs_but_not_on_archived_ones(root):
    run(root.parent, "task=report", code=2)
    write_run(root, "mine/a")
    write_run(root, "mine/a/archive/1")
    assert "mine/a int8" in run(root.parent, "task=report").output
    assert [row["run"] for row in rows(root.parent)] == ["mine/a"]
    assert "sweeps nothing" in run(root.parent, "-m", "task=report", "seed=0,1", code=2).output
    assert "can't be read" in run(root.parent, "task=report", "seed=[", code=2).output
