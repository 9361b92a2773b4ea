"""Applying the decision to a run directory. A rewind moves later work aside, once."""

import logging

import attrs

from runner.config.settings import ResumeSettings, Settings
from runner.errors import UserError
from runner.runs.checkpoints import files
from runner.runs.checkpoints.decision import StartPoint, decide, final_epoch
from runner.runs.directory import RunDirectory

log = logging.getLogger(__name__)


def for_evaluation(run: RunDirectory, settings: Settings, resume: ResumeSettings) -> StartPoint:
    start = _decide(run, settings, resume, training=False)
    log.info("Using the weights of %s%s", start, ignoring(start))
    return start


def for_training(run: RunDirectory, settings: Settings, batches_per_epoch: int) -> StartPoint:
    """Where training goes on. Safe to repeat, and to kill at any point."""
    resume = settings.resume
    if run.rewind_is_due(resume):
        if (resume.start_batch or 0) >= max(batches_per_epoch, 1):
            raise UserError(
                f"resume.start_batch={resume.start_batch}: an epoch has {batches_per_epoch} "
                "batches, counted from 0. Choose one of them."
            )
        start = _decide(run, settings, resume, training=True)
        last = final_epoch(resume, settings.max_epochs)
        at_end = start.source == "own" and start.checkpoint and start.checkpoint.epoch == last
        if start.epoch > last and not at_end and files.scan(run.checkpoints):
            raise UserError(
                f"resume.start_epoch={start.epoch}: that is after the last epoch, {last}, so "
                "nothing would train. Choose an earlier one."
            )
        _record_rewind(run, start, resume)
    state = run.state()
    if not (state and state.rewind):
        return _decide(run, settings, resume, training=True)

    rewind = state.rewind
    archive, position = run.path / rewind["archive"], (rewind["epoch"], rewind["batch"])
    if not rewind["moved"]:
        later = [saved.path for saved in files.scan(run.checkpoints) if saved.next > position]
        run.archive([*run.products(), *later], archive)
        run.update(rewind={**rewind, "moved": True}, packed=None)
    if any(saved.rewinds == rewind["count"] for saved in files.scan(run.checkpoints)):
        settings = attrs.evolve(
            settings, trainer={"max_epochs": max(settings.max_epochs, resume.load_epoch or 0)}
        )
        return _decide(run, settings, ResumeSettings(), training=True)
    source = files.inspect(archive / "start.ckpt") if (archive / "start.ckpt").exists() else None
    source = source and attrs.evolve(source, stopped=False)
    return StartPoint(rewind["source"], source, *position, tuple(rewind["ignored"]))


def check_unused(run: RunDirectory, settings: Settings) -> None:
    """On a finished run `resume.load_epoch` does nothing, but its epoch must exist."""
    log.info("Nothing to train%s", ignoring(_decide(run, settings, settings.resume, training=True)))


def ignoring(start: StartPoint) -> str:
    return f" (ignoring {', '.join(start.ignored)})" if start.ignored else ""


def _record_rewind(run: RunDirectory, start: StartPoint, resume: ResumeSettings) -> None:
    archive = run.next_archive()
    archive.mkdir(parents=True)
    if start.checkpoint:
        # The source may be among the checkpoints that are about to move.
        files.link(start.checkpoint.path, archive / "start.ckpt")
    rewind = {
        "options": resume.rewind,
        "count": run.rewinds() + 1,
        "archive": archive.relative_to(run.path).as_posix(),
        "moved": False,
        **{key: getattr(start, key) for key in ("source", "epoch", "batch", "ignored")},
    }
    run.update(rewind=rewind, shareable=False)


def _decide(
    run: RunDirectory, settings: Settings, resume: ResumeSettings, *, training: bool
) -> StartPoint:
    return decide(
        training=training,
        resume=resume,
        max_epochs=settings.max_epochs,
        on_disk=files.scan(run.checkpoints),
        load=files.inspect_named(resume.load) if resume.load else None,
        has_weights=settings.weights is not None,
    )
