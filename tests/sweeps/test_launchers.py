"""Each worker of these launchers is a new Python, which imports torch again."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hydra_plugins import shrink_runner

from runner.runs import contention
from tests.command import QUICK, Running, run
from tests.sweeps.project import FAULTY, has_ended, packed, results, rows, steps

JOBLIB = ("-m", *FAULTY, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")


def test_a_latency_taken_beside_another_job_is_marked(folder):
    with contention.at_work(folder / "outputs"):
        output = run(folder, "-m", *QUICK, "trainer.max_epochs=0").output
    [result] = results(folder).values()
    assert result["benchmark"]["contended"] and contention.NOTE in result["notes"]
    assert "* Timed while other jobs ran" in output
    assert rows(folder)[0]["contended"] == "True"


@pytest.mark.parametrize("option", ["hydra/launcher=joblib", "hydra/sweeper=optuna"])
def test_a_missing_extra_is_named(tmp_path, option):
    without = """
import pkgutil, sys
sys.modules["optuna"] = None
walk = pkgutil.walk_packages
pkgutil.walk_packages = lambda *a, **k: (m for m in walk(*a, **k) if "joblib" not in m.name)
from runner.cli import main
main(sys.argv[1:])
"""
    command = [sys.executable, "-c", without, "-m", option, "seed=0,1"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 2 and 'pip install ".[sweep]"' in ended.stderr


def test_plugins_that_hydra_finds_itself_leave_other_apps_alone(tmp_path):
    """A wheel puts them where Hydra looks; an editable install does not."""
    shutil.copytree(shrink_runner.__path__[0], tmp_path / "hydra_plugins/shrink_runner")
    other_app = """
import sys, hydra
with hydra.initialize(version_base="1.3"):
    assert "BasicSweeper" in hydra.compose(return_hydra_config=True).hydra.sweeper._target_
assert "hydra_plugins.shrink_runner.grid" in sys.modules and "runner" not in sys.modules
from runner.cli import main
main(["-m", "seed=range(20000)"])
"""
    command = [sys.executable, "-c", other_app]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.stderr.startswith("Error: The grid has more than"), ended.stderr


def test_joblib_shares_the_cores_and_the_baseline_and_survives_a_death(folder, alone):
    (folder / "armed").touch()
    grid = ("callbacks.fault.kind=die_once", "optimization=int8,none,int4")
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    environment["LOKY_MAX_CPU_COUNT"] = "2"
    command = [sys.executable, "-m", "runner", *JOBLIB, *grid]
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert ended.returncode == 1 and "1 of 3 jobs failed" in ended.stderr, ended.stderr
    assert packed(folder)[alone[0]] == alone[1]
    assert {threads for _, threads in steps(folder)} == {"1"}
    assert alone[2] < len(steps(folder)) < 1.5 * alone[2], "one job took over from the dead one"
    assert all("hydra" not in result["command"] for result in results(folder).values())


@pytest.mark.optional
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_stops_the_workers_of_joblib(folder, alone, number):
    (folder / "armed").touch()
    job = ("callbacks.fault.kind=wait", "optimization=int4")
    command = [sys.executable, "-m", "runner", *JOBLIB, *job, "name=run,b,c,d,e,f,g"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as sweep:
        while not (folder / "waiting").exists():
            assert sweep.poll() is None
            time.sleep(0.05)
        sweep.send_signal(number)
        # The pipe stays open for as long as any worker lives.
        sweep.communicate(timeout=120)
    assert sweep.returncode == (143 if number == signal.SIGTERM else -number)
    assert has_ended((folder / "waiting").read_text()) and not results(folder)
    run(folder, "-m", *FAULTY, *job)
    assert packed(folder) == {alone[0]: alone[1]}
    assert number == signal.SIGKILL or len(steps(folder)) == alone[2]


def test_submitit_local_goes_on_after_a_notice(folder, alone):
    (folder / "armed").touch()
    job = ("callbacks.fault.kind=wait", "optimization=int4")
    running = Running(folder, "-m", *FAULTY, *job, "hydra/launcher=submitit_local")
    running.wait_for((folder / "waiting").exists, 600)
    status = Path("/proc", (folder / "waiting").read_text(), "stat").read_text()
    os.kill(int(status.rpartition(")")[2].split()[1]), signal.SIGUSR2)
    ended = running.wait()
    assert ended.code == 0, ended.output
    assert packed(folder) == {alone[0]: alone[1]}
    assert len(steps(folder)) == alone[2] and len(set(steps(folder))) == 2


@pytest.mark.optional
def test_a_ddp_job_is_the_same_in_a_sweep_and_alone(folder):
    job = (*QUICK, "trainer=ddp", "trainer.accelerator=cpu")
    run(folder, "-m", *job, "optimization=int8,int4")
    single = run(folder, *job, "optimization=int4", "output_root=elsewhere")
    assert packed(folder)[single.directory.name] == single.packed
