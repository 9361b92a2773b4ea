"""The README's script runs where neither we nor torch can be imported, and answers as we do."""

import html
import json
import pickle
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from markdown_it import MarkdownIt

from tests import command
from tests.pipeline.standalone.cases import EVERY_CASE, ODD_CLASSES, ODD_COLUMN, arrays

WITHOUT_US = """
import importlib.util, os, pickle, sys

class Hiding:
    def __init__(self, finder):
        self.finder = finder

    def __getattr__(self, name):
        return getattr(self.finder, name)

    def find_spec(self, name, *others):
        if name not in ("runner", "runner_plugins", "torch"):
            return self.finder.find_spec(name, *others)

sys.meta_path[:] = map(Hiding, sys.meta_path)
assert importlib.util.find_spec("runner") is None
os.environ["HF_HUB_OFFLINE"] = "1"
as_written, with_sample, path = sys.argv[1:]
exec(as_written, {})
exec(with_sample, names := {})
with open(path, "wb") as file:
    pickle.dump([names["inputs"], names["outputs"], names["answer"]], file)
"""


def run_script(run, tmp_path):
    """Run it as it is written, and then on the case's sample."""
    readme = (run.folder / "README.md").read_text(encoding="utf-8")
    (script,) = re.findall(r"^```python\n(.*?)^```", readme, re.S | re.M)
    with_sample = re.sub(r"^sample = .*", lambda _: f"sample = {run.sample}", script, flags=re.M)
    words = [sys.executable, "-c", WITHOUT_US, script, with_sample, tmp_path / "out"]
    ended = subprocess.run(words, cwd=run.folder, capture_output=True, text=True)
    assert ended.returncode == 0, script + ended.stderr
    return pickle.loads((tmp_path / "out").read_bytes())


@pytest.mark.parametrize("name", EVERY_CASE)
def test_the_script_gives_our_answers(moved_run, tmp_path, name):
    run = moved_run(name)
    inputs, outputs, answer = run_script(run, tmp_path)
    ours = run.answers["outputs"]
    if name == "detr":
        centres, sizes = np.split(answer["pred_boxes"], 2, axis=-1)
        np.testing.assert_allclose(centres - sizes / 2, ours[..., :2], atol=1e-4)
    elif "decoder_input_ids" in inputs:
        assert answer.tolist() == ours[:, :1].tolist()
    elif ours.dtype.kind == "i":
        assert answer.tolist() == ours.tolist()
    else:
        np.testing.assert_allclose(outputs[0], ours, atol=1e-4 * abs(ours).max())
    if "label" in run.answers:
        assert answer.tolist() == run.answers["label"].tolist()


def test_the_stand_in_is_one_sample_whatever_batch_was_timed(tmp_path):
    """model.pte takes no other batch."""
    arrays(tmp_path / "data.npz")
    words = ("data=npz", "data.path=data.npz", "benchmark.batch_size=4", "exporter=onnx")
    words += ("model=mlp", "model.hidden=[8]", "trainer.max_epochs=1", "runtime.mode=default")
    readme = (command.run(tmp_path, *words).directory / "README.md").read_text()
    assert "as they were timed: input, float32 [4, 4]" in readme
    assert 'sample = [np.ones([1, 4], "float32")]' in readme
    assert "task=predict predict.input=FILE" in readme


def rendered(folder):
    markdown = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    return markdown.render((folder / "README.md").read_text(encoding="utf-8"))


def test_users_text_stays_text(moved_run):
    page = rendered(moved_run("table").folder)
    for text in (*ODD_CLASSES, ODD_COLUMN.replace("\n", r"\n")):
        assert html.escape(text) in page
    assert not re.search("<(img|a|b|em|strong)[ >]", page)
    assert page.count("<h1>") == 1


def test_each_row_has_the_figures_of_its_own_file(moved_run):
    folder = moved_run("table").folder
    result = json.loads((folder / "result.json").read_text())
    rows = [re.findall("<td>(.*)</td>", row) for row in rendered(folder).split("<tr>")]
    for entry in (result["packed"], result["exports"]["onnx"]):
        (row,) = (row for row in rows if row and row[0].split()[0] == entry["file"])
        assert row[0].endswith("(ship)") == (entry["file"] == result["ship"])
        assert row[2] == f"{(folder / entry['file']).stat().st_size / 1000:.1f} kB"
        figures = [entry[key] for key in ("score", "agreement", "latency_ms", "speedup")]
        assert [float(cell.rstrip("x")) for cell in row[3:]] == pytest.approx(figures, abs=0.006)


def test_a_run_replaces_and_archives_only_a_readme_of_its_own(tmp_path):
    words = (*command.QUICK, "trainer.max_epochs=1", "hydra.run.dir=run")
    readme = command.run(tmp_path, *words).directory / "README.md"
    first = readme.read_text()
    assert "```" not in first  # There is no exported file.
    command.run(tmp_path, *words, "optimization=none")
    assert (tmp_path / "run/archive/1/README.md").read_text() == first != readme.read_text()

    readme.write_text("My notes")
    shutil.rmtree(tmp_path / "run/archive")
    command.run(tmp_path, *words)
    assert readme.read_text() == "My notes"
    assert not (tmp_path / "run/archive/1/README.md").exists()
