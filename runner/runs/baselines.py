"""Share one float model, and its scores, among runs with the same training and the same inputs."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import attrs

from runner.runs import digests, outdated
from runner.runs import fingerprint as fp
from runner.runs.checkpoints import files
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.runs.directory import RunDirectory
from runner.runs.inputs import record, tracker
from runner.runs.inputs.record import InputRecord, Inputs
from runner.runs.inputs.tracker import InputTracker
from runner.system import file_watch, locks
from runner.system.atomic import atomic_path, write_text

log = logging.getLogger(__name__)
Scores = dict[str, Any]


@contextmanager
def shared_training(run: RunDirectory, output_root: Path) -> Iterator[None]:
    """Lock this training config, and reuse checkpoints from any run with the same one.

    That may be a finished training, or the checkpoints of one that died. Either way the run then
    goes on from its own directory, as after any restart. What the block reads counts as an input
    of the float model.
    """
    inputs = tracker.current()
    inputs.enter("float_model")
    state = run.state()
    if state is None or not state.shareable or not _is_inside(run, output_root):
        yield
    else:
        with _listed(run, output_root, state.identity) as donors:
            if state.fresh is None:
                _take_from_first(run, donors, inputs)
            yield
    inputs.enter("compression")


def shared_scores(
    run: RunDirectory,
    output_root: Path,
    checkpoint: CheckpointInfo | None,
    score: Callable[[], Scores],
) -> Scores:
    """Score the float model once for all runs with the same weights, config and inputs.

    `score` returns tensors and plain values.
    """
    inputs = tracker.current()
    state = run.state()
    if state is None or not _is_inside(run, output_root):
        return score()
    basis = {
        "training": fp.of_training(state.identity),
        "weights": checkpoint and digests.of_file(checkpoint.path),
        "releases": [version(name) for name in ("shrink-runner", "torch")],
    }
    path = output_root / ".baselines" / f"{fp.fingerprint(basis)}.scores"

    # It is a checksummed checkpoint file. One that is missing or damaged is made again.
    with suppress(Exception):
        files.inspect(path)
        stored = files.read(path)
        used = record.structure(stored["inputs"]).whole()
        if state.fresh is None and not inputs.changes(used):
            inputs.inherit(used)
            return dict(stored["scores"])

    scores = score()
    content = {"scores": scores, "inputs": attrs.asdict(_without_methods(inputs.so_far()))}
    files.write(CheckpointInfo(path=path, epoch=0), content)
    return scores


def runs_with_same_training(run: RunDirectory, output_root: Path) -> list[RunDirectory]:
    """List the other runs that have shared this run's training, the newest first."""
    state = run.state()
    if state is None or not _is_inside(run, output_root):
        return []
    with _listed(run, output_root, state.identity) as others:
        return others


def _is_inside(run: RunDirectory, output_root: Path) -> bool:
    return run.path.resolve().is_relative_to(output_root.resolve())


def _without_methods(used: InputRecord) -> InputRecord:
    """Drop the code that only compresses. The test split's files stay."""
    later = used.compression
    data = {path: state for path, state in later.files.items() if not path.endswith(".py")}
    return attrs.evolve(used, compression=attrs.evolve(later, files=data, libraries={}))


@contextmanager
def _listed(
    run: RunDirectory, output_root: Path, identity: fp.Identity
) -> Iterator[list[RunDirectory]]:
    """Join the list of the runs with this training. Yield the others, the furthest first."""
    folder = output_root / ".baselines"
    folder.mkdir(parents=True, exist_ok=True)
    listing = folder / fp.fingerprint(fp.of_recorded_training(identity))
    released_listing = folder / fp.fingerprint(fp.of_training(identity))

    with locks.held(listing.with_suffix(".lock"), "the run that trains the same baseline"):
        names = []
        for path in (listing, released_listing):
            if path.exists():
                names = path.read_text(encoding="utf-8").splitlines()
                break
        own = os.path.relpath(run.path.resolve(), output_root.resolve())
        others = [name for name in names if name != own]
        write_text(listing, "".join(f"{name}\n" for name in [*others, own]))
        # Each run took over from those before it, so the last one is the furthest.
        yield [RunDirectory(output_root / name) for name in reversed(others)]


def _take_from_first(run: RunDirectory, donors: list[RunDirectory], inputs: InputTracker) -> None:
    """Take over from the first donor that has this training, made from the same inputs."""
    # A run of the first release has no record. It is trusted until a change has been seen.
    change_seen = outdated.has_outdated_work(run)
    for donor in donors:
        # A donor may archive its checkpoints at any moment.
        with file_watch.paused(), suppress(FileNotFoundError):
            change_seen = change_seen or outdated.has_outdated_work(donor)
            checkpoints = _checkpoints_of(donor, inputs.identity)
            if not checkpoints:
                continue
            stored = tracker.stored_record(donor, inputs.settings)
            if stored is None and change_seen:
                continue
            used = stored.float_model if stored else Inputs()
            changes = inputs.changes(used)
            if not changes:
                if _furthest(checkpoints) > _furthest(files.scan(run.checkpoints)):
                    inputs.inherit(used)
                    _copy(run, donor, checkpoints)
                return
            if not change_seen:
                reason = record.summary(changes)
                log.info("Not taking the float model from %s: %s.", donor.path, reason)
            change_seen = True


def _checkpoints_of(donor: RunDirectory, identity: fp.Identity) -> list[CheckpointInfo]:
    """List the donor's checkpoints, if they are of just this training."""

    def serves() -> bool:
        state = donor.state(strict=False)
        if state is None or not state.shareable:
            return False
        return donor.training_of(state.identity) == donor.training_of(identity)

    if not serves():
        return []
    checkpoints = files.scan(donor.checkpoints)
    # It may have been rewound meanwhile.
    if not serves():
        return []
    return checkpoints


def _copy(run: RunDirectory, donor: RunDirectory, checkpoints: list[CheckpointInfo]) -> None:
    log.info("Taking the float model from %s", donor.path)
    if donor.metrics.exists():
        with atomic_path(run.metrics) as partial:
            shutil.copyfile(donor.metrics, partial)
    for saved in sorted(checkpoints, key=lambda saved: saved.next):
        files.link(saved.path, run.checkpoints / saved.path.name)


def _furthest(checkpoints: list[CheckpointInfo]) -> tuple[int, int]:
    return max((saved.next for saved in checkpoints), default=(0, 0))
