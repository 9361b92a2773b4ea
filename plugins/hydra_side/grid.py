"""Sweep every combination of the swept values. This is the default sweeper."""

from itertools import product
from math import prod

from hydra.core.override_parser.types import Override
from hydra.plugins.sweeper import Sweeper
from omegaconf import DictConfig

from .base import Configured, sweep_values

MOST_JOBS = 10_000


class Grid(Configured, Sweeper):
    def __init__(self, max_batch_size: int | None, params: DictConfig | None = None) -> None:
        self.max_batch_size = max_batch_size
        self.params = params

    def sweep(self, arguments: list[str]) -> int:
        """Run the grid, and return the command's exit code."""
        from runner.errors import UserError, refuse
        from runner.sweeps.sweep import Sweep

        if self.max_batch_size is not None and self.max_batch_size < 1:
            raise UserError(f"hydra.sweeper.max_batch_size: {self.max_batch_size} is less than 1.")
        axes = [_axis(override) for override in self.overrides(self.params, arguments)]
        if prod(map(len, axes)) > MOST_JOBS:
            raise UserError(
                f"The grid has more than {MOST_JOBS:,} jobs. Split it, or search it with "
                "hydra/sweeper=optuna."
            )
        sweep = Sweep(self.context, self.task, self.config)
        jobs = sweep.prepare([list(overrides) for overrides in product(*axes)])
        if all(job.status == "failed" for job in jobs):
            refuse(str(job.error) for job in jobs)
        batch_size = self.max_batch_size or len(jobs)
        for first in range(0, len(jobs), batch_size):
            sweep.run(jobs[first : first + batch_size])
        return sweep.finish()


def _axis(override: Override) -> list[str]:
    """List the overrides that the grid takes in turn for one key."""
    from runner.errors import UserError

    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise UserError(
            f"{override.input_line}: a grid needs a list of values. List them, or add "
            "hydra/sweeper=optuna."
        )
    key = override.get_key_element()
    return [f"{key}={value}" for value in sweep_values(override, MOST_JOBS + 1)]
