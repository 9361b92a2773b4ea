"""Divide samples into training, validation and test splits. The run's seed plays no part."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from runner.plugin_api import UserError

log = logging.getLogger(__name__)
Rows = NDArray[np.int64]
VAL_SHARE = 0.1
TEST_SHARE = 0.2
# Agreement may ask for a sample's 10 nearest neighbours, and among few samples all are near.
_ENOUGH_TO_COMPARE = 100
_FEW_TO_COMPARE = 50
_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def hold_out(groups: ArrayLike, share: float) -> tuple[Rows, Rows]:
    """Return the indices that are kept, and a `share` held out evenly over the groups.

    Groups are classes, as a rule. Every group keeps a sample, so no label is held out whole.
    """
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    # RandomState's stream is frozen, so a split outlives numpy's versions.
    random = np.random.RandomState(0)
    shuffled = random.permutation(len(group))
    order = shuffled[np.argsort(group[shuffled], kind="stable")]
    # Number the samples within each group, in shuffled order.
    group_starts = sizes.cumsum() - sizes
    rank = np.empty(len(group))
    rank[order] = np.arange(len(group)) - np.repeat(group_starts, sizes)
    # Spread each group's samples from 0 to 1, and hold out the highest. Its first always stays.
    jitter = random.rand(len(sizes))
    priority = np.where(rank > 0, (rank + jitter[group]) / sizes[group], -1)
    count = min(round(share * len(group)), len(group) - len(sizes))
    held, kept = np.split(np.argsort(-priority, kind="stable"), [count])
    return np.sort(kept), np.sort(held)


def divide(
    groups: NDArray[Any], given: dict[str, int], where: object, at_least: int = 0
) -> tuple[Rows, Rows, Rows]:
    """Return the training, validation and test rows of samples that stand in the order of `given`.

    `given` counts the samples of each split that the user made. The others come out of `train`,
    except that a validation split with no test split beside it is used for testing. They get
    `at_least` so many samples, but for that no more than half of what is left.
    """
    ends = np.cumsum(list(given.values()))
    rows = dict(zip(given, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
    if "test" not in rows and "val" in rows:
        rows["test"] = rows.pop("val")
    for name, usual_share in (("test", TEST_SHARE), ("val", VAL_SHARE)):
        if name not in rows:
            share = max(usual_share, min(at_least / len(rows["train"]), 0.5))
            kept, held = hold_out(groups[rows["train"]], share)
            rows[name] = rows["train"][held]
            rows["train"] = rows["train"][kept]
    if not len(rows["test"]):
        raise UserError(f"{where}: has too few samples to hold out a test split. Add more.")
    return rows["train"], rows["val"], rows["test"]


def divide_unlabelled(given: dict[str, int], where: object) -> tuple[Rows, Rows, Rows]:
    """Divide samples without labels. Calibration needs few, so more go to the comparisons."""
    groups = np.zeros(sum(given.values()))
    train, val, test = divide(groups, given, where, at_least=_ENOUGH_TO_COMPARE)
    if len(test) < _FEW_TO_COMPARE:
        log.warning(
            "%s: has only %d test sample(s), so agreement is a rough figure. "
            "Give %d samples or more.",
            where,
            len(test),
            2 * _ENOUGH_TO_COMPARE,
        )
    return train, val, test


def named_splits(entries: Iterable[Path]) -> dict[str, Path]:
    """Pick the entries named like a split, whatever their extension; none if `train` is absent."""
    found: dict[str, Path] = {}
    for entry in sorted(entries):
        stem = entry.name.partition(".")[0]
        split = _SPLITS.get(stem.lower())
        if split is None:
            continue
        if split in found:
            raise UserError(f"{found[split]} and {entry} are both the {split} split. Keep one.")
        found[split] = entry
    if "train" not in found:
        return {}
    return {split: found[split] for split in ("train", "val", "test") if split in found}
