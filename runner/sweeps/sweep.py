"""What every sweeper does with its jobs: skip the finished, launch the rest, sum them up."""

import logging
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from runner.console.progress import track
from runner.errors import UserError
from runner.hydra_app.batch_loader import BatchLoader
from runner.report import sweep_table
from runner.report.write import write_report
from runner.sweeps.jobs import Job, Task, prepare

log = logging.getLogger(__name__)


class Sweep:
    def __init__(self, context: HydraContext, task: Task, config: DictConfig) -> None:
        folders = OmegaConf.to_container(config.hydra.sweep)
        if folders != {"dir": "${output_root}", "subdir": "${run_directory:name}"}:
            raise UserError(
                "hydra.sweep: a job's directory is named after its config, so that it is found "
                "again. Set output_root and name instead."
            )
        self.context, self.task, self.config = context, task, config
        self.jobs: list[Job] = []
        self._launcher = Plugins.instance().instantiate_launcher(context, task, config)
        self._launched = 0

    def prepare(self, batch: Sequence[list[str]]) -> list[Job]:
        loader = BatchLoader(self.context.config_loader.get_search_path())
        return [
            prepare(loader, self.config, self.task, overrides)
            for overrides in track(batch, "Checking the jobs")
        ]

    def run(self, jobs: Sequence[Job]) -> None:
        """Leaves each job finished, skipped or failed."""
        self.jobs += jobs
        # Jobs that differ only in what can't change a result are one run.
        first: dict[object, Job] = {}
        for job in jobs:
            if job.status == "failed":
                log.error("%s\n%s", job.command, job.error)
                job.record()
            elif job.status == "due":
                first.setdefault(job.directory if job.trains else job.command, job)
        if due := _baselines_first(list(first.values())):
            returns = self._launcher.launch([job.overrides for job in due], self._launched)
            self._launched += len(due)
            for job, returned in zip(due, returns, strict=True):
                _settle(job, returned)
        for job in jobs:
            if job.status == "due":
                twin = first[job.directory if job.trains else job.command]
                job.status, job.error, job.directory = twin.status, twin.error, twin.directory

    def finish(self) -> int:
        """Print the table and the failures, write the report, and return the exit code."""
        roots = dict.fromkeys(job.root for job in self.jobs if job.trains)
        runs = {root / run.folder: run for root in roots for run in write_report(root)}
        shared = set.intersection(*(set(job.overrides) for job in self.jobs)) if self.jobs else ()
        sweep_table.show_runs(
            [
                (
                    " ".join(o for o in job.overrides if o not in shared) or job.directory.name,
                    job.status,
                    runs.get(job.directory) if job.trains and not job.error else None,
                )
                for job in self.jobs
            ]
        )
        for root in roots:
            sweep_table.show_files(root)
        failed = [job for job in self.jobs if job.status == "failed"]
        if not failed:
            return 0
        count = f"{len(failed)} of {len(self.jobs)} jobs"
        print(f"\n{count} failed. The same command tries again.", file=sys.stderr)
        for job in failed:
            sweep_table.show_failure(job.command, str(job.error), job.directory)
        return 2 if all(isinstance(job.error, UserError) for job in failed) else 1


def _baselines_first(jobs: list[Job]) -> list[Job]:
    """One job of each float model first: parallel workers then train rather than wait."""
    seen: Counter[str] = Counter()

    def turn(job: Job) -> bool:
        seen[job.baseline] += 1
        return seen[job.baseline] > 1

    return sorted(jobs, key=turn)


def _settle(job: Job, returned: JobReturn) -> None:
    # A file that the config names may have changed since the job was checked.
    if returned.hydra_cfg and (used := returned.hydra_cfg.hydra.runtime.output_dir):
        job.directory = job.root / Path(used).name
    if returned.status == JobStatus.COMPLETED:
        job.status = "finished"
    else:
        job.status, job.error = "failed", returned._return_value
        job.record()
