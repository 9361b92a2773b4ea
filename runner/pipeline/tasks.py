"""What each value of `task` does. A finished run is answered without importing torch."""

import logging
from contextlib import nullcontext, suppress
from pathlib import Path

from omegaconf import DictConfig

from runner.config.settings import Settings, check, resolved
from runner.console import FILE_ONLY
from runner.errors import UserError
from runner.report import run_table
from runner.runs import fingerprint as fp
from runner.runs import results
from runner.runs.contention import NOTE, at_work, others_at_work
from runner.runs.directory import RunDirectory, directory_for
from runner.runs.results import Result

log = logging.getLogger(__name__)


def execute(config: DictConfig, command: str) -> Result:
    """Do a job's task and print its outcome. `command` is the line that repeats the job."""
    settings = check(resolved(config))
    run = RunDirectory(directory_for(settings))
    if settings.task == "plan":
        return _plan(settings, run)
    if settings.task == "report":
        return _report(Path(settings.output_root))
    # A run in a directory of the user's choice leaves nothing in `output_root`.
    with run.locked(), nullcontext() if settings.run else at_work(Path(settings.output_root)):
        if settings.task == "train":
            result = finished_result(settings, run)
            if result and settings.resume.load_epoch and not settings.resume.rewind:
                from runner.runs.checkpoints.start import check_unused

                check_unused(run, settings)
            if result:
                log.info("This run is finished; these are its results.")
            result = result or _train(config, settings, run, command)
            run_table.show_result(result, run.path)
            return result
        return _use(config, settings, run)


def finished_result(settings: Settings, run: RunDirectory) -> Result | None:
    """The run's result, if it is finished, made from these settings, and has its files."""
    state, result = run.state(), results.finished(run.result)
    if state is None or result is None or run.rewind_is_due(settings.resume):
        return None
    if state.rewind and not state.rewind["moved"]:
        return None
    exported = (result.get("export") or {}).get("file")
    whole = run.packed_is_whole() and (not exported or (run.path / exported).exists())
    return result if whole and not fp.differences(state.identity, fp.identity(settings)) else None


def record_failure(run: RunDirectory, error: str, command: str) -> None:
    """A failure never replaces a finished result, and a full disk must not hide its cause."""
    if not results.finished(run.result):
        with suppress(OSError):
            results.write(run.result, {"status": "failed", "error": error, "command": command})


def _train(config: DictConfig, settings: Settings, run: RunDirectory, command: str) -> Result:
    from runner.pipeline.job import Runner

    if not results.finished(run.result):
        run.result.unlink(missing_ok=True)
    try:
        content = Runner(config)._run_all()
        return results.write(run.result, {"status": "finished", **content, "command": command})
    except UserError as error:
        # Once a run has begun, no result would read as "under way". A refused one leaves no trace.
        state = run.state(strict=False)
        if state and not fp.differences(state.identity, fp.identity(settings)):
            record_failure(run, str(error), command)
        raise
    except Exception as error:
        log.exception("The run failed", extra=FILE_ONLY)
        record_failure(run, f"{type(error).__name__}: {error}", command)
        raise


def _report(root: Path) -> Result:
    from runner.report import sweep_table
    from runner.report.write import write_report

    if not root.is_dir():
        raise UserError(f'output_root: "{root}" is not a folder. Name the one that holds the runs.')
    sweep_table.show_runs([(sweep_table.label(run), run.status, run) for run in write_report(root)])
    sweep_table.show_files(root)
    return {}


def _plan(settings: Settings, run: RunDirectory) -> Result:
    from runner.compression.format.file import float_bytes
    from runner.pipeline.context import Context

    context = Context(settings, run)
    run_table.show_plan(
        context.plan.modules, context.plan.bytes, float_bytes(context.workload.blank())
    )
    return {}


def _use(config: DictConfig, settings: Settings, run: RunDirectory) -> Result:
    from runner.pipeline.job import Runner

    job, task = Runner(config), settings.task
    if task == "predict":
        job.predict()
        return {}
    if task == "export":
        job.export()
        return {}
    if task == "eval":
        report: Result = job.test()
        run_table.show_metrics(report)
    else:
        root = Path(settings.output_root)
        contended = others_at_work(root)
        report = job.benchmark()
        if contended or others_at_work(root):
            report["notes"].append(NOTE)
        run_table.show_benchmark(report)
    print(f"File: {run.path / f'{task}.json'}")
    return results.write(run.path / f"{task}.json", report)
