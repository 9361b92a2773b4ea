"""A user's callback that fails or waits on request. Requests are files in the working directory."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import lightning as L
import torch


class Fault(L.Callback):
    """`kind` strikes in the second epoch for as long as the file `armed` exists.

    `die_once` and `wait` take the file away, so that they strike one job once. `wait` writes the
    process id to `waiting`, then makes each step slow until that file is gone.
    """

    def __init__(self, kind):
        self.kind, self.waiting = kind, "REQUEUED_JOBS_WAIT" in os.environ

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        with Path("steps").open("a") as file:
            file.write(f"{os.getpid()} {torch.get_num_threads()}\n")
        if self.waiting and Path("waiting").exists():
            time.sleep(3 if "SLURM_JOB_ID" in os.environ else 0.5)
        if (trainer.current_epoch, index) != (1, 2) or not Path("armed").exists():
            return
        if self.kind in ("die_once", "wait"):
            Path("armed").unlink()
        if self.kind == "wait":
            Path("pid").write_text(str(os.getpid()))
            Path("pid").rename("waiting")
            self.waiting = True
        elif self.kind == "raise":
            raise RuntimeError("the <b>dog</b> ate it")
        elif self.kind == "exit":
            sys.exit(0)
        elif self.kind == "segfault":
            ctypes.string_at(0)
        elif self.kind in ("kill", "die_once"):
            os.kill(os.getpid(), signal.SIGKILL)
