"""What a sweep and `task=report` print."""

import sys
from collections.abc import Sequence
from pathlib import Path
from textwrap import indent

from ..summary import show_table
from ..text import size
from .report.runs import Run

_HEADINGS = ("Run", "Status", "Metric", "Runs on", "Float", "Packed", "Size", "Smaller")


def show_runs(rows: Sequence[tuple[str, str, Run | None]]) -> None:
    """Each row is a label, a status, and the run if it has a result."""
    cells = ([label, status, *_figures(run)] for label, status, run in rows)
    show_table([*_HEADINGS, "Latency", "Speed"], cells, 4)
    print("Scores are on the test split. A speed under 1.00x is slower than the float model.")
    if any(run and run.contended for _, _, run in rows):
        print("* Timed while other jobs ran.")


def _figures(run: Run | None) -> list[object]:
    if run is None or run.float is None or run.packed is None:
        return []
    before, after, mark = run.float, run.packed, "*" if run.contended else ""
    return [
        run.metric,
        after.backend,
        *("-" if side.score is None else f"{side.score:.4f}" for side in (before, after)),
        size(after.bytes),
        f"{before.bytes / after.bytes:.2f}x",
        f"{mark}{after.latency_ms:.3f} ms",
        f"{mark}{before.latency_ms / after.latency_ms:.2f}x",
    ]


def show_files(root: Path) -> None:
    print(f"\nReport:\n  {root / 'report.html'}\n  {root / 'report.csv'}", flush=True)


def show_failure(command: str, error: str, directory: Path) -> None:
    cause = "\n".join(line[:400] for line in error.splitlines()[:10])
    details = indent(f"{cause}\nLog: {directory / 'runner.log'}", "  ")
    print(f"\n{command}\n{details}", file=sys.stderr)
