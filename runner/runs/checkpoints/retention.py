"""Which checkpoints may go."""

from collections.abc import Sequence

from runner.config.settings import CheckpointSettings
from runner.runs.checkpoints.decision import CheckpointInfo


def expendable(
    on_disk: Sequence[CheckpointInfo], rules: CheckpointSettings
) -> list[CheckpointInfo]:
    """All but the last, best and listed epochs, and the two newest files of any kind."""
    newest_first = sorted(on_disk, key=lambda saved: saved.next, reverse=True)
    whole = [saved for saved in newest_first if saved.batch is None]
    scored = [saved for saved in whole if saved.merit is not None]
    keep = [
        *whole[: rules.keep_last],
        *sorted(scored, key=lambda saved: saved.merit or 0, reverse=True)[: rules.keep_best],
        *(saved for saved in whole if saved.epoch in rules.keep_epochs),
        # If the newest file is damaged, the one before it serves.
        *(saved for saved in newest_first[:2] if saved.batch is not None),
    ]
    if len(whole) >= 2 and newest_first[0].batch is None:
        keep = [saved for saved in keep if saved.batch is None]
    return [saved for saved in on_disk if saved not in keep]
