"""report.csv and report.html, for all runs under `output_root`."""

import csv
from pathlib import Path

from runner.console.text import escape_csv_cell
from runner.report.comparison import columns
from runner.report.page import write_page
from runner.report.runs import Run, find_runs, read_run
from runner.system.atomic import atomic_path

_FIGURES = ("score", "val_score", "bytes", "latency_ms", "backend")


def write_report(root: Path) -> list[Run]:
    runs = [read_run(folder, root) for folder in find_runs(root)]
    _write_table(runs, root / "report.csv")
    write_page(runs, root / "report.html")
    return runs


def _write_table(runs: list[Run], path: Path) -> None:
    settings = [key for key in columns(runs) if key not in ("name", "seed")]
    figures = [f"{prefix}{name}" for prefix in ("", "baseline_") for name in _FIGURES]
    header = ["run", "status", "name", "seed", *settings, "metric", *figures]
    header += ["contended", "error", "command"]
    with (
        atomic_path(path) as partial,
        partial.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(escape_csv_cell, header))
        for run in runs:
            row = [run.folder, run.status, *map(run.settings.get, ["name", "seed", *settings])]
            row.append(run.metric)
            row += [getattr(side, n, None) for side in (run.packed, run.float) for n in _FIGURES]
            row += [run.contended if run.packed else None, run.error, run.command]
            writer.writerow(escape_csv_cell("" if cell is None else str(cell)) for cell in row)
