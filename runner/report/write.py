"""Write report.csv and report.html for all runs under `output_root`."""

from pathlib import Path

from runner.report.page import write_page
from runner.report.report_csv import write_csv
from runner.report.runs import Run, find_runs, read_run


def write_report(root: Path) -> list[Run]:
    """Write both files into `root`, and return the runs that they list."""
    runs = [read_run(folder, root) for folder in find_runs(root)]
    write_csv(runs, root / "report.csv")
    write_page(runs, root / "report.html")
    return runs
