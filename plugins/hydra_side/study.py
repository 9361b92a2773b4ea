"""Sweep by Optuna's ask and tell (`hydra/sweeper=optuna`), going on where a study stopped."""

from typing import Any

from hydra.plugins.sweeper import Sweeper
from omegaconf import DictConfig

from .base import Configured


class Study(Configured, Sweeper):
    def __init__(self, params: DictConfig | None, **_: Any) -> None:
        self.params = params

    def sweep(self, arguments: list[str]) -> int:
        """Run the study's trials, and return the command's exit code."""
        from runner.errors import require

        require("optuna", "sweep")
        from runner.sweeps.sweep import Sweep

        from ._trials import run_study

        overrides = self.overrides(self.params, arguments)
        return run_study(Sweep(self.context, self.task, self.config), overrides)
