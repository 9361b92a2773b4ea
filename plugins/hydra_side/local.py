"""Launch jobs on this machine: one after the other, or several at once through joblib."""

import multiprocessing
import os
import signal
from collections.abc import Iterator, Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher

from .base import Configured


class Serial(Configured, Launcher):
    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        work = self.worker()
        numbered = enumerate(job_overrides, initial_job_idx)
        return [work(number, list(overrides)) for number, overrides in numbered]


class Parallel(Serial):
    """joblib gives each worker its share of the cores as its limit of threads."""

    def __init__(self, n_jobs: int, **options: Any) -> None:
        self.n_jobs = n_jobs
        self.options = options

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from runner.errors import UserError, require
        from runner.sweeps.worker import failed_return, hydra_state
        from runner.system import signals

        from ._pool import run_in_worker, start_worker

        joblib = require("joblib", "sweep")
        if not self.n_jobs:
            raise UserError("hydra.launcher.n_jobs: 0 runs nothing. Choose 1 or more, or -1.")
        if joblib.effective_n_jobs(self.n_jobs) == 1:
            return super().launch(job_overrides, initial_job_idx)
        received: list[int] = []

        def forward_signal(number: int) -> None:
            received.append(number)
            if received.count(signal.SIGINT) > 1:
                signals.stop(number)
            for worker in multiprocessing.active_children():
                worker.terminate()

        work = self.worker(quiet=True)
        state = hydra_state()

        def calls_until_a_signal() -> Iterator[object]:
            for number, overrides in enumerate(job_overrides, initial_job_idx):
                if received:
                    return
                yield joblib.delayed(run_in_worker)(work, state, number, list(overrides))

        parallel = joblib.Parallel(
            self.n_jobs,
            backend="loky",
            batch_size=1,
            pre_dispatch="n_jobs",
            return_as="generator_unordered",
            verbose=self.options["verbose"],
            timeout=self.options["timeout"],
            initializer=start_worker,
            initargs=(os.getpid(),),
        )
        returns: dict[int, JobReturn] = {}
        # Stands for each job that has no return because the pool broke.
        lost = JobReturn()
        with signals.handled(forward_signal):
            try:
                for number, returned in parallel(calls_until_a_signal()):
                    returns[number] = returned
            except Exception as error:
                lost = failed_return(error)
        if received:
            signals.stop(received[0])
        numbers = range(initial_job_idx, initial_job_idx + len(job_overrides))
        return [returns.get(number, lost) for number in numbers]
