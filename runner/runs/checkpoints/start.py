"""Apply the decision of where to start to a run directory.

A rewind is a start at a position that the options name. It moves later work aside, once.
"""

import logging
from typing import Any

import attrs

from runner.config.settings import ResumeSettings, Settings
from runner.errors import UserError
from runner.runs.checkpoints import files
from runner.runs.checkpoints.decision import StartPoint, decide, final_epoch
from runner.runs.directory import RunDirectory

log = logging.getLogger(__name__)
# In a rewind's archive: the checkpoint that it starts from.
_START_FILE = "start.ckpt"


def for_evaluation(run: RunDirectory, settings: Settings, resume: ResumeSettings) -> StartPoint:
    """Choose the weights to evaluate, and log the choice."""
    start = _decide(run, settings, resume, training=False)
    log.info("Using the weights of %s%s", start, ignoring(start))
    return start


def for_training(run: RunDirectory, settings: Settings, batches_per_epoch: int) -> StartPoint:
    """Return where training goes on, after any rewind. Safe to repeat, and to kill at any point."""
    resume = settings.resume
    if run.rewind_is_due(resume):
        start = _checked_rewind(run, settings, batches_per_epoch)
        _record_rewind(run, start, resume)

    state = run.state()
    if state is None or not state.rewind:
        return _decide(run, settings, resume, training=True)

    rewind = state.rewind
    if not rewind["moved"]:
        _archive_later_work(run, rewind)
    has_trained_since = any(
        saved.rewinds == rewind["count"] for saved in files.scan(run.checkpoints)
    )
    if has_trained_since:
        # The options have had their effect, so the run goes on as any other does.
        last_epoch = final_epoch(resume, settings.max_epochs)
        settings = attrs.evolve(settings, trainer={"max_epochs": last_epoch})
        return _decide(run, settings, ResumeSettings(), training=True)
    return _recorded_start(run, rewind)


def check_unused(run: RunDirectory, settings: Settings) -> None:
    """Check the options of a finished run: `resume.load_epoch` does nothing, but must exist."""
    start = _decide(run, settings, settings.resume, training=True)
    log.info("Nothing to train%s", ignoring(start))


def ignoring(start: StartPoint) -> str:
    """Name the options that played no part, as the end of a log line."""
    if not start.ignored:
        return ""
    return f" (ignoring {', '.join(start.ignored)})"


def _checked_rewind(run: RunDirectory, settings: Settings, batches_per_epoch: int) -> StartPoint:
    """Decide where a rewind starts, and refuse a position that the training does not have."""
    resume = settings.resume
    if resume.start_batch and resume.start_batch >= batches_per_epoch:
        raise UserError(
            f"resume.start_batch={resume.start_batch}: an epoch has {batches_per_epoch} "
            "batches, counted from 0. Choose one of them."
        )

    start = _decide(run, settings, resume, training=True)
    last_epoch = final_epoch(resume, settings.max_epochs)
    follows_last_epoch = (
        start.source == "own"
        and start.checkpoint is not None
        and start.checkpoint.epoch == last_epoch
    )
    if start.epoch > last_epoch and not follows_last_epoch and files.scan(run.checkpoints):
        raise UserError(
            f"resume.start_epoch={start.epoch}: that is after the last epoch, {last_epoch}, so "
            "nothing would train. Choose an earlier one."
        )
    return start


def _record_rewind(run: RunDirectory, start: StartPoint, resume: ResumeSettings) -> None:
    """Write the rewind to run.json before anything moves, so that a restart can finish it."""
    archive = run.next_archive()
    archive.mkdir(parents=True)
    if start.checkpoint is not None:
        # The source may be among the checkpoints that are about to move.
        files.link(start.checkpoint.path, archive / _START_FILE)
    rewind = {
        "options": resume.rewind,
        "count": run.rewinds() + 1,
        "archive": archive.relative_to(run.path).as_posix(),
        "moved": False,
        "source": start.source,
        "epoch": start.epoch,
        "batch": start.batch,
        "ignored": start.ignored,
    }
    run.update(rewind=rewind, shareable=False)


def _archive_later_work(run: RunDirectory, rewind: dict[str, Any]) -> None:
    position = (rewind["epoch"], rewind["batch"])
    later = [saved.path for saved in files.scan(run.checkpoints) if saved.next > position]
    run.archive([*run.products(), *later], run.path / rewind["archive"])
    run.update(rewind={**rewind, "moved": True}, packed=None)


def _recorded_start(run: RunDirectory, rewind: dict[str, Any]) -> StartPoint:
    checkpoint = None
    path = run.path / rewind["archive"] / _START_FILE
    if path.exists():
        checkpoint = attrs.evolve(files.inspect(path), stopped=False)
    ignored = tuple(rewind["ignored"])
    return StartPoint(rewind["source"], checkpoint, rewind["epoch"], rewind["batch"], ignored)


def _decide(
    run: RunDirectory, settings: Settings, resume: ResumeSettings, *, training: bool
) -> StartPoint:
    on_disk = files.scan(run.checkpoints)
    load = None
    if resume.load:
        load = files.inspect_named(resume.load)
    return decide(
        training=training,
        resume=resume,
        max_epochs=settings.max_epochs,
        on_disk=on_disk,
        load=load,
        has_weights=settings.weights is not None,
    )
