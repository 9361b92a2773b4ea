"""Launchers for this machine: one job after the other, or several at once through joblib."""

import multiprocessing
import os
import signal
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher

from .base import Configured


class Serial(Configured, Launcher):
    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        work = self.worker()
        return [work(number, list(o)) for number, o in enumerate(job_overrides, initial_job_idx)]


class Parallel(Serial):
    """joblib gives each worker its share of the cores as its limit of threads."""

    def __init__(self, n_jobs: int, **options: Any) -> None:
        self.n_jobs, self.options = n_jobs, options

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from runner.errors import UserError, require
        from runner.sweeps.worker import failure, hydra_state
        from runner.system import signals

        from ._pool import begin, serve

        joblib = require("joblib", "sweep")
        if not self.n_jobs:
            raise UserError("hydra.launcher.n_jobs: 0 runs nothing. Choose 1 or more, or -1.")
        if joblib.effective_n_jobs(self.n_jobs) == 1:
            return super().launch(job_overrides, initial_job_idx)
        received: list[int] = []

        def forward(number: int) -> None:
            received.append(number)
            if received.count(signal.SIGINT) > 1:
                signals.stop(number)
            for worker in multiprocessing.active_children():
                worker.terminate()

        work, state = self.worker(quiet=True), hydra_state()
        due = takewhile(lambda _: not received, enumerate(job_overrides, initial_job_idx))
        parallel = joblib.Parallel(
            self.n_jobs,
            backend="loky",
            batch_size=1,
            pre_dispatch="n_jobs",
            return_as="generator_unordered",
            verbose=self.options["verbose"],
            timeout=self.options["timeout"],
            initializer=begin,
            initargs=(os.getpid(),),
        )
        returns: dict[int, JobReturn] = {}
        lost = JobReturn()
        with signals.handled(forward):
            try:
                calls = (joblib.delayed(serve)(work, state, n, list(o)) for n, o in due)
                for number, returned in parallel(calls):
                    returns[number] = returned
            except Exception as error:
                lost = failure(error)
        if received:
            signals.stop(received[0])
        numbers = range(initial_job_idx, initial_job_idx + len(job_overrides))
        return [returns.get(number, lost) for number in numbers]
