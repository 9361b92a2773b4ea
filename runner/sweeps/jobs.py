"""Describe a job as the sweep sees it: its command, its directory, and how it ended."""

import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal, cast

import attrs
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.settings import check, resolved
from runner.console.text import shell_command
from runner.errors import UserError
from runner.hydra_app.compose import PRIMARY
from runner.pipeline.tasks import execute, record_failure
from runner.runs import fingerprint as fp
from runner.runs.directory import RunDirectory
from runner.runs.finished import finished_result
from runner.runs.locating import directory_for
from runner.runs.recipe_labels import recipe_label
from runner.runs.result import Invocation

_SWEEP_OVERRIDE = re.compile(r"[+~]*hydra[./](launcher|sweeper|sweep|mode|job\.id|job\.num)\b")


@attrs.frozen
class Task:
    """Hydra's task function. `flags` are those that choose the config, such as `--config-dir`."""

    flags: Sequence[str]

    def invocation(self, overrides: Sequence[str]) -> Invocation:
        """Describe a job by the command that repeats it as a single run, and by its recipe."""
        own = [override for override in overrides if not _SWEEP_OVERRIDE.match(override)]
        # Repeating a run must not archive it.
        own = [override for override in own if not override.lstrip("+").startswith("fresh=")]
        command = shell_command([PRIMARY, *self.flags, *own])
        return Invocation(command=command, recipe=recipe_label(own))

    def __call__(self, config: DictConfig) -> float | None:
        """Do the job. Return the validation score, for sweepers that search by it."""
        given = HydraConfig.get().overrides
        overrides = _as_typed(given.task) + _as_typed(given.hydra)
        result = execute(config, self.invocation(overrides))
        if result is None:
            return None
        return result.optimized.val_score


def _as_typed(overrides: object) -> list[str]:
    """Read Hydra's list of overrides without resolving or unescaping the `${...}` in them."""
    return cast(list[str], OmegaConf.to_container(overrides, resolve=False))


@attrs.define(kw_only=True)
class Job:
    """One job of a sweep.

    Attributes:
        root: its `output_root`.
        trains: its task is `train`, so it has a result.
        baseline: the fingerprint of the float model that it needs.
        status: "skipped" means that an earlier command finished it.
    """

    overrides: list[str]
    invocation: Invocation
    root: Path
    directory: Path
    trains: bool = True
    baseline: str = ""
    status: Literal["due", "skipped", "finished", "failed"] = "due"
    error: Exception | None = None

    def fail(self, error: Exception) -> None:
        self.status = "failed"
        self.error = error

    def save_failure(self) -> None:
        """Put the failure into the job's directory, which a dead process could not."""
        with suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
            _log_once(self.directory / "runner.log", f"[{__name__}][ERROR] {self.error}\n")
        if self.trains:
            record_failure(RunDirectory(self.directory), str(self.error), self.invocation)


def _log_once(path: Path, line: str) -> None:
    """Append a line, unless the log ends with it: the worker and the sweep both save a failure."""
    entry = line.encode(errors="replace")
    with path.open("ab+") as file:
        file.seek(max(file.tell() - len(entry), 0))
        if file.read() != entry:
            file.write(f"[{datetime.now():%F %T}]".encode() + entry)


def prepare(loader: ConfigLoader, sweep: DictConfig, task: Task, overrides: list[str]) -> Job:
    """Compose and check a job, and see whether it is finished. This does not import torch."""
    root = Path(sweep.hydra.sweep.dir)
    invocation = task.invocation(overrides + _as_typed(sweep.hydra.overrides.hydra))
    # A config that can't be read has no fingerprint, so its failure is filed by its command.
    if_invalid = root / f"invalid-{fp.fingerprint({'command': invocation.command})}"
    job = Job(overrides=overrides, invocation=invocation, root=root, directory=if_invalid)
    try:
        _locate(job, loader.load_sweep_config(sweep, overrides))
    except (UserError, OmegaConfBaseException, OSError) as error:
        job.fail(UserError(str(error)))

    # The job has a directory of its own, so a failure that was filed by its command is outdated.
    if job.directory != if_invalid and not (if_invalid / "run.json").exists():
        shutil.rmtree(if_invalid, ignore_errors=True)
    return job


def _locate(job: Job, config: DictConfig) -> None:
    """Fill in the job's directory and its float model, and mark it if it is finished."""
    settings = check(resolved(config))
    if settings.run:
        raise UserError(
            "run: it names one directory, so it can't serve a sweep. Set output_root instead."
        )
    if settings.task == "report":
        raise UserError("task: report is no job of a sweep. Every sweep ends with one.")
    job.directory = directory_for(settings)
    job.root = Path(settings.output_root)
    job.trains = settings.task == "train"
    job.baseline = fp.fingerprint(fp.of_training(fp.identity(settings)))
    if job.trains and finished_result(settings, RunDirectory(job.directory)):
        job.status = "skipped"
