"""Do a job on a node of the cluster."""

import os
import signal
import time

import submitit
from hydra.core.utils import JobReturn

from runner.sweeps.worker import Worker
from runner.system import signals

_SECONDS_FOR_NOTICE = 5


class Submission:
    """The callable that submitit runs. It can be requeued because it has `checkpoint`."""

    def __init__(self, work: Worker, state: object, threads: int) -> None:
        self.work = work
        self.state = state
        self.threads = threads

    def __call__(self, number: int, overrides: list[str]) -> JobReturn | None:
        environment = submitit.JobEnvironment()
        # The first task does the job, and starts the ranks of a DDP training itself.
        if environment.global_rank:
            return None
        threads = os.environ.get("SLURM_CPUS_ON_NODE", str(self.threads))
        os.environ.setdefault("OMP_NUM_THREADS", threads)
        # The notice is the signal that Slurm sends shortly before the time limit.
        notice = signal.Signals[f"SIG{environment.USR_SIG}"]
        noticed: list[int] = []

        def save_first(number: int, _: object) -> None:
            noticed.append(number)
            signal.raise_signal(signal.SIGTERM)

        # submitit's own handler requeues at once. It is called after the job has saved.
        requeue = signal.signal(notice, save_first)
        try:
            with signals.handled(signals.stop):
                return self.work.in_new_process(self.state, number, overrides)
        except signals.Stopped:
            # Preemption can send SIGTERM first. Without the notice, requeueing is up to Slurm.
            deadline = time.monotonic() + _SECONDS_FOR_NOTICE
            while not noticed and time.monotonic() < deadline:
                time.sleep(0.1)
            if noticed and callable(requeue):
                requeue(notice, None)
            raise

    def checkpoint(self, *arguments: object) -> object:
        return submitit.helpers.DelayedSubmission(self, *arguments)
