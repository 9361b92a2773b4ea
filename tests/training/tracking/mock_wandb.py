"""Copied into a project as wandb.py, it hides the real package, which would contact its host."""

import sys
from types import SimpleNamespace

from mock_loggers import note

run = None


class Run:
    def __init__(self, id):
        self.id = id
        self.config = SimpleNamespace(update=lambda values, **_: note("config", config=values))

    def log(self, metrics):
        note("metrics", id=self.id, metrics=metrics)

    def finish(self, exit_code):
        global run
        run = None
        note("finish", exit_code=exit_code)


def init(**arguments):
    global run
    note("init", **arguments)
    run = Run(arguments["id"])
    return run


__path__ = []
sys.modules["wandb.sdk"] = SimpleNamespace(__path__=[])
sys.modules["wandb.sdk.lib"] = SimpleNamespace(RunDisabled=Run)
sys.modules["wandb.wandb_run"] = SimpleNamespace(Run=Run)
