"""The package works outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "-q", *map(str, arguments)], check=True)


def main_job(folder, installed):
    """Without site processing, which would put an editable install of the checkout first."""
    paths = os.pathsep.join([str(installed), sysconfig.get_path("purelib")])
    command = [sys.executable, "-S", "-m", "runner", "-m", "trainer.max_epochs=1"]
    subprocess.run(command, cwd=folder, env={**os.environ, "PYTHONPATH": paths}, check=True)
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
    left_out = shutil.ignore_patterns(".*", "build", "outputs", "*.egg-info", "*.so", "tests")
    shutil.copytree(ROOT, tmp_path / "source", ignore=left_out)
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, tmp_path / "source")
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    tops = {name.split("/")[0] for name in names if ".dist-info" not in name}
    assert tops == {"runner", "runner_conf", "runner_plugins", "hydra_plugins"}
    assert sum(name.endswith(".yaml") for name in names) == len(list(ROOT.glob("conf/**/*.yaml")))
    pip("install", "--no-deps", "--target", tmp_path / "installed", wheel)
    main_job(tmp_path, tmp_path / "installed")


@pytest.mark.optional
def test_an_install_from_git_runs_the_main_job(tmp_path):
    pip("install", "--no-deps", "--target", tmp_path / "installed", f"git+{ROOT.as_uri()}")
    main_job(tmp_path, tmp_path / "installed")
