"""What a sweep and `task=report` print."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from textwrap import indent, shorten

from rich import filesize

from runner.report.run_table import show_table
from runner.report.runs import Run
from runner.runs.contention import NOTE

Row = tuple[str, str, Run | None]
_FIGURES = ("Metric", "Runs on", "Float", "Packed", "Size", "Smaller", "Latency", "Speed")
# The beginnings of the notes that the table's own figures tell.
_IN_THE_TABLE = (NOTE, "The packed model is slower", "The packed file is no smaller")
_MOST_NOTES = 8


def label(run: Run) -> str:
    recipe = shorten(run.settings.get("optimization", ""), 60)
    seed = f"seed={run.identity['seed']}" if "seed" in run.identity else ""
    return " ".join(filter(None, [run.folder, recipe, seed]))


def show_runs(rows: Sequence[Row]) -> None:
    """Each row is a label, a status, and the run if it has a result."""
    cells = [[name, status, *_figures(run)] for name, status, run in rows]
    if not any(row[2:] for row in cells):
        show_table(["Run", "Status"], cells, 2)
        return
    show_table(["Run", "Status", *_FIGURES, "Compressed"], cells, 4)
    print("Scores are on the test split. A speed under 1.00x is slower than the float model.")
    if any(run and run.contended for _, _, run in rows):
        print("* Timed while other jobs ran.")
    _show_notes(rows)


def _show_notes(rows: Sequence[Row]) -> None:
    """Skipped jobs and those of a parallel launcher have not printed theirs."""
    names = defaultdict(list)
    for name, _, run in rows:
        for note in run.notes if run else ():
            if not note.startswith(_IN_THE_TABLE):
                names[note].append(name)
    for note, (first, *others) in list(names.items())[:_MOST_NOTES]:
        print(f"Note on {first}{f' and {len(others)} more' if others else ''}: {note}")
    if len(names) > _MOST_NOTES:
        print(f"The report has {len(names) - _MOST_NOTES} more notes.")


def _figures(run: Run | None) -> list[object]:
    if run is None or run.float is None or run.packed is None:
        return []
    before, after, mark = run.float, run.packed, "*" if run.contended else ""
    return [
        run.metric,
        after.backend,
        *("-" if side.score is None else f"{side.score:.4f}" for side in (before, after)),
        filesize.decimal(after.bytes),
        f"{before.bytes / after.bytes:.2f}x",
        f"{mark}{after.latency_ms:.3f} ms",
        f"{mark}{before.latency_ms / after.latency_ms:.2f}x",
        f"{sum(module.method != 'float' for module in run.modules)} of {len(run.modules)}",
    ]


def show_files(root: Path) -> None:
    print(f"\nReport:\n  {root / 'report.html'}\n  {root / 'report.csv'}", flush=True)


def show_failure(command: str, error: str, directory: Path) -> None:
    cause = "\n".join(line[:400] for line in error.splitlines()[:10])
    details = indent(f"{cause}\nLog: {directory / 'runner.log'}", "  ")
    print(f"\n{command}\n{details}", file=sys.stderr)
