"""Print what a single task found: a run's result, a plan, metrics or a benchmark."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cattrs
from rich import filesize

from runner.console import print_message
from runner.console.table import Cell, print_table
from runner.console.text import escape_line
from runner.report import figures
from runner.report.figures import format_ratio, format_score
from runner.report.module_summary import summarize_modules
from runner.runs.result import FailedExport, FileFigures, Result, TokenSpeed


def show_result(result: Result, directory: Path) -> None:
    """Print a row for each file, then the closing lines, then the paths of the files."""
    headings: list[Cell] = ["File", "Runs on", ("Test", result.metric), "Drop", "Agreement"]
    headings += ["Size", "Smaller", ("Latency", "(ms)"), "Speed"]
    rows = [_float_row(result)]
    for file in result.files:
        rows.append(_file_row(result, file))
    for other in result.unmeasured_files:
        smaller = format_ratio(result.baseline.bytes / other.bytes)
        rows.append([other.file, "not run", "", "", "", filesize.decimal(other.bytes), smaller])
    for exporter, entry in result.exports.items():
        if isinstance(entry, FailedExport):
            rows.append([exporter, "export failed"])
    print_table(headings, rows, text_columns=2)
    if result.baseline.tokens:
        by_file = {file.file: file.tokens for file in result.files if file.tokens}
        _show_tokens(result.baseline.tokens, by_file)

    lines = [*_how_it_was_measured(result), *summarize_modules(result)]
    if result.search:
        lines += result.search.summary
    lines += [f"Note: {text}" for text in _notes(result)]
    lines += ["", _what_to_ship(result)]
    if result.unmeasured_files:
        names = " and ".join(file.file for file in result.unmeasured_files)
        lines.append(f"That compares only what was run here, so not {names}.")
    lines += ["", "Files:"]
    lines += [f"  {directory / file.file}" for file in result.files]
    lines += [f"  {directory / file.file}" for file in result.unmeasured_files]
    lines.append(f"  {directory / 'result.json'}")
    print_message("\n".join(lines))


def _show_tokens(of_float: TokenSpeed, by_file: dict[str, TokenSpeed]) -> None:
    headings: list[Cell] = ["Tokens a second", f"Prompt of {of_float.prompt_tokens}", "Speed"]
    headings += ["Generating", "Speed"]
    float_row: list[Cell] = ["float model"]
    for rate in (of_float.prompt, of_float.generating):
        float_row += [(f"{rate.per_second:,.1f}", f"in {rate.backend}"), ""]
    rows = [float_row]
    for file, speed in by_file.items():
        row: list[Cell] = [file]
        for rate in (speed.prompt, speed.generating):
            mark = figures.UNSTEADY_MARK if rate.unsteady else ""
            interval = figures.format_interval(rate.speedup_interval)
            row += [f"{rate.per_second:,.1f}", (mark + format_ratio(rate.speedup), interval)]
        rows.append(row)
    print_table(headings, rows)


def _float_row(result: Result) -> list[Cell]:
    baseline = result.baseline
    size = filesize.decimal(baseline.bytes)
    latency = f"{baseline.latency_ms:.3f}"
    return [
        "float model",
        baseline.backend,
        format_score(baseline.score),
        "",
        "",
        size,
        "",
        latency,
    ]


def _file_row(result: Result, file: FileFigures) -> list[Cell]:
    """Make a row whose second line holds the verdict and the uncertainties."""
    verdict = figures.file_verdict(result, file)
    drop = figures.score_drop(result, file)
    speed = figures.timing_marks(result, file) + format_ratio(file.speedup)
    return [
        (file.file, verdict and f"  ({verdict})"),
        file.backend,
        format_score(file.score),
        (format_score(drop), figures.format_error(file.drop_error)),
        (format_score(file.agreement), _worst_agreement(result, file)),
        filesize.decimal(file.bytes),
        format_ratio(result.baseline.bytes / file.bytes),
        f"{file.latency_ms:.3f}",
        (speed, figures.format_interval(file.speedup_interval)),
    ]


def _worst_agreement(result: Result, file: FileFigures) -> str:
    """Show the worst case where agreement is all that there is to judge by."""
    if result.metric != "agreement" or file.worst_agreement is None:
        return ""
    return f"min {file.worst_agreement:.2f}"


def _how_it_was_measured(result: Result) -> list[str]:
    scoring = []
    if result.test_samples is not None:
        scoring.append(f"Scores are from {figures.format_count(result.test_samples, 'sample')}.")
    if any(file.drop_error is not None for file in result.files):
        scoring.append("+/- is the standard error of the drop.")

    race = result.benchmark
    timed = figures.describe_timing(race.batch_size, race.threads, race.input_shapes)
    timing = [f"Latency is for {timed}."]
    if any(file.speedup_interval for file in result.files):
        timing.append("Speed has its 95% interval.")

    marks = figures.all_timing_marks(result)
    speeds = [file.tokens for file in result.files if file.tokens]
    if any(speed.prompt.unsteady or speed.generating.unsteady for speed in speeds):
        marks += figures.UNSTEADY_MARK
    lines = [" ".join(scoring), " ".join(timing), *figures.legend(marks)]
    return [line for line in lines if line]


def _notes(result: Result) -> list[str]:
    """Return the notes, without those that the marks' legend has just said."""
    marks = figures.all_timing_marks(result)
    explained = set()
    if figures.CONTENDED_MARK in marks:
        explained.add("contended")
    if figures.UNSTEADY_MARK in marks:
        explained.add("unsteady")
    return [note.text for note in result.notes if note.kind not in explained]


