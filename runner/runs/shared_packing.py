"""Take the packed file from a run that differs only in its exporters."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from runner.runs import digests
from runner.runs import fingerprint as fp
from runner.runs.baselines import runs_with_same_training
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.runs.directory import RunDirectory, RunState
from runner.runs.inputs import tracker
from runner.system import file_watch
from runner.system.atomic import atomic_files

log = logging.getLogger(__name__)


def take_packed(run: RunDirectory, output_root: Path, checkpoint: CheckpointInfo | None) -> None:
    """Copy another run's packed file and search, if they are what this run would make.

    `checkpoint` holds this run's float model.
    """
    state = run.state()
    if state is None or state.packed or state.fresh or not state.shareable:
        return
    inputs = tracker.current()
    for donor in runs_with_same_training(run, output_root):
        # A donor may archive its files at any moment.
        with file_watch.paused(), suppress(FileNotFoundError, shutil.Error):
            theirs = donor.state(strict=False)
            if theirs is None or not _packs_alike(theirs, state):
                continue
            stored = tracker.stored_record(donor, inputs.settings)
            if stored is None or inputs.changes(stored.whole()):
                continue
            if not _has_checkpoint(donor, checkpoint):
                continue
            _copy(donor, theirs, run)
            inputs.inherit(stored.whole())
            run.update(packed=theirs.packed, packed_notes=theirs.packed_notes)
            log.info("Taking the packed model from %s", donor.path)
            return


def _packs_alike(theirs: RunState, ours: RunState) -> bool:
    if not (theirs.packed and theirs.shareable):
        return False
    # The same command under another name asks for its own compression.
    if not fp.differences(theirs.identity, ours.identity):
        return False
    return not fp.differences(fp.of_packing(theirs.identity), fp.of_packing(ours.identity))


def _has_checkpoint(donor: RunDirectory, checkpoint: CheckpointInfo | None) -> bool:
    if checkpoint is None:
        return True
    theirs = donor.checkpoints / checkpoint.path.name
    return digests.of_file(theirs) == digests.of_file(checkpoint.path)


def _copy(donor: RunDirectory, theirs: RunState, run: RunDirectory) -> None:
    """Raise FileNotFoundError if the donor has no whole packed file."""
    with atomic_files(run.path, last=run.packed.name) as staging:
        copied = RunDirectory(staging)
        if donor.search.exists():
            shutil.copytree(donor.search, copied.search, ignore=shutil.ignore_patterns(".*"))
        shutil.copyfile(donor.packed, copied.packed)
        if digests.of_file(copied.packed) != theirs.packed:
            raise FileNotFoundError(donor.packed)
