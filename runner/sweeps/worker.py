"""What every launcher does for one job: compose it and run it, in a process of its own."""

import gc
import logging
import os
import shlex
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import attrs
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, run_job
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from runner.config.settings import check, resolved
from runner.errors import UserError
from runner.runs.contention import at_work
from runner.runs.directory import RunDirectory, directory_for
from runner.sweeps.isolation import Died, isolated
from runner.sweeps.jobs import Task, prepare

log = logging.getLogger(__name__)
_SLOW_IMPORTS = (
    "runner.pipeline.job",
    "runner.pipeline.stages.measure",
    "runner.pipeline.stages.optimize",
    "torch._dynamo",
)
_LONGEST_ERROR = 4000


@attrs.frozen
class Worker:
    """`quiet` sends a job's console output to its directory, for jobs that run side by side."""

    context: HydraContext
    config: DictConfig
    task: Task
    quiet: bool = False

    def __call__(self, number: int, overrides: list[str]) -> JobReturn:
        log.info("\nJob %d: %s", number, shlex.join(overrides))
        with at_work(Path(self.config.hydra.sweep.dir)):
            _import_once(self.config)
            try:
                ended = isolated(partial(self._attempt, number, overrides))
            except Died as error:
                ended = failure(error)
        # Now, because the sweep hears of it only when all jobs have ended.
        if ended.status == JobStatus.FAILED:
            log.error("Job %d: %s", number, ended._return_value)
            job = prepare(self.context.config_loader, self.config, self.task, overrides)
            job.error = ended._return_value
            job.record()
        return ended

    def elsewhere(self, state: object, number: int, overrides: list[str]) -> JobReturn:
        """Do a job in a process that the command did not set up. `state` is `hydra_state()`."""
        Singleton.set_state(state)
        configure_log(self.config.hydra.hydra_logging, self.config.hydra.verbose)
        return self(number, overrides)

    def _attempt(self, number: int, overrides: list[str]) -> JobReturn:
        directory = None
        try:
            config = self.context.config_loader.load_sweep_config(self.config, overrides)
            with open_dict(config):
                config.hydra.job.id = config.hydra.job.num = number
            settings = check(resolved(config))
            directory = directory_for(settings).absolute()
            # Another sweep may have the same job under way; its result is then ours too.
            with RunDirectory(directory).locked(wait=True):
                if self.quiet and settings.task == "train":
                    _redirect(directory / "console.log")
                ended = run_job(
                    self.task, config, "hydra.sweep.dir", "hydra.sweep.subdir", self.context
                )
            if ended.status == JobStatus.FAILED:
                raise ended._return_value
        except Exception as error:
            ended = failure(error)
        # The configs that a JobReturn holds would pile up in the sweep's process.
        place = {"hydra": {"runtime": {"output_dir": directory and str(directory)}}}
        return JobReturn(
            overrides,
            hydra_cfg=OmegaConf.create(place),
            status=ended.status,
            _return_value=ended._return_value,
        )


def hydra_state() -> object:
    return Singleton.get_state()


def failure(error: BaseException) -> JobReturn:
    """A failed job, with an error that can be pickled whatever the first one held."""
    kind = next((kind for kind in (UserError, Died) if isinstance(error, kind)), None)
    text = str(error) if kind else f"{type(error).__name__}: {error}"
    return JobReturn(status=JobStatus.FAILED, _return_value=(kind or Died)(text[:_LONGEST_ERROR]))


def _import_once(config: DictConfig) -> None:
    """Jobs are forked from here, so they share these imports. Users' code is left to the job."""
    for name in _SLOW_IMPORTS:
        import_module(name)
    for group in ("model", "data", "exporter"):
        target = OmegaConf.select(config, f"{group}._target_", throw_on_resolution_failure=False)
        if str(target).startswith("runner_plugins."):
            with suppress(ImportError, UserError):
                import_module(target.rpartition(".")[0])
    # A collection in the job would touch, and so copy, every page of these modules.
    if not gc.get_freeze_count():
        gc.freeze()


def _redirect(path: Path) -> None:
    with path.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
