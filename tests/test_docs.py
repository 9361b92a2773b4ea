"""The manual's examples run, and its other commands compose."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
from hydra.types import RunMode

from runner.hydra_app.compose import PRIMARY, make_hydra
from tests.command import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SELF_CONTAINED = ("quick-start.md", "own-model.md", "extending.md", "resuming.md")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def commands(page):
    lines = "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("runner")]


@pytest.mark.parametrize("name", SELF_CONTAINED)
def test_a_page_runs_from_top_to_bottom(tmp_path, name):
    page = ROOT / "docs" / name
    for block in blocks(page, "(?:python|yaml)"):
        first, text = block.split("\n", 1)
        file = tmp_path / first.removeprefix("# ")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    outputs = [run(tmp_path, *words).output for words in commands(page)]
    assert outputs
    assert not [output for output in outputs if "Warning" in output]
    if name == "own-model.md":
        assert run(tmp_path, *commands(page)[0], "experiment=smooth").result["metric"] == "f1"
    if name == "extending.md":
        (file,) = tmp_path.glob("outputs/*/result.json")
        result = json.loads(file.read_text())
        assert set(result["runtime"]["kernels"].values()) == {"dense"}
        assert {row["methods"][0] for row in result["modules"]} == {"ternary"}
        assert outputs[0].count("validation loss") == 3


def test_the_python_page_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    exec("\n".join(blocks(ROOT / "docs/python.md", "python")), {})
    assert float(capsys.readouterr().out.split()[-1]) > 0.9


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_compose_and_links_lead_somewhere(page):
    loader = make_hydra().config_loader
    for words in commands(page):
        if not any(word.startswith(("--", "run=")) for word in words):
            overrides = [word for word in words if word != "-m"]
            loader.load_configuration(PRIMARY, overrides, RunMode.MULTIRUN)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