def _what_to_ship(result: Result) -> str:
    if result.ship and any(note.kind == "lost_score" for note in result.notes):
        return f"Ship {result.ship}, if you can afford its loss of score."
    if result.ship:
        return f"Ship {result.ship}."
    return "Ship the float model: no usable file is clearly smaller or faster."


def show_plan(modules: Iterable[Any], predicted: int, float_bytes: int) -> None:
    """Print what the recipe would do to each module, and the predicted size of the file."""
    headings = ["Module", "Type", "Rule", "Method", "Why", "Bits", "Sparsity", "Bytes"]
    rows = []
    widths = []
    for module in modules:
        name = module.name or "(the model)"
        method = "+".join(module.methods) or "float"
        why = module.skipped or module.note
        sparsity = f"{module.sparsity:.0%}"
        rows.append(
            [name, module.type, module.rule, method, why, module.bits, sparsity, module.bytes]
        )
        widths.append(" > ".join(map(str, module.widths or ())))
    if any(widths):
        headings.append("Width")
        rows = [[*row, width] for row, width in zip(rows, widths, strict=True)]
    print_table(headings, rows, text_columns=5)
    print_message(
        f"Predicted file: {filesize.decimal(predicted)}, {float_bytes / predicted:.2f} times "
        f"smaller than the float model's {filesize.decimal(float_bytes)}. "
        "Entropy coding may save more."
    )


def show_inexact(reasons_by_file: dict[str, dict[str, str]]) -> None:
    """Name all modules that an exported file will not hold exactly as the packed file has them."""
    _show_reasons("Not exact", reasons_by_file)


def show_without_kernel(reasons_by_file: dict[str, dict[str, str]]) -> None:
    """Name all modules that an exported file's runtime will decode to floats."""
    _show_reasons("Will compute in float", reasons_by_file)


def _show_reasons(label: str, reasons_by_file: dict[str, dict[str, str]]) -> None:
    for file, reasons in reasons_by_file.items():
        names_by_reason = defaultdict(list)
        for name, reason in reasons.items():
            names_by_reason[reason].append(name or "(the model)")
        for reason, names in names_by_reason.items():
            print_message(escape_line(f"{label} in {file}: {', '.join(names)} ({reason})."))


def show_benchmark(report: dict[str, Any]) -> None:
    """Print the content of benchmark.json: the float model's backends, then the model in use."""
    headings = ["Backend", "p50 (ms)", "p90 (ms)", "p99 (ms)", "Throughput (samples/s)", "Speed"]
    rows = []
    for backend, times in report.get("float_backends", {}).items():
        rows.append(_benchmark_row(f"float model, {backend}", times))
    for backend, times in report["backends"].items():
        rows.append(_benchmark_row(backend, times))
    print_table(headings, rows)
    if report.get("float_tokens"):
        by_backend = cattrs.structure(report["tokens"], dict[str, TokenSpeed])
        _show_tokens(cattrs.structure(report["float_tokens"], TokenSpeed), by_backend)

    shapes = report.get("input_shapes", [])
    timed = figures.describe_timing(report["batch_size"], report["threads"], shapes)
    lines = [f"Latency is for {timed}."]
    if any(times.get("speedup_interval") for times in report["backends"].values()):
        lines.append("Speed is against the fastest float backend, with its 95% interval.")
    if any(times.get("unsteady") for times in report["backends"].values()):
        lines += figures.legend(figures.UNSTEADY_MARK)
    lines.append(f"Parameters: {report['parameters']:,}. MACs a sample: {report['macs']:,}.")
    lines += [f"Note: {note}" for note in report["notes"]]
    print_message("\n".join(lines))


def _benchmark_row(label: str, times: dict[str, Any]) -> list[Cell]:
    percentiles = [f"{times[key]:.3f}" for key in ("p50_ms", "p90_ms", "p99_ms")]
    speed = format_ratio(times.get("speedup"))
    if times.get("unsteady"):
        speed = figures.UNSTEADY_MARK + speed
    interval = figures.format_interval(times.get("speedup_interval"))
    return [label, *percentiles, f"{times['samples_per_second']:,.0f}", (speed, interval)]


def show_metrics(metrics: dict[str, float]) -> None:
    rows = [[name, format_score(value)] for name, value in metrics.items()]
    print_table(["Metric", "Value"], rows)
