"""Make the rows of the page's table: one for each file of a recipe, averaged over its seeds."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

import attrs

from runner.report import figures
from runner.report.runs import Run, is_plottable
from runner.runs.result import FailedExport, FileFigures, Result, UnmeasuredFile


@attrs.frozen
class Spread:
    """The mean over seeds, and the sample's standard deviation if there are several."""

    mean: float
    deviation: float | None


def spread_of(values: Iterable[float | None]) -> Spread | None:
    """Average the values that are known. Return None if there are none."""
    known = [value for value in values if value is not None and is_plottable(value)]
    if not known:
        return None
    if len(known) == 1:
        return Spread(known[0], None)
    return Spread(statistics.fmean(known), statistics.stdev(known))


@attrs.frozen(kw_only=True)
class Recipe:
    """Runs that differ only in their seed, or the runs that stand for one float model.

    Attributes:
        number: finds it in the table, from a plot that has no room for `label`.
        colour: a class in page.css.
    """

    runs: list[Run]
    number: int
    label: str
    colour: str


@attrs.frozen(kw_only=True)
class FileRow:
    """One file of a recipe: a row of the table, and a dot in each plot.

    Attributes:
        verdict: "ship" or "rejected", with a count if that holds for only some seeds.
        drop_error: the standard error of one seed's drop, averaged over the seeds.
        speedup_interval: spans the intervals of all seeds.
        marks: see `figures.timing_marks`.
    """

    recipe: Recipe
    kind: Literal["float", "packed", "exported", "failed"]
    file: str
    seeds: int
    verdict: str = ""
    rejected: bool = False
    backend: str = ""
    score: Spread | None = None
    drop: Spread | None = None
    drop_error: Spread | None = None
    agreement: Spread | None = None
    bytes: Spread | None = None
    smaller: Spread | None = None
    speedup: Spread | None = None
    speedup_interval: tuple[float, float] | None = None
    marks: str = ""

    @property
    def is_slower(self) -> bool:
        """Whether the file is slower than the float model, beyond the noise that is known."""
        if self.speedup_interval:
            return round(self.speedup_interval[1], 2) < 1
        return self.speedup is not None and round(self.speedup.mean, 2) < 1


def float_row(recipe: Recipe) -> FileRow:
    baselines = [run.result.baseline for run in recipe.runs if run.result]
    return FileRow(
        recipe=recipe,
        kind="float",
        file="",
        seeds=len(baselines),
        backend=_distinct(baseline.backend for baseline in baselines),
        score=spread_of(baseline.score for baseline in baselines),
        bytes=spread_of(baseline.bytes for baseline in baselines),
        speedup=Spread(1.0, None),
    )


def file_rows(recipe: Recipe) -> list[FileRow]:
    """Make a row for the packed file, for each exported file, and for each export that failed."""
    seeds_by_file = defaultdict(list)
    unmeasured_by_file = defaultdict(list)
    failures: dict[str, int] = defaultdict(int)
    for run in recipe.runs:
        assert run.result is not None
        for file in run.result.files:
            seeds_by_file[file.file].append((run.result, file))
        for other in run.result.unmeasured_files:
            unmeasured_by_file[other.file].append((run.result, other))
        for exporter, entry in run.result.exports.items():
            if isinstance(entry, FailedExport):
                failures[exporter] += 1

    rows = [_file_row(recipe, seeds) for seeds in seeds_by_file.values()]
    rows += [_unmeasured_row(recipe, seeds) for seeds in unmeasured_by_file.values()]
    for exporter, count in failures.items():
        rows.append(FileRow(recipe=recipe, kind="failed", file=exporter, seeds=count))
    return rows


def _file_row(recipe: Recipe, seeds: list[tuple[Result, FileFigures]]) -> FileRow:
    files = [file for _, file in seeds]
    first_result, first_file = seeds[0]
    marks = "".join(figures.timing_marks(result, file) for result, file in seeds)
    return FileRow(
        recipe=recipe,
        kind="packed" if first_file is first_result.packed else "exported",
        file=first_file.file,
        seeds=len(seeds),
        verdict=_verdict([figures.file_verdict(result, file) for result, file in seeds]),
        rejected=any(file.rejected for file in files),
        backend=_distinct(file.backend for file in files),
        score=spread_of(file.score for file in files),
        drop=spread_of(figures.score_drop(result, file) for result, file in seeds),
        drop_error=spread_of(file.drop_error for file in files),
        agreement=spread_of(file.agreement for file in files),
        bytes=spread_of(file.bytes for file in files),
        smaller=spread_of(result.baseline.bytes / file.bytes for result, file in seeds),
        speedup=spread_of(file.speedup for file in files),
        speedup_interval=_spanning_interval(files),
        marks="".join(sorted(set(marks))),
    )


def _unmeasured_row(recipe: Recipe, seeds: list[tuple[Result, UnmeasuredFile]]) -> FileRow:
    _, first_file = seeds[0]
    return FileRow(
        recipe=recipe,
        kind="exported",
        file=first_file.file,
        seeds=len(seeds),
        verdict="not run",
        bytes=spread_of(file.bytes for _, file in seeds),
        smaller=spread_of(result.baseline.bytes / file.bytes for result, file in seeds),
    )


def _verdict(verdicts: list[str]) -> str:
    for verdict in ("rejected", "ship"):
        count = verdicts.count(verdict)
        if count == len(verdicts):
            return verdict
        if count:
            return f"{verdict} {count}/{len(verdicts)}"
    return ""


def _spanning_interval(files: list[FileFigures]) -> tuple[float, float] | None:
    intervals = [file.speedup_interval for file in files if file.speedup_interval]
    if len(intervals) < len(files):
        return None
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _distinct(names: Iterable[str | None]) -> str:
    return ", ".join(dict.fromkeys(name for name in names if name))
