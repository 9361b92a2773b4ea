"""Which samples are for training, validation and testing. The run's seed plays no part."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from runner.plugin_api import UserError

Rows = NDArray[np.int64]
VAL_SHARE = 0.1
TEST_SHARE = 0.2
_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def hold_out(groups: ArrayLike, share: float) -> tuple[Rows, Rows]:
    """Indices that are kept, and a `share` held out evenly over the groups, such as classes.

    Every group keeps a sample, so no label is held out whole.
    """
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    # RandomState's stream is frozen, so a split outlives numpy's versions.
    random = np.random.RandomState(0)
    shuffled = random.permutation(len(group))
    order = shuffled[np.argsort(group[shuffled], kind="stable")]
    rank = np.empty(len(group))
    rank[order] = np.arange(len(group)) - np.repeat(sizes.cumsum() - sizes, sizes)
    place = np.where(rank > 0, (rank + random.rand(len(sizes))[group]) / sizes[group], -1)
    count = min(round(share * len(group)), len(group) - len(sizes))
    held, kept = np.split(np.argsort(-place, kind="stable"), [count])
    return np.sort(kept), np.sort(held)


def divide(groups: NDArray[Any], given: dict[str, int], where: object) -> tuple[Rows, Rows, Rows]:
    """Training, validation and test rows of samples that stand in the order of `given`.

    `given` counts the samples of each split that the user made. The others come out of `train`,
    except that a validation split with no test split beside it is used for testing.
    """
    ends = np.cumsum(list(given.values()))
    rows = dict(zip(given, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
    if "test" not in rows and "val" in rows:
        rows["test"] = rows.pop("val")
    for name, share in (("test", TEST_SHARE), ("val", VAL_SHARE)):
        if name not in rows:
            kept, held = hold_out(groups[rows["train"]], share)
            rows["train"], rows[name] = rows["train"][kept], rows["train"][held]
    if not len(rows["test"]):
        raise UserError(f"{where}: has too few samples to hold out a test split. Add more.")
    return rows["train"], rows["val"], rows["test"]


def named_splits(entries: Iterable[Path]) -> dict[str, Path]:
    """The entries named like a split, with or without extensions; none unless one is `train`."""
    found: dict[str, Path] = {}
    for entry in sorted(entries):
        if split := _SPLITS.get(entry.name.partition(".")[0].lower()):
            if split in found:
                raise UserError(f"{found[split]} and {entry} are both the {split} split. Keep one.")
            found[split] = entry
    splits: dict[str, Path] = {
        name: found[name] for name in ("train", "val", "test") if name in found
    }
    return splits if "train" in splits else {}
