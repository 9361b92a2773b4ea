"""Do what each value of `task` asks for. A finished run is answered without importing torch."""

import logging
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import attrs
from omegaconf import DictConfig

from runner.config.settings import Node, Settings, check, resolved
from runner.console import FILE_ONLY, print_message
from runner.errors import UserError
from runner.pipeline.built_in import is_built_in_data, is_built_in_model
from runner.report import run_table
from runner.runs import digests, finished, json_files, result_file
from runner.runs import fingerprint as fp
from runner.runs.contention import at_work
from runner.runs.directory import RunDirectory
from runner.runs.inputs.record import summary
from runner.runs.locating import directory_for
from runner.runs.result import Failure, Invocation, Note, Result

log = logging.getLogger(__name__)


def execute(config: DictConfig, invocation: Invocation) -> Result | None:
    """Do a job's task and print its outcome. Only `task=train` has a result."""
    values = resolved(config)
    settings = check(values)
    if settings.fresh and settings.task != "train":
        raise UserError(
            f"fresh=true starts a run's work again, and task={settings.task} does none of that "
            "work. Leave fresh out, or use task=train."
        )
    run = RunDirectory(directory_for(settings))
    if settings.task == "plan":
        _plan(settings, run)
        return None
    if settings.task == "report":
        _report(Path(settings.output_root))
        return None

    with ExitStack() as stack:
        stack.enter_context(run.locked())
        # A run in a directory of the user's choice leaves nothing in `output_root`.
        if not settings.run:
            stack.enter_context(at_work(Path(settings.output_root)))
        if settings.task != "train":
            _use_model(config, settings, run)
            return None
        result = _reused_result(values, settings, run) or _train(config, settings, run, invocation)
        run_table.show_result(result, run.path)
        return result


def record_failure(run: RunDirectory, error: str, invocation: Invocation) -> None:
    """Write a failure as the result. It never replaces a finished or a newer release's one."""
    # A full disk must not hide the failure's own cause.
    with suppress(OSError, json_files.NewerFormatError):
        if not result_file.finished(run.result):
            result_file.write(run.result, Failure(error, invocation))


def _reused_result(config: Node, settings: Settings, run: RunDirectory) -> Result | None:
    result = finished.finished_result(settings, run)
    if result is None:
        return None
    if not run.is_read_only():
        run.repair_config(config)
    if settings.resume.load_epoch and not settings.resume.rewind:
        from runner.runs.checkpoints.start import check_unused

        check_unused(run, settings)
    log.info("This run is finished; these are its results.")
    return result


def _train(
    config: DictConfig, settings: Settings, run: RunDirectory, invocation: Invocation
) -> Result:
    damage = []
    if not settings.fresh:
        damage = finished.damage(run)
    if run.is_read_only():
        reasons = damage + finished.changed_inputs(settings, run)
        raise UserError(
            f"{run.path} is read-only, and there is work to do in it: "
            f"{summary(reasons) or 'this command has no finished result there'}. "
            "Copy it to a place that can be written, or choose another output_root."
        )
    if damage:
        log.warning("This run is not finished: %s. That is made again.", summary(damage))

    from runner.pipeline.job import Runner

    if not result_file.finished(run.result):
        run.result.unlink(missing_ok=True)
    try:
        result = attrs.evolve(Runner(config)._run_all(), invocation=invocation)
        result = _with_note_of_changes(result, settings, run)
        result_file.write(run.result, result)
    except UserError as error:
        # Once a run has begun, no result would read as "under way". A refused one leaves no trace.
        state = run.state(strict=False)
        if state and state.is_of(fp.identity(settings)):
            record_failure(run, str(error), invocation)
        raise
    except Exception as error:
        log.exception("The run failed", extra=FILE_ONLY)
        record_failure(run, f"{type(error).__name__}: {error}", invocation)
        raise
    return result


def _with_note_of_changes(result: Result, settings: Settings, run: RunDirectory) -> Result:
    changes = finished.changed_inputs(settings, run)
    changes += finished.changed_named_files(settings, run, digests.Snapshot())
    if not changes:
        return result
    note = Note(
        f"While this run was working, {summary(changes)}. Its figures may mix old and new; "
        "repeat the command for ones that don't."
    )
    return attrs.evolve(result, notes=[note, *result.notes])


def _report(root: Path) -> None:
    from runner.report.sweep_table import show_report

    if not root.is_dir():
        raise UserError(f'output_root: "{root}" is not a folder. Name the one that holds the runs.')
    show_report(root)


def _plan(settings: Settings, run: RunDirectory) -> None:
    from runner.pipeline.context import Context
    from runner.workload.origin import original_bytes

    context = Context(settings, run)
    plan = context.plan
    inexact_layers = context.inexact_layers
    if context.search_config:
        context.search_config.announce()
    run_table.show_plan(plan.modules, plan.bytes, original_bytes(context.probe_model))
    run_table.show_inexact(inexact_layers)
    run_table.show_without_kernel(context.layers_without_kernel)


def _use_model(config: DictConfig, settings: Settings, run: RunDirectory) -> None:
    """Do one of the tasks that work on a run's model."""
    task = settings.task
    if run.is_read_only() and task == "export":
        raise UserError(f"task=export writes into {run.path}, which is read-only. Use a copy.")
    writes_answers = task == "predict" or (task == "generate" and settings.predict.input)
    if run.is_read_only() and writes_answers and not settings.predict.output:
        raise UserError(f"{run.path} is read-only. Name another place with predict.output=FILE.")
    if not _needs_only_the_folder(settings, run):
        _warn_of_changed_inputs(settings, run)

    from runner.pipeline.job import Runner

    job = Runner(config)
    if task == "predict":
        job.predict()
    elif task == "generate":
        job._generate()
    elif task == "export":
        job.export()
    elif task == "eval":
        metrics = job.test()
        run_table.show_metrics(metrics)
        _write_output(run, "eval.json", metrics)
    else:
        report = job.benchmark()
        run_table.show_benchmark(report)
        _write_output(run, "benchmark.json", report)


def _needs_only_the_folder(settings: Settings, run: RunDirectory) -> bool:
    if not run.model_info.exists():  # It has kept no files, so its tokenizer is from `model.name`.
        return False
    predicts_new_inputs = settings.task == "predict" and bool(settings.predict.input)
    has_own_inputs = predicts_new_inputs or settings.task == "generate"
    is_built_in = is_built_in_model(settings.model) and is_built_in_data(settings.data)
    return has_own_inputs and is_built_in


def _warn_of_changed_inputs(settings: Settings, run: RunDirectory) -> None:
    changes = finished.changed_inputs(settings, run)
    changes += finished.changed_named_files(settings, run, digests.snapshot())
    if changes:
        log.warning("This run's model was made from other inputs: %s.", summary(changes))


def _write_output(run: RunDirectory, name: str, content: dict[str, Any]) -> None:
    path = run.path / name
    if run.is_read_only():
        log.info("%s is not written, because its directory is read-only.", path)
        return
    json_files.write(path, content)
    print_message(f"File: {path}")
