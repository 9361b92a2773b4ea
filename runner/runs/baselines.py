"""Runs with the same training config share one float model."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from runner.runs import digests
from runner.runs import fingerprint as fp
from runner.runs.checkpoints import files
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.runs.directory import RunDirectory
from runner.system import locks
from runner.system.atomic import atomic_path, write_text

log = logging.getLogger(__name__)
Scores = dict[str, Any]


@contextmanager
def shared_training(run: RunDirectory, output_root: Path) -> Iterator[None]:
    """Hold the right to train this config, having taken over what another run has of it.

    That may be a finished training, or the checkpoints of one that died. Either way the run then
    goes on from its own directory, as after any restart.
    """
    state = run.state()
    if (
        state is None
        or not state.shareable
        or not run.path.resolve().is_relative_to(output_root.resolve())
    ):
        yield
        return
    training = fp.of_training(state.identity)
    listing = output_root / ".baselines" / fp.fingerprint(training)
    listing.parent.mkdir(parents=True, exist_ok=True)
    with locks.held(listing.with_suffix(".lock"), "the run that trains the same baseline"):
        names = listing.read_text(encoding="utf-8").splitlines() if listing.exists() else []
        own = os.path.relpath(run.path.resolve(), output_root.resolve())
        others = [name for name in names if name != own]
        # Each run took over from those before it, so the last one is the furthest.
        for name in reversed(others):
            if _adopt(run, RunDirectory(output_root / name), training):
                break
        write_text(listing, "".join(f"{name}\n" for name in [*others, own]))
        yield


def shared_scores(
    run: RunDirectory,
    output_root: Path,
    checkpoint: CheckpointInfo | None,
    score: Callable[[], Scores],
) -> Scores:
    """Score the float model once for all runs with the same weights and config.

    `score` returns tensors and plain values.
    """
    state = run.state()
    if state is None or not run.path.resolve().is_relative_to(output_root.resolve()):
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
        return dict(files.read(path)["scores"])
    scores = score()
    files.write(CheckpointInfo(path=path, epoch=0), {"scores": scores})
    return scores


def _adopt(run: RunDirectory, donor: RunDirectory, training: fp.Identity) -> bool:
    """Take the donor's training if it is further than the run's. False if it can't serve."""

    def serves() -> bool:
        state = donor.state(strict=False)
        return bool(state and state.shareable and fp.of_training(state.identity) == training)

    theirs = files.scan(donor.checkpoints) if serves() else []
    if not theirs or not serves():
        return False
    if _furthest(theirs) > _furthest(files.scan(run.checkpoints)):
        log.info("Taking the float model from %s", donor.path)
        if donor.metrics.exists():
            with atomic_path(run.metrics) as partial:
                shutil.copyfile(donor.metrics, partial)
        for saved in sorted(theirs, key=lambda saved: saved.next):
            files.link(saved.path, run.checkpoints / saved.path.name)
    return True


def _furthest(checkpoints: list[CheckpointInfo]) -> tuple[int, int]:
    return max((saved.next for saved in checkpoints), default=(0, 0))
