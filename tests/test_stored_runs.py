"""Runs that a release stored still open. The samples are never made anew."""

import shutil
from pathlib import Path

import pytest

from tests.command import run

SAMPLES = Path(__file__).parent / "samples" / "runs-1"
# Spelt out, so that a later change of a default does not make this another run.
MADE_WITH = (
    *("model=mlp", "model.hidden=[8]", "trainer.max_epochs=2", "optimization=int8"),
    *("exporter=none", "runtime.mode=default"),
)


@pytest.fixture
def root(tmp_path):
    shutil.copytree(SAMPLES, tmp_path / "outputs")
    return tmp_path


def test_a_finished_run_is_found_and_its_model_gives_its_score(root):
    ended = run(root, *MADE_WITH, "name=finished")
    assert "This run is finished" in ended.output
    output = run(root, f"run={ended.directory}", "task=eval").output
    assert f"{ended.result['optimized']['score']:.4f}" in output
    run(root, "task=report")
    assert ended.directory.name in (root / "outputs/report.csv").read_text()


def test_an_interrupted_run_goes_on(root):
    ended = run(root, *MADE_WITH, "name=interrupted", "seed=1")
    assert "at epoch 2, batch 9" in ended.output
    assert ended.result["stages"]["train"] == "resumed"
