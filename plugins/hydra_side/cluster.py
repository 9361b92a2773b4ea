"""Launch jobs through submitit: as a Slurm job array, or on its stand-in on this machine."""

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
_GENERAL_OPTIONS = {
    *("timeout_min", "cpus_per_task", "gpus_per_node", "tasks_per_node", "mem_gb", "nodes"),
    *("name", "stderr_to_stdout"),
}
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
            unfinished = self._wait(jobs, received)
            if received:
                self._cancel(unfinished)
                signals.stop(received[0])
        return [_job_return(job) for job in jobs]

    def _wait(self, jobs: list[Any], received: list[int]) -> list[Any]:
        """Poll until all jobs have ended or a signal is in `received`. Return those left."""
        pause = 0.5
        while not received:
            jobs = self._unfinished(jobs)
            if not jobs:
                break
            deadline = time.monotonic() + pause
            while not received and time.monotonic() < deadline:
                time.sleep(0.1)
            pause = min(pause * 1.1, _LONGEST_PAUSE)
        return jobs

    def _submit(self, job_overrides: Sequence[Sequence[str]], first_number: int) -> list[Any]:
        from runner.errors import UserError, require
        from runner.sweeps.worker import hydra_state

        submitit = require("submitit", "sweep")
        from ._node import Submission

        options = {self._submitit_name(key): value for key, value in self.options.items()}
        folder = options.pop(f"{self.cluster}_submitit_folder")
        executor_options = {}
        if "slurm_max_num_timeout" in options:
            executor_options["slurm_max_num_timeout"] = options.pop("slurm_max_num_timeout")

        submission = Submission(self.worker(), hydra_state(), options["cpus_per_task"] or 1)
        numbers = range(first_number, first_number + len(job_overrides))
        override_lists = [list(overrides) for overrides in job_overrides]
        try:
            executor = submitit.AutoExecutor(folder, cluster=self.cluster, **executor_options)
            executor.update_parameters(**options)
            return list(executor.map_array(submission, numbers, override_lists))
        except (RuntimeError, ValueError, NameError) as error:
            raise UserError(f"hydra.launcher: the jobs were not taken: {error}") from error

    def _submitit_name(self, option: str) -> str:
        if option in _GENERAL_OPTIONS:
            return option
        return f"{self.cluster}_{option}"

    def _unfinished(self, jobs: list[Any]) -> list[Any]:
        return [job for job in jobs if not job.done()]

    def _cancel(self, jobs: list[Any]) -> None:
        # submitit's own `cancel` leaves a job only one second to save.
        jobs = self._unfinished(jobs)
        while jobs:
            for job in jobs:
                job._process.terminate()
            time.sleep(0.5)
            jobs = self._unfinished(jobs)


class Slurm(LocalCluster):
    cluster = "slurm"

    def _unfinished(self, jobs: list[Any]) -> list[Any]:
        """Ask squeue. submitit asks sacct, and waits for ever on a cluster with no accounting."""
        jobs = [job for job in jobs if not job.task(0).paths.result_pickle.exists()]
        if not jobs:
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


def _job_return(job: Any) -> JobReturn:
    """Fetch what an ended job returned, or describe why it returned nothing."""
    from runner.sweeps.isolation import JobDied
    from runner.sweeps.worker import failed_return

    task = job.task(0)
    try:
        outcome, value = task._get_outcome_and_result()
    except RuntimeError:
        outcome = "error"
        value = "It was cancelled or killed, or its node failed."
    if outcome == "error":
        cause = value.strip().splitlines()[-1]
        message = f"Job {job.job_id} did not finish. {cause} See {task.paths.stderr}"
        return failed_return(JobDied(message))
    returned: JobReturn = value
    return returned
