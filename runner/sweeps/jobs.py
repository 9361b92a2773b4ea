"""A job as the sweep sees it: its command, its directory, and how it ended."""

import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal

import attrs
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from runner.config.settings import check, resolved
from runner.errors import UserError
from runner.hydra_app.compose import PRIMARY
from runner.pipeline.tasks import execute, finished_result, record_failure
from runner.runs import fingerprint as fp
from runner.runs.directory import RunDirectory, directory_for

_OF_THE_SWEEP = re.compile(r"[+~]*hydra[./](launcher|sweeper|sweep|mode)\b")
ONE_DIRECTORY = "run: it names one directory, so it can't serve a sweep. Set output_root instead."


@attrs.frozen
class Task:
    """Hydra's task function. `flags` are those that choose the config, such as `--config-dir`."""

    flags: Sequence[str]

    def command(self, overrides: Sequence[str]) -> str:
        """The line that repeats a job as a single run."""
        own = [override for override in overrides if not _OF_THE_SWEEP.match(override)]
        return shlex.join([PRIMARY, *self.flags, *own])

    def __call__(self, config: DictConfig) -> float | None:
        """Returns the validation score, for sweepers that search by it."""
        given = HydraConfig.get().overrides
        result = execute(config, self.command([*given.task, *given.hydra]))
        score: float | None = result.get("optimized", {}).get("val_score")
        return score


@attrs.define(kw_only=True)
class Job:
    """`skipped` is finished by an earlier command. `baseline` names the float model it needs."""

    overrides: list[str]
    command: str
    root: Path
    directory: Path
    trains: bool = True
    baseline: str = ""
    status: Literal["due", "skipped", "finished", "failed"] = "due"
    error: Exception | None = None

    def record(self) -> None:
        """Put the failure into the job's directory, which a dead process could not."""
        with suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
            entry = f"[{__name__}][ERROR] {self.error}\n".encode(errors="replace")
            with (self.directory / "runner.log").open("ab+") as file:
                file.seek(max(file.tell() - len(entry), 0))
                if file.read() != entry:
                    file.write(f"[{datetime.now():%F %T}]".encode() + entry)
        if self.trains:
            record_failure(RunDirectory(self.directory), str(self.error), self.command)


def prepare(loader: ConfigLoader, sweep: DictConfig, task: Task, overrides: list[str]) -> Job:
    """Compose and check a job, and see whether it is finished. This does not import torch."""
    root = Path(sweep.hydra.sweep.dir)
    command = task.command([*overrides, *sweep.hydra.overrides.hydra])
    # A config that can't be read has no fingerprint, so its failure is filed by its command.
    aside = root / f"invalid-{fp.fingerprint({'command': command})}"
    job = Job(overrides=overrides, command=command, root=root, directory=aside)
    try:
        settings = check(resolved(loader.load_sweep_config(sweep, overrides)))
        if settings.run:
            raise UserError(ONE_DIRECTORY)
        if settings.task == "report":
            raise UserError("task: report is no job of a sweep. Every sweep ends with one.")
        job.root, job.directory = Path(settings.output_root), directory_for(settings)
        job.trains = settings.task == "train"
        job.baseline = fp.fingerprint(fp.of_training(fp.identity(settings)))
        if job.trains and finished_result(settings, RunDirectory(job.directory)):
            job.status = "skipped"
    except (UserError, OmegaConfBaseException, OSError) as error:
        job.status, job.error = "failed", UserError(str(error))
    if job.directory != aside and not (aside / "run.json").exists():
        shutil.rmtree(aside, ignore_errors=True)
    return job
