"""The tables that tasks print."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box, filesize
from rich.console import Console
from rich.table import Table

from runner.runs.results import Result

_NAMES_PER_LINE = 6


def console() -> Console:
    """Users' text is never read as markup, and a log is never folded."""
    width = None if sys.stdout.isatty() else 240
    return Console(markup=False, highlight=False, emoji=False, width=width)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """The first `left` columns hold text, and the others numbers."""
    table = Table(box=box.SIMPLE_HEAD)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    console().print(table)


def show_result(result: Result, directory: Path) -> None:
    baseline, optimized = result["baseline"], result["optimized"]

    def row(label: str, side: dict[str, Any], backend: str) -> list[object]:
        return [
            label,
            backend,
            _number(side.get("score")),
            filesize.decimal(side["bytes"]),
            f"{baseline['bytes'] / side['bytes']:.2f}x",
            f"{side['latency_ms']:.3f} ms",
            f"{baseline['latency_ms'] / side['latency_ms']:.2f}x",
        ]

    rows = [
        row("float", baseline, baseline["backend"]),
        row("packed", optimized, optimized["backend"]),
    ]
    export = result.get("export") or {}
    if "file" in export:
        rows.append(row("exported", export, export["backend"]))
    show_table(
        ["Model", "Runs on", f"Test {result['metric']}", "Size", "Smaller", "Latency", "Speed"],
        rows,
        2,
    )
    benchmark, modules = result["benchmark"], result["modules"]
    print(
        f"Latency is for batch size {benchmark['batch_size']} on {benchmark['threads']} thread(s)."
    )
    print(f"{sum(bool(m['methods']) for m in modules)} of {len(modules)} modules are compressed.")
    _grouped("Left float", {m["name"] or m["type"]: m["skipped"] for m in modules})
    _grouped("In part", {m["name"] or m["type"]: m.get("note") for m in modules})
    _grouped(f"Not fused in {export.get('file')}", export.get("unfused", {}))
    for line in result.get("search", {}).get("summary", ()):
        print(line)
    for note in result["notes"]:
        print(f"Note: {note}")
    names = ["model.safetensors", export.get("file"), "result.json"]
    print("\nFiles:", *(f"  {directory / name}" for name in names if name), sep="\n")


def show_plan(modules: Iterable[Any], predicted: int, float_bytes: int) -> None:
    rows = (
        [
            m.name or "(the model)",
            m.type,
            m.rule,
            "+".join(m.methods) or "float",
            m.skipped or m.note,
            m.bits,
            f"{m.sparsity:.0%}",
            m.bytes,
        ]
        for m in modules
    )
    show_table(["Module", "Type", "Rule", "Method", "Why", "Bits", "Sparsity", "Bytes"], rows, 5)
    print(
        f"Predicted file: {filesize.decimal(predicted)}, {float_bytes / predicted:.2f} times "
        f"smaller than the float model's {filesize.decimal(float_bytes)}. "
        "Entropy coding may save more."
    )


def show_benchmark(report: dict[str, Any]) -> None:
    rows = (
        [
            name,
            *(f"{times[key]:.3f}" for key in ("p50_ms", "p90_ms", "p99_ms")),
            f"{times['samples_per_second']:,.0f}",
        ]
        for name, times in report["backends"].items()
    )
    show_table(["Backend", "p50 (ms)", "p90 (ms)", "p99 (ms)", "Throughput (samples/s)"], rows)
    print(f"Latency is for batch size {report['batch_size']} on {report['threads']} thread(s).")
    print(f"Parameters: {report['parameters']:,}. MACs a sample: {report['macs']:,}.")
    for note in report["notes"]:
        print(f"Note: {note}")


def show_metrics(metrics: dict[str, float]) -> None:
    show_table(["Metric", "Value"], ([name, _number(value)] for name, value in metrics.items()))


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def _grouped(label: str, reasons: dict[str, str | None]) -> None:
    """One line for each reason, with the modules that it holds for."""
    groups = defaultdict(list)
    for name, reason in reasons.items():
        if reason:
            groups[reason].append(name)
    for reason, names in groups.items():
        more = f" and {len(names) - _NAMES_PER_LINE} more" if names[_NAMES_PER_LINE:] else ""
        print(f"{label}: {', '.join(names[:_NAMES_PER_LINE])}{more} ({reason})")
