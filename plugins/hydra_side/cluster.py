"""Launchers through submitit: a Slurm job array, or its stand-in on this machine."""

import logging
import subprocess
import time
from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from omegaconf import OmegaConf

from .base import Configured

log = logging.getLogger(__name__)
# submitit's names for what every cluster has. It wants the others with the cluster as a prefix.
_GENERAL = {"timeout_min", "cpus_per_task", "gpus_per_node", "tasks_per_node", "mem_gb", "nodes"}
_GENERAL |= {"name", "stderr_to_stdout"}
_LONGEST_PAUSE = 30.0


class LocalCluster(Configured, Launcher):
    cluster = "local"

    def __init__(self, **options: Any) -> None:
        self.options: Any = OmegaConf.to_container(OmegaConf.create(options), resolve=True)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from runner.system import signals

        received: list[int] = []
        # A signal in the middle of submitting would leave jobs that nobody cancels.
        with signals.handled(received.append):
            jobs = self._submit(job_overrides, initial_job_idx)
            log.info("Submitted %d jobs. Their output is in %s", len(jobs), jobs[0].paths.stdout)
            waiting, pause = jobs, 0.5
            while not received and (waiting := self._unfinished(waiting)):
                deadline = time.monotonic() + pause
                while not received and time.monotonic() < deadline:
                    time.sleep(0.1)
                pause = min(pause * 1.1, _LONGEST_PAUSE)
            if received:
                self._cancel(waiting)
                signals.stop(received[0])
        return [_returned(job) for job in jobs]

    def _submit(self, job_overrides: Sequence[Sequence[str]], first: int) -> list[Any]:
        from runner.errors import UserError, require
        from runner.sweeps.worker import hydra_state

        submitit = require("submitit", "sweep")
        from ._node import Submission

        options = {
            key if key in _GENERAL else f"{self.cluster}_{key}": value
            for key, value in self.options.items()
        }
        folder = options.pop(f"{self.cluster}_submitit_folder")
        requeues = {key: options.pop(key) for key in ["slurm_max_num_timeout"] if key in options}
        submission = Submission(self.worker(), hydra_state(), options["cpus_per_task"] or 1)
        numbers = range(first, first + len(job_overrides))
        try:
            executor = submitit.AutoExecutor(folder, cluster=self.cluster, **requeues)
            executor.update_parameters(**options)
            return list(executor.map_array(submission, numbers, [list(o) for o in job_overrides]))
        except (RuntimeError, ValueError, NameError) as error:
            raise UserError(f"hydra.launcher: the jobs were not taken: {error}") from error

    def _unfinished(self, jobs: list[Any]) -> list[Any]:
        return [job for job in jobs if not job.done()]

    def _cancel(self, jobs: list[Any]) -> None:
        # Its own `cancel` leaves a job one second to save.
        while jobs := self._unfinished(jobs):
            for job in jobs:
                job._process.terminate()
            time.sleep(0.5)


class Slurm(LocalCluster):
    cluster = "slurm"

    def _unfinished(self, jobs: list[Any]) -> list[Any]:
        """Asks squeue. submitit asks sacct, and waits for ever on a cluster with no accounting."""
        if not (jobs := [job for job in jobs if not job.task(0).paths.result_pickle.exists()]):
            return []
        array = jobs[0].job_id.partition("_")[0]
        command = ["squeue", "--noheader", "--array", "--format=%i", f"--jobs={array}"]
        queue = subprocess.run(command, capture_output=True, text=True)
        if queue.returncode and "Invalid job id" not in queue.stderr:
            log.warning("squeue failed, and will be asked again: %s", queue.stderr.strip())
            return jobs
        return [job for job in jobs if job.job_id in queue.stdout.split()]

    def _cancel(self, jobs: list[Any]) -> None:
        if jobs:
            subprocess.run(["scancel", *(job.job_id for job in jobs)])


def _returned(job: Any) -> JobReturn:
    from runner.sweeps.isolation import Died
    from runner.sweeps.worker import failure

    task = job.task(0)
    try:
        outcome, value = task._get_outcome_and_result()
    except RuntimeError:
        outcome, value = "error", "It was cancelled or killed, or its node failed."
    if outcome == "error":
        cause = value.strip().splitlines()[-1]
        return failure(Died(f"Job {job.job_id} did not finish. {cause} See {task.paths.stderr}"))
    returned: JobReturn = value
    return returned
