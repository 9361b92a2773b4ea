"""The commit of a hub model is part of the run. The hub is a cache that the tests lay out."""

import json
from pathlib import Path

import pytest
import torch

from tests.command import run
from tests.plugins.data import tiny_hub
from tests.runs.project import is_repeat, stages

OLD, NEW = "a" * 40, "b" * 40
WORDS = (
    *("model=hf_causal_lm", "model.name=someone/tiny", "data=text", "data.path=text.txt"),
    *("data.length=8", "trainer.max_epochs=0", "exporter=none", "runtime.mode=default"),
)
# The command's process is forked from one that has read the hub's environment variables already.
OFFLINE = """
import os
from huggingface_hub import constants

constants.HF_HUB_CACHE = os.path.abspath("cache")
constants.HF_HUB_OFFLINE = True
"""


class Hub:
    def __init__(self, folder):
        self.folder = folder
        self.repository = folder / "cache/models--someone--tiny"
        (self.repository / "refs").mkdir(parents=True)
        (folder / "offline.py").write_text(OFFLINE)
        (folder / "text.txt").write_text("a very good film a bad film\n" * 100)

    def publish(self, commit):
        snapshot = Path(tiny_hub.language_model(self.repository / "snapshots" / commit))
        (self.repository / "refs/main").write_text(commit)
        return snapshot

    def run(self, *words, code=0):
        return run(self.folder, *WORDS, "plugins=[offline]", *words, code=code)


@pytest.fixture
def hub(tmp_path):
    return Hub(tmp_path)


def commits(ended):
    record = json.loads((ended.directory / "inputs.json").read_text())
    return [(used["name"], used["commit"]) for used in record["float_model"]["commits"]]


def test_a_new_revision_gets_no_old_score_and_a_pinned_one_stays(hub):
    hub.publish(OLD)
    first = hub.run()
    old_score = first.result["baseline"]["score"]
    assert commits(first) == [("someone/tiny", OLD)]
    assert is_repeat(hub.run())

    torch.manual_seed(1)
    hub.publish(NEW)
    other = hub.run("optimization=none").result
    assert other["baseline"]["score"] == pytest.approx(other["optimized"]["score"])
    assert other["baseline"]["score"] != pytest.approx(old_score)
    again = hub.run()
    assert "someone/tiny went from commit aaaaaaaaaaaa to bbbbbbbbbbbb" in again.output
    assert stages(again) == ("ran", "ran")
    assert again.result["baseline"]["score"] == other["baseline"]["score"]

    # The tokenizer and the config are the pinned commit's too.
    pinned = hub.run(f"model.revision={OLD}")
    assert commits(pinned) == [("someone/tiny", OLD)]
    assert pinned.result["baseline"]["score"] == old_score
    hub.publish("c" * 40)
    assert is_repeat(hub.run(f"model.revision={OLD}"))


def test_a_folder_has_no_revisions(hub):
    folder = hub.publish(OLD)
    words = (f"model.name={folder}", "model.revision=main", "data.pretrained=null")
    assert "is a folder, which has no revisions" in hub.run(*words, code=2).output
