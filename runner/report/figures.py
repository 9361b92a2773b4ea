"""Format a file's figures, in the same way for the run's table and the sweep's."""

from runner.runs.result import FileFigures, Result

CONTENDED_MARK = "*"
UNSTEADY_MARK = "~"
_LEGEND = {
    CONTENDED_MARK: "Timed while other jobs ran.",
    UNSTEADY_MARK: "The timings were unsteady. Measure again on a quiet machine: task=benchmark",
}


def score_drop(result: Result, file: FileFigures) -> float | None:
    """Return how much worse the file scores than the float model. A gain is negative."""
    if file.score is None or result.baseline.score is None:
        return None
    if result.mode == "max":
        return result.baseline.score - file.score
    return file.score - result.baseline.score


def file_verdict(result: Result, file: FileFigures) -> str:
    """Return "ship", "rejected", or nothing."""
    if file.rejected:
        return "rejected"
    if file.file == result.ship:
        return "ship"
    return ""


def timing_marks(result: Result, file: FileFigures) -> str:
    """Return the marks that cast doubt on the file's speed."""
    marks = ""
    if result.benchmark.contended:
        marks += CONTENDED_MARK
    if file.unsteady:
        marks += UNSTEADY_MARK
    return marks


def all_timing_marks(result: Result) -> str:
    """Return the marks of all the run's files."""
    return "".join(timing_marks(result, file) for file in result.files)


def legend(marks: str) -> list[str]:
    """Explain each of the marks in a line."""
    return [f"{mark} {meaning}" for mark, meaning in _LEGEND.items() if mark in marks]


def format_score(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:z.4f}"


def format_error(standard_error: float | None) -> str:
    if standard_error is None:
        return ""
    return f"+/-{standard_error:.4f}"


def format_ratio(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.2f}x"


def format_interval(interval: tuple[float, float] | None) -> str:
    if interval is None:
        return ""
    low, high = interval
    return f"{low:.2f}-{high:.2f}"


def format_count(count: int, noun: str) -> str:
    """Write `1 thread` or `1,024 samples`."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def describe_timing(batch_size: int, threads: int, input_shapes: list[list[int]]) -> str:
    """Say what was timed, as in `batch size 1 (input [1, 3, 224, 224]) on 1 thread`."""
    timed = f"batch size {batch_size}"
    if input_shapes:
        shapes = ", ".join(str(list(shape)) for shape in input_shapes)
        timed += f" (input {shapes})"
    return f"{timed} on {format_count(threads, 'thread')}"
