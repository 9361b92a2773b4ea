"""The package installs on other platforms, on the newest Python and at its lower bounds."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.sources import ROOT, copy_sources

pytestmark = pytest.mark.optional
PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
PLATFORMS = [
    "x86_64-manylinux_2_28",
    "aarch64-manylinux_2_28",
    "aarch64-apple-darwin",
    "x86_64-pc-windows-msvc",
]


def lower_bounds():
    """Pin each dependency of `shrink-runner[all]` to the oldest release that it allows."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    lines = list(project["dependencies"])
    for extra in Requirement(extras["all"][0]).extras:
        lines += extras[extra]
    pins = []
    for requirement in map(Requirement, lines):
        (oldest,) = [bound.version for bound in requirement.specifier if bound.operator == ">="]
        pins.append(f"{requirement.name}=={oldest}")
    return pins


def install(folder, python, *requirements, venv_options=()):
    """Install the package as a user would, in a new environment. Return its `runner` command."""
    subprocess.run([python, "-m", "venv", *venv_options, folder / "venv"], check=True)
    package = f"{copy_sources(folder / 'source')}[all]"
    pip = folder / "venv/bin/pip"
    subprocess.run([pip, "install", "-q", "--no-compile", package, *requirements], check=True)
    return folder / "venv/bin/runner"


def check_main_job_and_a_parallel_sweep(runner, folder):
    subprocess.run([runner], cwd=folder, check=True)
    (file,) = folder.glob("outputs/*/result.json")
    result = json.loads(file.read_text())
    assert result["export"]["bytes"] < result["baseline"]["bytes"] / 3
    assert result["optimized"]["score"] > 0.95

    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    sweep = ["optimization=palette4,prune", "trainer.max_epochs=1", "output_root=sweep"]
    sweep += ["model=mlp", "exporter=none"]
    subprocess.run([runner, "-m", *launcher, *sweep], cwd=folder, check=True)
    assert len(list(folder.glob("sweep/*/result.json"))) == 2


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("target", PLATFORMS)
def test_every_dependency_has_a_wheel(target, python):
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--system-certs"]
    command += ["--no-python-downloads", "--python", sys.executable]
    command += ["--python-platform", target, "--python-version", python]
    # Hydra's parser comes as source only, but it is pure Python.
    command += ["--only-binary", ":all:", "--no-binary", "antlr4-python3-runtime"]
    command += ["--extra", "dev", ROOT / "pyproject.toml"]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    pins = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True)
    assert "\ntorch==" in pins.stdout


def test_the_main_job_runs_at_the_lower_bounds(tmp_path):
    if not platform.python_version().startswith(f"{PYTHONS[0]}."):
        pytest.skip(f"the oldest releases have wheels for Python {PYTHONS[0]}")
    runner = install(tmp_path, sys.executable, *lower_bounds())
    check_main_job_and_a_parallel_sweep(runner, tmp_path)


def test_the_main_job_runs_on_the_newest_python(tmp_path):
    python = shutil.which(f"python{PYTHONS[-1]}")
    if not python:
        pytest.skip(f"needs python{PYTHONS[-1]}")
    # If that Python has a torch, such as a small CPU build, it is used.
    runner = install(tmp_path, python, venv_options=["--system-site-packages"])
    check_main_job_and_a_parallel_sweep(runner, tmp_path)
    subprocess.run([runner, "--help"], check=True)
