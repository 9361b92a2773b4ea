"""Loggers for a user's project that write each call to calls.jsonl, and contact nothing."""

import json
import os
import random
from pathlib import Path

from lightning.pytorch.loggers import Logger


def note(call, **details):
    with Path("calls.jsonl").open("a") as file:
        file.write(json.dumps({"call": call, "pid": os.getpid(), **details}, default=str) + "\n")


class Hosted(Logger):
    """Starts a new run unless it is given an id. It fails in the methods that `fails` lists."""

    name = "hosted"

    def __init__(self, id=None, fails=(), password=None):
        super().__init__()
        self._id = id or os.urandom(4).hex()
        self._fails = fails
        self._called("build")

    @property
    def version(self):
        return self._id

    @property
    def experiment(self):
        if "open" in self._fails:
            raise ConnectionError("the server is down")
        return self

    def _called(self, call, **details):
        random.random()
        if call in self._fails:
            raise ConnectionError("the server is down")
        note(call, id=self._id, **details)

    def log_hyperparams(self, params):
        self._called("config", config=params)

    def log_metrics(self, metrics, step=None):
        self._called("metrics", metrics=metrics, step=step)

    def finalize(self, status):
        self._called("finalize", status=status)


class Subclass(Hosted):
    def __init__(self, **arguments):
        super().__init__(**arguments)
