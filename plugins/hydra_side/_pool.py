"""What runs in a worker of joblib."""

import os
import threading
import time

from hydra.core.utils import JobReturn

from runner.sweeps.worker import Worker, failure
from runner.system import signals

_received: list[int] = []


def begin(sweep: int) -> None:
    """A worker that died of a signal would make joblib kill the others before they have saved."""

    def end_with_the_sweep() -> None:
        while os.getppid() == sweep:
            time.sleep(0.2)
        os._exit(1)

    signals.listen(_received.append)
    threading.Thread(target=end_with_the_sweep, daemon=True).start()


def serve(work: Worker, state: object, number: int, overrides: list[str]) -> tuple[int, JobReturn]:
    try:
        with signals.handled(signals.stop):
            if not _received:
                return number, work.elsewhere(state, number, overrides)
    except signals.Stopped as stopped:
        _received.append(stopped.number)
    return number, failure(InterruptedError("A signal stopped the job's worker."))
