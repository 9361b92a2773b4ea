"""Runs whose files are damaged, newer or read-only."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.command import QUICK, run
from tests.runs.project import is_repeat, stages

EXPORTING = (*QUICK, "exporter=onnx")
FULL_DISK = """
import errno, os, sys

def refuse(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("model.onnx") and "FULL" in os.environ:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

sys.addaudithook(refuse)
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run(tmp_path_factory.mktemp("finished"), *EXPORTING)


@pytest.fixture
def directory(finished, tmp_path):
    shutil.copytree(finished.cwd, tmp_path, dirs_exist_ok=True)
    return tmp_path / finished.directory.relative_to(finished.cwd)


def rewrite(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def as_released(result):
    del result["packed"], result["exports"], result["export"]["sha256"]


@pytest.mark.parametrize("released", [False, True])
def test_a_damaged_export_is_made_again(directory, tmp_path, released):
    whole = (directory / "model.onnx").read_bytes()
    if released:
        rewrite(directory / "result.json", as_released)
        assert is_repeat(run(tmp_path, *EXPORTING))
    # Only its digest shows damage that keeps the size.
    (directory / "model.onnx").write_bytes(whole[:100] if released else whole[::-1])
    ended = run(tmp_path, *EXPORTING)
    assert "model.onnx is damaged" in ended.output
    assert stages(ended) == ("reused", "reused")
    assert (directory / "model.onnx").read_bytes() == whole


def test_an_export_that_found_the_disk_full_is_tried_again(tmp_path):
    (tmp_path / "full_disk.py").write_text(FULL_DISK)
    words = (*EXPORTING, "plugins=[full_disk]")
    failed = run(tmp_path, *words, environment={"FULL": "1"})
    assert "No space left" in failed.result["exports"]["onnx"]["error"]
    ended = run(tmp_path, *words)
    assert stages(ended) == ("reused", "reused")
    assert (
        ended.result["exports"]["onnx"]["bytes"] == (ended.directory / "model.onnx").stat().st_size
    )


def test_an_export_that_the_model_prevents_is_not_tried_again(directory, tmp_path):
    rewrite(directory / "result.json", lambda r: r["exports"].update(onnx={"error": "no such op"}))
    assert is_repeat(run(tmp_path, *EXPORTING))


@pytest.mark.parametrize("name", ["result.json", "inputs.json"])
def test_a_newer_format_is_refused_and_kept(directory, tmp_path, name):
    rewrite(directory / name, lambda content: content.update(format=2))
    before = (directory / name).read_bytes()
    assert "newer release" in run(tmp_path, *EXPORTING, code=2).output
    assert (directory / name).read_bytes() == before


def test_an_empty_config_is_named_and_written_again(directory, tmp_path):
    whole = (directory / "config.yaml").read_text()
    (directory / "config.yaml").write_text("")
    assert "config.yaml is damaged" in run(tmp_path, f"run={directory}", code=2).output
    assert is_repeat(run(tmp_path, *EXPORTING))
    assert (directory / "config.yaml").read_text() == whole


def test_a_null_identity_is_named_with_the_way_on(directory, tmp_path):
    rewrite(directory / "run.json", lambda state: state.update(identity=None))
    for words in (EXPORTING, (f"run={directory}", "task=eval")):
        output = run(tmp_path, *words, code=2).output
        assert "run.json can't be read" in output and "fresh=true" in output
        assert "Traceback" not in output
    assert stages(run(tmp_path, *EXPORTING, "fresh=true")) == ("ran", "ran")


def test_a_result_without_notes_is_measured_again(directory, tmp_path):
    rewrite(directory / "result.json", lambda result: result.pop("notes"))
    ended = run(tmp_path, *EXPORTING)
    assert "result.json is damaged" in ended.output
    assert stages(ended) == ("reused", "reused")


def test_a_damaged_record_of_inputs_vouches_for_nothing(directory, tmp_path):
    (directory / "inputs.json").write_text("{")
    assert stages(run(tmp_path, *EXPORTING)) == ("ran", "ran")
    assert (directory / "archive/1/model.safetensors").exists()


def test_a_read_only_output_root(directory, tmp_path):
    command = [sys.executable, "-m", "runner"]
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("root writes anywhere, and setpriv is not there to take that right away")
        command = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all", *command]
    outputs = [tmp_path / "outputs", *(tmp_path / "outputs").rglob("*")]
    for path in outputs:
        path.chmod(0o555)

    def output(*words, code=0):
        done = subprocess.run([*command, *words], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    try:
        assert "This run is finished" in output(*EXPORTING)
        output(*EXPORTING, "task=predict", "predict.output=answers.npz")
        assert np.load(tmp_path / "answers.npz")["outputs"].shape == (359, 10)
        assert "predict.output" in output(*EXPORTING, "task=predict", code=2)
        assert "read-only" in output(*EXPORTING, "fresh=true", code=2)
        assert "another output_root" in output(*EXPORTING, "seed=1", code=2)
    finally:
        for path in outputs:
            path.chmod(0o755)
