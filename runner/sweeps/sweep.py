"""Do what every sweeper does with its jobs: skip the finished, launch the rest, sum them up."""

import logging
from collections.abc import Sequence
from pathlib import Path

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from runner.console import print_error
from runner.console.progress import track
from runner.errors import UserError
from runner.hydra_app.batch_loader import BatchLoader
from runner.report import sweep_table
from runner.report.write import write_report
from runner.runs.digests import one_snapshot
from runner.runs.result import Result
from runner.sweeps.jobs import Job, Task, prepare

log = logging.getLogger(__name__)


class Sweep:
    """The jobs of one command. A sweeper calls `prepare` and `run` in turns, then `finish`."""

    def __init__(self, context: HydraContext, task: Task, config: DictConfig) -> None:
        folders = OmegaConf.to_container(config.hydra.sweep)
        if folders != {"dir": "${output_root}", "subdir": "${run_directory:name}"}:
            raise UserError(
                "hydra.sweep: a job's directory is named after its config, so that it is found "
                "again. Set output_root and name instead."
            )
        self.context = context
        self.task = task
        self.config = config
        self.jobs: list[Job] = []
        self._launcher = Plugins.instance().instantiate_launcher(context, task, config)
        self._launched = 0

    def prepare(self, batch: Sequence[list[str]]) -> list[Job]:
        """Make a job of each list of overrides. One whose config is wrong is already failed."""
        loader = BatchLoader(self.context.config_loader.get_search_path())
        with one_snapshot():
            return [
                prepare(loader, self.config, self.task, overrides)
                for overrides in track(batch, "Checking the jobs")
            ]

    def run(self, jobs: Sequence[Job]) -> None:
        """Launch the jobs that are due, and leave each job finished, skipped or failed."""
        self.jobs += jobs
        for job in jobs:
            if job.status == "failed":
                log.error("%s\n%s", job.invocation.command, job.error)
                job.save_failure()

        # Jobs that differ only in what can't change a result are one run: the first does it.
        twins: dict[Path | str, list[Job]] = {}
        for job in jobs:
            if job.status == "due":
                same_work = job.directory if job.trains else job.invocation.command
                twins.setdefault(same_work, []).append(job)
        self._launch([first for first, *_ in twins.values()])

        for first, *others in twins.values():
            for job in others:
                job.status = first.status
                job.error = first.error
                job.directory = first.directory

    def _launch(self, jobs: list[Job]) -> None:
        if not jobs:
            return
        jobs = _baselines_first(jobs)
        returns = self._launcher.launch([job.overrides for job in jobs], self._launched)
        self._launched += len(jobs)
        for job, returned in zip(jobs, returns, strict=True):
            _take_outcome(job, returned)

    def finish(self) -> int:
        """Write the report, print the table and the failures, and return the exit code."""
        roots = dict.fromkeys(job.root for job in self.jobs if job.trains)
        results = {}
        for root in roots:
            for run in write_report(root):
                results[root / run.folder] = run.result
        sweep_table.show_runs(self._listed(results))
        for root in roots:
            sweep_table.show_report_files(root)

        failed = [job for job in self.jobs if job.status == "failed"]
        if not failed:
            return 0
        count = f"{len(failed)} of {len(self.jobs)} jobs"
        print_error(f"\n{count} failed. The same command tries again.")
        for job in failed:
            sweep_table.show_failure(job.invocation.command, str(job.error), job.directory)
        if all(isinstance(job.error, UserError) for job in failed):
            return 2
        return 1

    def _listed(self, results: dict[Path, Result | None]) -> list[sweep_table.ListedRun]:
        """Label each job by the overrides that set it apart. `results` are by directory."""
        if not self.jobs:
            return []
        shared = set.intersection(*(set(job.overrides) for job in self.jobs))
        listed = []
        for job in self.jobs:
            own = [override for override in job.overrides if override not in shared]
            label = " ".join(own) or job.directory.name
            result = None
            if job.trains and not job.error:
                result = results.get(job.directory)
            listed.append(sweep_table.ListedRun(label, job.status, result))
        return listed


def _baselines_first(jobs: list[Job]) -> list[Job]:
    """Put one job of each float model first, so that parallel workers train rather than wait."""
    trainers: dict[str, Job] = {}
    followers = []
    for job in jobs:
        if job.baseline in trainers:
            followers.append(job)
        else:
            trainers[job.baseline] = job
    return [*trainers.values(), *followers]


def _take_outcome(job: Job, returned: JobReturn) -> None:
    # A file that the config names may have changed since the job was checked.
    if returned.hydra_cfg and returned.hydra_cfg.hydra.runtime.output_dir:
        job.directory = job.root / returned.hydra_cfg.hydra.runtime.output_dir
    if returned.status == JobStatus.COMPLETED:
        job.status = "finished"
    else:
        job.fail(returned._return_value)
        job.save_failure()
