"""Does to a run what the environment variable TROUBLE says: "HOOK COUNT ACTION"."""

import os
import resource
import signal
import time
from pathlib import Path

import lightning as L
import torch


class Trouble(L.Callback):
    def __init__(self):
        self.hook, count, self.action = os.environ.get("TROUBLE", "none 0 none").split()
        self.left = int(count)

    def _reach(self, hook, trainer):
        self.left -= hook == self.hook
        if hook != self.hook or self.left or not trainer.is_global_zero:
            return
        if self.action == "nan":
            next(trainer.lightning_module.parameters()).data.fill_(torch.nan)
        elif self.action == "full":
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))
        elif self.action == "wait":
            Path("waiting").touch()
            while Path("waiting").exists():
                time.sleep(0.01)
        else:
            os.kill(os.getpid(), getattr(signal, self.action))

    def on_train_batch_end(self, trainer, *args):
        self._reach("batch", trainer)

    def on_validation_batch_end(self, trainer, *args):
        self._reach("validation", trainer)

    def on_train_epoch_end(self, trainer, *args):
        self._reach("epoch", trainer)

    def on_test_start(self, trainer, *args):
        self._reach("test", trainer)
