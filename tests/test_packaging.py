"""The package works outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import tomllib
import zipfile

import pytest

import runner
from tests.compression.format.test_file import SAMPLES, digest, sample_model
from tests.sources import ROOT, copy_sources

# Loads the sample of format 1, saves it again, and prints a digest of the weights.
RELOAD = """
import sys
sys.modules["constriction"] = None
import runner
from runner.compression.format import ans_native
from tests.compression.format.test_file import SAMPLES, digest, sample_model
assert ans_native.library() is None
model = runner.load(SAMPLES / "packed_v1.safetensors", sample_model())
runner.save(model, "again.safetensors")
print(digest(model))
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "-q", *map(str, arguments)], check=True)


def python(folder, paths, *arguments):
    """Without site processing, which would put an editable install of the checkout first."""
    paths = os.pathsep.join([*map(str, paths), sysconfig.get_path("purelib")])
    environment = {**os.environ, "PYTHONPATH": paths}
    command = [sys.executable, "-S", *arguments]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def main_job(folder, installed):
    python(folder, [installed], "-m", "runner", "-m", "trainer.max_epochs=1")
    (file,) = folder.glob("outputs/*/result.json")
    result = json.loads(file.read_text())
    assert result["export"]["bytes"] < result["baseline"]["bytes"] / 3


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    names = {folder: name for name, folder in listed["package-dir"].items()}
    for file in ROOT.glob("[rp]*/**/__init__.py"):
        folder = file.parent.relative_to(ROOT).as_posix()
        top, *rest = folder.split("/")
        assert (names.get(folder) or ".".join([names[top], *rest])) in listed["packages"]


def test_a_wheel_runs_the_main_job(tmp_path):
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, copy_sources(tmp_path / "source"))
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    tops = {name.split("/")[0] for name in names if ".dist-info" not in name}
    assert tops == {"runner", "runner_conf", "runner_plugins", "hydra_plugins"}
    assert sum(name.endswith(".yaml") for name in names) == len(list(ROOT.glob("conf/**/*.yaml")))
    pip("install", "--no-deps", "--target", tmp_path / "installed", wheel)
    main_job(tmp_path, tmp_path / "installed")


def test_without_a_compiler_or_constriction_files_load_and_save(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")
    installed = tmp_path / "installed"
    pip("install", "--no-deps", "--target", installed, copy_sources(tmp_path / "source"))
    printed = python(tmp_path, [installed, ROOT], "-c", RELOAD)

    model = runner.load(SAMPLES / "packed_v1.safetensors", sample_model())
    runner.save(model, tmp_path / "here.safetensors")
    assert printed.strip() == digest(model)
    again = (tmp_path / "again.safetensors").read_bytes()
    assert again == (tmp_path / "here.safetensors").read_bytes()


@pytest.mark.optional
def test_an_install_from_git_runs_the_main_job(tmp_path):
    pip("install", "--no-deps", "--target", tmp_path / "installed", f"git+{ROOT.as_uri()}")
    main_job(tmp_path, tmp_path / "installed")
