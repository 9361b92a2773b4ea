"""The page stays readable, with few runs and with many."""

import json
import os
import random
import re
import shutil
import subprocess
from html import unescape
from itertools import combinations

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from runner.report.charts import Axis, Dot, chart
from runner.report.write import write_report
from tests.report.made_up import make_file, write_run
from tests.report.page import Page

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
PRESETS = ["int8", "int4", "palette4", "prune_palette", "int4_qat quantize.bits=3", "auto", "none"]

# Puts into the title what a reader would stumble over.
INSPECTION = """<script>
const box = (element) => element.getBoundingClientRect();
const overlap = (a, b) => a.left < b.right - 1 && b.left < a.right - 1
  && a.top < b.bottom - 1 && b.top < a.bottom - 1;
const faults = [];
for (const svg of document.querySelectorAll(".comparison svg")) {
  const texts = [...svg.querySelectorAll("text")];
  texts.forEach((text, index) => {
    const own = box(text), frame = box(svg);
    if (own.left < frame.left - 1 || own.right > frame.right + 1)
      faults.push("cut: " + text.textContent);
    for (const other of texts.slice(0, index))
      if (overlap(own, box(other))) faults.push(text.textContent + " over " + other.textContent);
  });
}
const table = document.querySelector(".comparison .scroll");
if (table.scrollWidth > table.clientWidth) faults.push("the table scrolls sideways");
if (document.body.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
const labels = document.querySelectorAll(".comparison .label").length;
document.title = JSON.stringify({ faults, labels, width: innerWidth });
</script>"""


def write_runs(root, count):
    """Runs with two files each, of models with long settings and close figures."""
    draw = random.Random(0)
    for number in range(count):
        model = {"model._target_": "nets.ConvolutionalNetwork", "optimizer.lr": 0.001}
        model["model.channels"] = f"16, 32, {64 + number // 5}"
        model["model.pretrained_weights"] = f"/data/checkpoints/{'long-name-' * 6}{number // 5}.pt"
        model["trainer.max_epochs"] = 10 + number // 5
        score = draw.choice([0.95, 0.948, draw.uniform(0.85, 0.95)])
        size = draw.randint(40, 130)
        timing = {"speedup_interval": (1.01, 1.99), "drop_error": 0.004, "agreement": 0.99}
        onnx = make_file(score=score, size=size + 20, latency=draw.uniform(0.8, 2), **timing)
        figures = {"score": score, "size": size, "latency": draw.uniform(1, 4), "onnx": onnx}
        write_run(root, f"run-{number}", PRESETS[number % len(PRESETS)], **figures, **model)


def in_browser(root, script, width=1280):
    """Open the report with `script` added, and return the page as the browser then has it."""
    write_report(root)
    page = root.parent / "opened.html"
    page.write_text((root / "report.html").read_text().replace("</body>", f"{script}</body>"))
    command = ["chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]
    command += ["--disable-sync", "--disable-background-networking", "--disable-component-update"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    command += [f"--user-data-dir={root.parent / 'profile'}", f"--window-size={width},900"]
    command += ["--dump-dom", page.as_uri()]
    page.write_text(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    return page


def title_of(page):
    return unescape(re.search("<title>(.*?)<", page.read_text())[1])


@settings(derandomize=True)
@given(st.lists(st.tuples(st.floats(1e-9, 1e15), st.floats(-1e30, 1e30)), min_size=1, max_size=4))
@example([(1.0, 8e-73), (1.0, -5e-55)])
def test_every_dot_lies_in_its_chart(points):
    drawn = chart(Axis("x", log=True), Axis("y"), [Dot(x=x, y=y, tip="") for x, y in points])
    left, top, right, bottom = drawn.box
    assert all(left < dot.x < right and top < dot.y < bottom for dot in drawn.dots)
    assert 0 < len(drawn.x_ticks) < 10 and 0 < len(drawn.y_ticks) < 10


@pytest.mark.parametrize("count", [7, 50])
def test_labels_are_whole_and_apart(root, count):
    write_runs(root, count)
    write_report(root)
    plots = re.findall("<svg.*?</svg>", (root / "report.html").read_text(), re.DOTALL)[:2]
    for plot in plots:
        found = re.findall(r'class="label" x="(.*?)" y="(.*?)" textLength="(.*?)">(.*?)<', plot)
        labels = [(float(x), float(y), float(width), text) for x, y, width, text in found]
        assert len(labels) >= 7
        assert all(x >= 0 and x + width <= 560 and "…" not in text for x, _, width, text in labels)
        for (x, y, width, _), (other_x, other_y, other_width, _) in combinations(labels, 2):
            side_by_side = x + width <= other_x + 0.2 or other_x + other_width <= x + 0.2
            assert side_by_side or abs(y - other_y) >= 13


@pytest.mark.optional
@needs_chromium
@pytest.mark.parametrize("width", [1280, 1400])
@pytest.mark.parametrize("count", [7, 50])
def test_a_browser_shows_every_label_and_column(root, count, width):
    write_runs(root, count)
    seen = json.loads(title_of(in_browser(root, INSPECTION, width)))
    assert seen["faults"] == [] and seen["labels"] >= 14 and seen["width"] == width


@pytest.mark.optional
@needs_chromium
def test_a_browser_sorts_the_table(root):
    for recipe, size in {"a": 900, "b": 20_000, "c": 3_000}.items():
        write_run(root, recipe, recipe, size=size, module="<script>X=1</script>")
    clicks = """<script>
    const size = [...document.querySelectorAll("th")].find((th) => th.textContent === "Size");
    size.click(); size.click();
    document.title = window.X ? "ran" : "safe";
    </script>"""
    page = in_browser(root, clicks)
    assert list(Page(page).table()) == ["b", "c", "a", "float model"]
    assert title_of(page) == "safe"
