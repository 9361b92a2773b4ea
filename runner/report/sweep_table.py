"""Print the table of many runs, at the end of a sweep and for `task=report`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from textwrap import indent, shorten

import attrs
from rich import filesize

from runner.console import print_error, print_message
from runner.console.table import Cell, print_table
from runner.console.text import escape_line, first_few
from runner.report import figures
from runner.report.figures import format_ratio, format_score
from runner.report.module_summary import count_compressed
from runner.report.runs import Run
from runner.report.write import write_report
from runner.runs.result import FailedExport, FileFigures, Result

_MOST_NOTES = 8
_MOST_ERROR_LINES = 10
_LONGEST_ERROR_LINE = 400


@attrs.frozen
class ListedRun:
    """A run or a job as the table lists it. It takes a row for each file of its result."""

    label: str
    status: str
    result: Result | None


def show_report(root: Path) -> None:
    """Write report.html and report.csv for all runs under `root`, and print their table."""
    runs = write_report(root)
    show_runs([ListedRun(_label(run), run.status, run.result) for run in runs])
    for run in runs:
        if run.status in ("damaged", "newer"):
            print_message(escape_line(f"{run.folder}: {run.error}"))
    show_report_files(root)


def _label(run: Run) -> str:
    words = [run.folder, shorten(str(run.settings.get("optimization", "")), 60)]
    if "seed" in run.identity:
        words.append(f"seed={run.identity['seed']}")
    return " ".join(word for word in words if word)


def show_runs(runs: Sequence[ListedRun]) -> None:
    """Print a row for each file of each run, then the legend and the runs' notes."""
    results = [run.result for run in runs if run.result]
    if not results:
        print_table(["Run", "Status"], [[run.label, run.status] for run in runs], text_columns=2)
        return

    metrics = {result.metric for result in results}
    mixed_metrics = len(metrics) > 1
    score_heading = "Score" if mixed_metrics else results[0].metric
    headings: list[Cell] = ["Run", "Status", "File", ("Test", score_heading), "Drop", "Agreement"]
    headings += ["Size", "Smaller", "Speed", ("Modules", "compressed")]
    rows = []
    for run in runs:
        rows += _rows(run, name_the_metric=mixed_metrics)
    print_table(headings, rows, text_columns=3)
    print_message("\n".join([*_legend(results), *_notes(runs)]))


def _rows(run: ListedRun, *, name_the_metric: bool) -> list[list[Cell]]:
    result = run.result
    if result is None:
        return [[run.label, run.status]]
    packed, *exported = (_file_cells(result, file, name_the_metric) for file in result.files)
    rows = [[run.label, run.status, *packed, count_compressed(result)]]
    for cells in exported:
        rows.append(["", "", *cells])
    for other in result.unmeasured_files:
        smaller = format_ratio(result.baseline.bytes / other.bytes)
        rows.append(["", "", other.file, "", "", "", filesize.decimal(other.bytes), smaller])
    for exporter, entry in result.exports.items():
        if isinstance(entry, FailedExport):
            rows.append(["", "", f"{exporter}: export failed"])
    return rows


def _file_cells(result: Result, file: FileFigures, name_the_metric: bool) -> list[Cell]:
    name = file.file
    verdict = figures.file_verdict(result, file)
    if verdict:
        name += f" ({verdict})"

    score = format_score(file.score)
    if name_the_metric:
        score = f"{result.metric} {score}"

    drop = format_score(figures.score_drop(result, file))
    if file.drop_error is not None:
        drop += f" {figures.format_error(file.drop_error)}"

    speed = figures.timing_marks(result, file) + format_ratio(file.speedup)
    if file.speedup_interval:
        speed += f" ({figures.format_interval(file.speedup_interval)})"

    size = filesize.decimal(file.bytes)
    smaller = format_ratio(result.baseline.bytes / file.bytes)
    return [name, score, drop, format_score(file.agreement), size, smaller, speed]


def _legend(results: list[Result]) -> list[str]:
    counts = sorted({result.test_samples for result in results if result.test_samples})
    scoring = "Drop is against the run's float model"
    if any(file.drop_error is not None for result in results for file in result.files):
        scoring += ", +/- its standard error"
    if counts:
        scoring += f", on {' or '.join(f'{count:,}' for count in counts)} samples"

    speed = "A speed under 1.00x is slower than the float model."
    if any(file.speedup_interval for result in results for file in result.files):
        speed += " In brackets is its 95% interval."
    lines = [f"{scoring}.", speed]

    races = [result.benchmark for result in results]
    timed = {figures.describe_timing(r.batch_size, r.threads, r.input_shapes) for r in races}
    lines.append(f"Timed at {'; '.join(sorted(timed))}.")

    marks = "".join(map(figures.all_timing_marks, results))
    return lines + figures.legend(marks)


def _notes(runs: Sequence[ListedRun]) -> list[str]:
    """Say each note once. Skipped jobs and those of a parallel launcher have not printed theirs."""
    labels_by_note = defaultdict(list)
    for run in runs:
        if run.result is None:
            continue
        for note in run.result.notes:
            # The table's own figures and marks tell the remaining kinds.
            if note.kind in ("lost_score", "other"):
                labels_by_note[note.text].append(run.label)

    lines = []
    for text, labels in list(labels_by_note.items())[:_MOST_NOTES]:
        where = escape_line(first_few(labels, 1))
        lines.append(f"Note on {where}: {text}")
    if len(labels_by_note) > _MOST_NOTES:
        lines.append(f"The report has {len(labels_by_note) - _MOST_NOTES} more notes.")
    return lines


def show_report_files(root: Path) -> None:
    print_message(f"\nReport:\n  {root / 'report.html'}\n  {root / 'report.csv'}")


def show_failure(command: str, error: str, directory: Path) -> None:
    """Print a failed job's command, the beginning of its error, and the path of its log."""
    lines = [line[:_LONGEST_ERROR_LINE] for line in error.split("\n")[:_MOST_ERROR_LINES]]
    lines.append(f"Log: {directory / 'runner.log'}")
    details = indent("\n".join(lines), "  ")
    print_error(f"\n{command}\n{details}")
