"""Do one job for a launcher: compose it and run it, in a process of its own."""

import gc
import logging
import os
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import attrs
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, run_job
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from runner.config.settings import check, resolved
from runner.console.text import shell_command
from runner.errors import UserError
from runner.runs.contention import at_work
from runner.runs.digests import one_snapshot
from runner.runs.directory import RunDirectory
from runner.runs.locating import directory_for
from runner.sweeps.isolation import JobDied, call_in_fork
from runner.sweeps.jobs import Task, prepare

log = logging.getLogger(__name__)
_SLOW_IMPORTS = ("runner.pipeline.job", "runner.pipeline.run", "torch._dynamo")
_LONGEST_ERROR = 4000


@attrs.frozen
class Worker:
    """Does a job when it is called. With `quiet`, the job prints into its own console.log."""

    context: HydraContext
    config: DictConfig
    task: Task
    quiet: bool = False

    def __call__(self, number: int, overrides: list[str]) -> JobReturn:
        log.info("\nJob %d: %s", number, shell_command(overrides))
        with at_work(Path(self.config.hydra.sweep.dir)):
            _preload_modules(self.config)
            try:
                ended = call_in_fork(partial(self._run_job, number, overrides))
            except JobDied as error:
                ended = failed_return(error)
        # A failure is saved at once, because the sweep hears of it only when all jobs have ended.
        if ended.status == JobStatus.FAILED:
            log.error("Job %d: %s", number, ended._return_value)
            job = prepare(self.context.config_loader, self.config, self.task, overrides)
            job.fail(ended._return_value)
            job.save_failure()
        return ended

    def in_new_process(self, state: object, number: int, overrides: list[str]) -> JobReturn:
        """Do a job in a process that the command did not set up. `state` is `hydra_state()`."""
        Singleton.set_state(state)
        configure_log(self.config.hydra.hydra_logging, self.config.hydra.verbose)
        return self(number, overrides)

    @one_snapshot()
    def _run_job(self, number: int, overrides: list[str]) -> JobReturn:
        directory_name = None
        try:
            numbered = [*overrides, f"hydra.job.id={number}", f"hydra.job.num={number}"]
            config = self.context.config_loader.load_sweep_config(self.config, numbered)
            settings = check(resolved(config))
            directory = directory_for(settings).absolute()
            directory_name = directory.name
            # Another sweep may have the same job under way; its result is then ours too.
            with RunDirectory(directory).locked(wait=True):
                if self.quiet and settings.task == "train":
                    _redirect_output(directory / "console.log")
                ended = run_job(
                    self.task, config, "hydra.sweep.dir", "hydra.sweep.subdir", self.context
                )
            if ended.status == JobStatus.FAILED:
                raise ended._return_value
        except Exception as error:
            ended = failed_return(error)
        # The configs that a JobReturn holds would pile up in the sweep's process.
        slim_config = {"hydra": {"runtime": {"output_dir": directory_name}}}
        return JobReturn(
            overrides,
            hydra_cfg=OmegaConf.create(slim_config),
            status=ended.status,
            _return_value=ended._return_value,
        )


def hydra_state() -> object:
    """Return what Hydra keeps in this process, such as its plugins and its stored configs."""
    return Singleton.get_state()


def failed_return(error: BaseException) -> JobReturn:
    """Make a failed job's return, with an error that can be pickled whatever the first held."""
    plain_error: Exception
    if isinstance(error, UserError):
        plain_error = UserError(str(error)[:_LONGEST_ERROR])
    elif isinstance(error, JobDied):
        plain_error = JobDied(str(error)[:_LONGEST_ERROR])
    else:
        plain_error = JobDied(f"{type(error).__name__}: {error}"[:_LONGEST_ERROR])
    return JobReturn(status=JobStatus.FAILED, _return_value=plain_error)


def _preload_modules(config: DictConfig) -> None:
    """Import what the jobs forked from here will share. Users' code is left to the job."""
    for name in _SLOW_IMPORTS:
        import_module(name)
    exporters = [f"exporters.{name}" for name in config.get("exporters") or ()]
    for group in ("model", "data", "exporter", *exporters):
        target = OmegaConf.select(config, f"{group}._target_", throw_on_resolution_failure=False)
        if str(target).startswith("runner_plugins."):
            with suppress(ImportError, UserError):
                import_module(target.rpartition(".")[0])
    # A collection in the job would touch, and so copy, every page of these modules.
    if not gc.get_freeze_count():
        gc.freeze()


def _redirect_output(path: Path) -> None:
    with path.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
