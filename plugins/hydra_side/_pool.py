"""Do jobs in a worker of joblib."""

import os
import threading
import time

from hydra.core.utils import JobReturn

from runner.sweeps.worker import Worker, failed_return
from runner.system import signals

_received: list[int] = []


def start_worker(sweep_pid: int) -> None:
    """Make this worker outlive a signal, but not the sweep.

    A worker that died of a signal would make joblib kill the others before they have saved.
    """

    def end_with_the_sweep() -> None:
        while os.getppid() == sweep_pid:
            time.sleep(0.2)
        os._exit(1)

    signals.listen(_received.append)
    threading.Thread(target=end_with_the_sweep, daemon=True).start()


def run_in_worker(
    work: Worker, state: object, number: int, overrides: list[str]
) -> tuple[int, JobReturn]:
    """Do a job, unless a signal has come. Return its number too: jobs end in any order."""
    try:
        with signals.handled(signals.stop):
            if not _received:
                return number, work.in_new_process(state, number, overrides)
    except signals.Stopped as stopped:
        _received.append(stopped.number)
    return number, failed_return(InterruptedError("A signal stopped the job's worker."))
