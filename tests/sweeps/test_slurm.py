import os
import signal
from pathlib import Path

import pytest

from tests.command import QUICK, Running, run
from tests.sweeps import slurm
from tests.sweeps.project import FAULTY, has_ended, packed, results, steps

pytestmark = pytest.mark.optional
SLURM = ("-m", "hydra/launcher=submitit_slurm")
WAITING = (*SLURM, *FAULTY, "callbacks.fault.kind=wait", "optimization=int4")


@pytest.fixture(scope="module")
def cluster():
    if obstacle := slurm.obstacle():
        pytest.skip(obstacle)
    with slurm.started() as running:
        yield running


def waiting_job(folder, running):
    """The process of the job, once it is in the middle of its training."""
    running.wait_for((folder / "waiting").exists, 600)
    return int((folder / "waiting").read_text())


def test_a_job_goes_on_exactly_after_a_timeout_and_after_preemption(folder, alone, cluster):
    (folder / "armed").touch()
    limit = ("hydra.launcher.timeout_min=10", "hydra.launcher.signal_delay_s=300")
    environment = {**cluster.environment, "REQUEUED_JOBS_WAIT": "1"}
    running = Running(folder, *WAITING, *limit, environment=environment)
    pid = waiting_job(folder, running)
    [job] = cluster("squeue", "--noheader", "--format=%i").split()
    # With this limit the notice is due, and Slurm sends it on its next check.
    cluster("scontrol", "update", f"JobId={job}", "TimeLimit=5")
    assert has_ended(pid, 120)
    cluster.wait_until(lambda: "Restarts=1" in cluster("scontrol", "show", "job", job))
    cluster("scontrol", "update", f"JobId={job}", "TimeLimit=600")

    taken = len(steps(folder))
    running.wait_for(lambda: len(steps(folder)) > taken, 600)
    cluster("srun", "--partition=urgent", "--nodes=2", "true")
    assert "Restarts=2" in cluster("scontrol", "show", "job", job)
    (folder / "waiting").unlink()

    ended = running.wait()
    assert ended.code == 0, ended.output
    assert packed(folder) == {alone[0]: alone[1]}
    assert len(steps(folder)) == alone[2], "no step was taken twice"
    assert len(set(steps(folder))) == 3
    assert "this job is timed-out" in next(folder.glob("outputs/.submitit/*/*.err")).read_text()


def test_a_cancelled_job_fails_alone_and_its_baseline_is_taken_over(folder, alone, cluster):
    (folder / "armed").touch()
    running = Running(folder, *WAITING, "name=run,other", environment=cluster.environment)
    pid = waiting_job(folder, running)
    variables = Path(f"/proc/{pid}/environ").read_text().split("\0")
    [node] = [line.partition("=")[2] for line in variables if line.startswith("SLURM_NODELIST=")]
    cluster("scancel", f"--nodelist={node}")
    cluster.wait_until(lambda: has_ended(pid))
    (folder / "waiting").unlink()
    ended = running.wait()
    assert ended.code == 1 and "1 of 2 jobs failed" in ended.output, ended.output
    assert list(packed(folder).values()) == [alone[1]]
    assert sorted(result["status"] for result in results(folder).values()) == ["failed", "finished"]


def test_stopping_the_sweep_cancels_its_jobs(folder, cluster):
    running = Running(folder, *SLURM, *QUICK, "seed=0,1,2,3", environment=cluster.environment)
    running.wait_for("Submitted 4 jobs")
    os.kill(running.pid, signal.SIGINT)
    assert running.wait().code == 130
    cluster.wait_until(cluster.is_empty)
    assert not results(folder)


def test_ddp_on_two_nodes_equals_ddp_on_one(folder, cluster):
    job = (*QUICK, "trainer=ddp", "trainer.accelerator=cpu")
    nodes = ("trainer.devices=1", "trainer.num_nodes=2", "hydra.launcher.nodes=2")
    run(folder, *SLURM, *job, *nodes, environment=cluster.environment)
    assert list(packed(folder).values()) == [run(folder, *job, "output_root=local").packed]
