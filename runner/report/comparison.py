"""Which runs can be compared, what sets them apart, and which of them are best."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import attrs

from runner.report.runs import Figures, Run
from runner.runs import fingerprint as fp

T = TypeVar("T")
# What decides the meaning of a score or a latency. How samples are fed to training does not.
_YARDSTICK = (
    *("data.", "objective.metrics.", "objective.target", "trainer.limit_test_batches"),
    *("benchmark.batch_size", "benchmark.threads"),
)
_FEEDING = ("data.batch_size", "data.augment")
_MOST_RECIPE_COLUMNS = 3
_MOST_COLUMNS = 40


@attrs.frozen
class Spread:
    """The mean over seeds, and the sample's standard deviation if there are several."""

    mean: float
    deviation: float | None

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Spread | None":
        if not (known := [value for value in values if value is not None]):
            return None
        return cls(statistics.fmean(known), statistics.stdev(known) if known[1:] else None)


@attrs.frozen
class Group:
    """Finished runs that differ only in their seed."""

    runs: list[Run]

    def spread(self, side: str, figure: str) -> Spread | None:
        return Spread.of(getattr(getattr(run, side), figure) for run in self.runs)

    def ratio(self, figure: str) -> Spread | None:
        return Spread.of(getattr(r.float, figure) / getattr(r.packed, figure) for r in self.runs)

    @property
    def change(self) -> Spread | None:
        """Of the score, with each run against its own float model."""
        return Spread.of(_change(run.float, run.packed) for run in self.runs)

    @property
    def contended(self) -> bool:
        return any(run.contended for run in self.runs)


def _change(before: Figures | None, after: Figures | None) -> float | None:
    if before is None or after is None or before.score is None or after.score is None:
        return None
    return after.score - before.score


def _split(runs: Iterable[Run], key: Callable[[Run], Any]) -> list[list[Run]]:
    found = defaultdict(list)
    for run in runs:
        found[repr(key(run))].append(run)
    return list(found.values())


def comparison_keys(keys: dict[str, Any]) -> dict[str, Any]:
    return {k: keys[k] for k in sorted(keys) if k.startswith(_YARDSTICK) and k not in _FEEDING}


def comparable(runs: Iterable[Run]) -> list[list[Run]]:
    """Finished runs by data and metric."""
    finished = (run for run in runs if run.status == "finished")
    return _split(
        finished, lambda run: (run.metric, run.mode, comparison_keys(run.identity), _elsewhere(run))
    )


def _elsewhere(run: Run) -> dict[str, Any]:
    """What decides the data or the metric from outside their own keys."""
    own_data = run.identity.get("data._target_", "") is None
    return {
        key: value
        for key, value in sorted(run.identity.items())
        if (run.metric == "loss" and key.startswith("objective.loss."))
        or (own_data and key == "model._target_")
        or (own_data and key.startswith("model.") and "(content " in str(value))
    }


def recipes(runs: Iterable[Run]) -> list[Group]:
    def key(run: Run) -> object:
        # Without run.json, nothing shows that two runs are alike.
        alike = sorted(fp.without(run.identity, ("seed",)).items()) or run.folder
        return run.settings.get("name"), alike

    return [Group(group) for group in _split(runs, key)]


def _training(run: Run) -> object:
    return sorted(fp.without(fp.of_training(run.identity), ("seed",)).items())


def float_models(runs: Iterable[Run]) -> list[Group]:
    """Each seed's float model counts once, at its fastest; if it can, as it was timed alone."""

    def doubt(run: Run) -> tuple[bool, float]:
        return run.contended, run.float.latency_ms if run.float else 0

    return [
        Group([min(same, key=doubt) for same in _split(group, _seed)])
        for group in _split(runs, _training)
    ]


def _seed(run: Run) -> object:
    return run.identity.get("seed")


def columns(runs: Iterable[Run]) -> list[str]:
    """The settings that differ. One column names the recipe, where its keys would be too many."""
    known = [run.settings for run in runs if run.identity]
    counts = Counter(key for settings in known for key in settings)
    values = defaultdict(set)
    for settings in known:
        for key, value in settings.items():
            values[key].add(repr(value))
    keys = [key for key, n in counts.most_common() if n < len(known) or len(values[key]) > 1]
    inner = [key for key in keys if key.startswith("optimization.")]
    shown = len(inner) <= _MOST_RECIPE_COLUMNS and all(counts[key] == len(known) for key in inner)
    outer = [key for key in keys if key.split(".")[0] != "optimization"]
    return ["optimization", *(inner if shown else ()), *sorted(outer[:_MOST_COLUMNS])]


def pareto(items: Iterable[T], place: Callable[[T], tuple[float, float]]) -> Sequence[T]:
    """The items that no other beats, by rising cost. `place` gives (cost, gain)."""
    front: list[T] = []
    for item in sorted(items, key=lambda item: (place(item)[0], -place(item)[1])):
        if not front or place(item)[1] > place(front[-1])[1] or place(item) == place(front[-1]):
            front.append(item)
    return front
