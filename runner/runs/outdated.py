"""Archive a run's work when its inputs have changed, and bring it back when they are as before."""

import logging
import secrets
import shutil
from pathlib import Path

import attrs

from runner.runs import fingerprint as fp
from runner.runs.directory import RunDirectory, RunState
from runner.runs.inputs import record
from runner.runs.inputs.record import InputRecord, Inputs
from runner.runs.inputs.tracker import InputTracker
from runner.system.atomic import write_text

log = logging.getLogger(__name__)
# It says why a whole run was archived, and marks the archives that can be brought back.
_CHANGES = "changes.txt"
# Its name once `fresh=true` has ruled that out.
_RETIRED = "changes.retired.txt"


def has_outdated_work(run: RunDirectory) -> bool:
    return any(any(run.path.glob(f"archive/*/{name}")) for name in (_CHANGES, _RETIRED))


def start_fresh(run: RunDirectory, identity: fp.Identity) -> None:
    """Archive all work, and mark the run as one that takes nothing from other runs."""
    for archived in _outdated_archives(run):
        (archived.path / _CHANGES).replace(archived.path / _RETIRED)
    _archive_all(run, record.read(run.inputs))
    run.save_state(RunState(identity=identity, fresh=secrets.token_hex(6)))


def keep_valid_work(run: RunDirectory, stored: InputRecord, inputs: InputTracker) -> InputRecord:
    """Archive what was made from other inputs than today's. Return the record of what is left."""
    changes = inputs.changes(stored.float_model)
    if changes:
        start_again(run, stored, changes)
        stored = _bring_back(run, inputs)

    changes = inputs.changes(stored.compression)
    if changes:
        log.info("Compressing and measuring again: %s.", record.summary(changes))
        run.archive(run.products(), run.next_archive())
        run.update(packed=None)
        stored = attrs.evolve(stored, compression=Inputs())
    return stored


def start_again(run: RunDirectory, stored: InputRecord | None, changes: list[str]) -> None:
    """Archive all work with the reason, and leave the run as if it had never begun."""
    state = run.state()
    assert state is not None
    log.info("The earlier work does not count: %s.", record.summary(changes))
    folder = _archive_all(run, stored)
    if folder.exists():
        write_text(folder / _CHANGES, "".join(f"{change}\n" for change in changes))
    run.save_state(RunState(identity=state.identity, earlier=state.earlier, fresh=state.fresh))


def _work(run: RunDirectory) -> list[Path]:
    """List all that a run has made. The result comes first, so that a kill leaves none behind."""
    return [*run.products(), run.checkpoints, run.metrics, run.trackers, run.path / "tensorboard"]


def _archive_all(run: RunDirectory, stored: InputRecord | None) -> Path:
    folder = run.next_archive()
    run.archive(_work(run), folder)
    if folder.exists():
        archived = RunDirectory(folder)
        if run.state_file.exists():
            shutil.copyfile(run.state_file, archived.state_file)
        if stored is not None:
            record.write(archived.inputs, stored)
    _replace_record(run, InputRecord())
    return folder


def _replace_record(run: RunDirectory, new: InputRecord) -> None:
    for part in record.PARTS:
        run.journal(part).unlink(missing_ok=True)
    record.write(run.inputs, new)


def _outdated_archives(run: RunDirectory) -> list[RunDirectory]:
    """List the archives that a change of inputs led to, the newest first."""
    marks = sorted(run.path.glob(f"archive/*/{_CHANGES}"), key=lambda path: path.stat().st_mtime_ns)
    return [RunDirectory(mark.parent) for mark in reversed(marks)]


def _bring_back(run: RunDirectory, inputs: InputTracker) -> InputRecord:
    """Move archived work back into the empty run, if some was made from today's inputs."""
    current = run.state()
    assert current is not None
    for archived in _outdated_archives(run):
        state = archived.state(strict=False)
        stored = record.read(archived.inputs)
        if state is None or stored is None or fp.differences(state.identity, current.identity):
            continue
        if inputs.changes(stored.float_model):
            continue

        log.info("The inputs are those of %s again, so that work is brought back.", archived.path)
        _replace_record(run, stored)
        run.save_state(state)
        for path in reversed(_work(archived)):
            if path.exists():
                path.replace(run.path / path.name)
        shutil.rmtree(archived.path)
        return stored
    return InputRecord()
