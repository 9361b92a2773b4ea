"""Write report.csv: a row for each run, with a group of columns for each of its files."""

import csv
from pathlib import Path

from runner.console.text import escape_csv_cell
from runner.report.comparison import differing_settings
from runner.report.figures import score_drop
from runner.report.runs import Run
from runner.runs.result import ExportEntry, FailedExport, Result, UnmeasuredFile
from runner.system.atomic import atomic_path

# Programs read these by name and by position, so new columns go after them.
_RESULT_COLUMNS = (
    *("metric", "score", "val_score", "bytes", "latency_ms", "backend"),
    *("baseline_score", "baseline_val_score", "baseline_bytes", "baseline_latency_ms"),
    *("baseline_backend", "contended", "error", "command", "ship", "test_samples"),
)
# Each comes once for the packed file and once for each exporter, as in `onnx_bytes`.
_FILE_COLUMNS = (
    *("file", "backend", "bytes", "score", "drop", "drop_error", "agreement", "latency_ms"),
    *("speedup", "speedup_low", "speedup_high", "unsteady", "rejected", "error"),
)


def write_csv(runs: list[Run], path: Path) -> None:
    settings = ["name", "seed"]
    settings += [key for key in differing_settings(runs) if key not in settings]
    exporters = {exporter for run in runs if run.result for exporter in run.result.exports}
    columns = ["run", "status", *settings, *_RESULT_COLUMNS]
    for prefix in ["packed", *sorted(exporters)]:
        columns += [f"{prefix}_{column}" for column in _FILE_COLUMNS]

    with (
        atomic_path(path) as partial,
        partial.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(_cell(column) for column in columns)
        for run in runs:
            values = _run_values(run)
            writer.writerow(_cell(values.get(column)) for column in columns)


def _cell(value: object) -> str:
    if value is None:
        return ""
    return escape_csv_cell(str(value))


def _run_values(run: Run) -> dict[str, object]:
    values = {
        **run.settings,
        "run": run.folder,
        "status": run.status,
        "error": run.error,
        "command": run.invocation.command,
    }
    if run.result:
        values |= _result_values(run.result)
    return values


def _result_values(result: Result) -> dict[str, object]:
    values: dict[str, object] = {
        "metric": result.metric,
        # These five all describe the packed file.
        "score": result.packed.score,
        "val_score": result.optimized.val_score,
        "bytes": result.packed.bytes,
        "latency_ms": result.packed.latency_ms,
        "backend": result.packed.backend,
        "baseline_score": result.baseline.score,
        "baseline_val_score": result.baseline.val_score,
        "baseline_bytes": result.baseline.bytes,
        "baseline_latency_ms": result.baseline.latency_ms,
        "baseline_backend": result.baseline.backend,
        "contended": result.benchmark.contended,
        "ship": result.ship,
        "test_samples": result.test_samples,
    }
    for prefix, entry in {"packed": result.packed, **result.exports}.items():
        for column, value in _file_values(result, entry).items():
            values[f"{prefix}_{column}"] = value
    return values


def _file_values(result: Result, entry: ExportEntry) -> dict[str, object]:
    if isinstance(entry, FailedExport):
        return {"error": entry.error}
    if isinstance(entry, UnmeasuredFile):
        return {"file": entry.file, "bytes": entry.bytes}
    low, high = entry.speedup_interval or (None, None)
    return {
        "file": entry.file,
        "backend": entry.backend,
        "bytes": entry.bytes,
        "score": entry.score,
        "drop": score_drop(result, entry),
        "drop_error": entry.drop_error,
        "agreement": entry.agreement,
        "latency_ms": entry.latency_ms,
        "speedup": entry.speedup,
        "speedup_low": low,
        "speedup_high": high,
        "unsteady": entry.unsteady,
        "rejected": entry.rejected,
    }
