"""Decide which checkpoints may be deleted."""

from collections.abc import Sequence

from runner.config.settings import CheckpointSettings
from runner.runs.checkpoints.decision import CheckpointInfo


def expendable(
    on_disk: Sequence[CheckpointInfo], rules: CheckpointSettings
) -> list[CheckpointInfo]:
    """List all but the last, best and listed epochs, and recent checkpoints inside an epoch."""
    newest_first = sorted(on_disk, key=lambda saved: saved.next, reverse=True)
    epoch_ends = [saved for saved in newest_first if saved.batch is None]
    scored = [saved for saved in epoch_ends if saved.signed_score is not None]
    best_first = sorted(scored, key=lambda saved: saved.signed_score or 0, reverse=True)

    keep = epoch_ends[: rules.keep_last]
    keep += best_first[: rules.keep_best]
    keep += [saved for saved in epoch_ends if saved.epoch in rules.keep_epochs]

    # If the newest file is damaged, the one before it serves. At an epoch's end, an earlier
    # epoch's does as well.
    has_earlier_epoch = len(epoch_ends) >= 2 and newest_first[0].batch is None
    if not has_earlier_epoch:
        keep += [saved for saved in newest_first[:2] if saved.batch is not None]
    return [saved for saved in on_disk if saved not in keep]
