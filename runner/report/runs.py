"""Read run directories for the report. Any of their files may be missing or damaged."""

import csv
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import attrs
import yaml

from runner.console.text import shell_command
from runner.report.run_settings import readable_settings
from runner.report.searches import ReportedSearch, read_search
from runner.runs import artifacts, result_file
from runner.runs.directory import RunDirectory
from runner.runs.fingerprint import Identity
from runner.runs.json_files import NewerFormatError
from runner.runs.result import Failure, FileFigures, Invocation, Result, UnmeasuredFile

# Pairs of a step and a metric's value.
Curve = list[tuple[float, float]]

# What reading a file of the wrong shape can raise.
_DAMAGE = (
    OSError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    RecursionError,
)
_POINTS_PER_CURVE = 60
_LARGEST_PLOTTED = 1e30
# The `name` entry of a config.yaml, with the indented lines that continue it.
_NAME_ENTRY = re.compile(r"^name:.*(\n( .*)?$)*", re.MULTILINE)


@attrs.define(kw_only=True)
class Run:
    """What the report knows of one run directory.

    Attributes:
        folder: its path from `output_root`.
        status: "newer" means that a later release wrote it.
        result: only a finished run has one; `error` says why the others don't.
        settings: `identity` as people read it.
        curves: by stage and metric.
        search_error: why its search.json can't be shown.
    """

    folder: str
    status: Literal["finished", "failed", "damaged", "newer", "unfinished"] = "unfinished"
    result: Result | None = None
    error: str = ""
    invocation: Invocation = attrs.field(factory=Invocation)
    identity: Identity = attrs.field(factory=dict)
    settings: dict[str, Any] = attrs.field(factory=dict)
    curves: dict[tuple[str, str], Curve] = attrs.field(factory=dict)
    search: ReportedSearch | None = None
    search_error: str = ""


def find_runs(root: Path) -> Iterator[Path]:
    """Yield every run directory under `root`, but not what a run has archived."""
    for parent, folders, files in os.walk(root):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if "run.json" in files or "result.json" in files:
            yield Path(parent)
            folders[:] = [name for name in folders if name != "archive"]


def read_run(folder: Path, root: Path) -> Run:
    """Read all that can be read of a run. This changes none of its files."""
    directory = RunDirectory(folder)
    run = Run(folder=folder.relative_to(root).as_posix(), identity=_read_identity(directory))
    _read_outcome(directory, run)
    if not run.invocation.command and directory.config.exists():
        command = shell_command(["runner", "--config-dir", str(folder), "--config-name", "config"])
        run.invocation = attrs.evolve(run.invocation, command=command)

    with suppress(*_DAMAGE, yaml.YAMLError):
        run.settings["name"] = _read_name(directory.config)
    run.settings |= readable_settings(run.identity, run.invocation.recipe)
    with suppress(*_DAMAGE, csv.Error):
        run.curves = _read_curves(directory.metrics)
    try:
        run.search = read_search(folder / "optimization" / "search.json")
    except NewerFormatError as error:
        run.search_error = str(error)
    except _DAMAGE as error:
        run.search_error = f"optimization/search.json is damaged: {error}"
    return run


def _read_identity(directory: RunDirectory) -> Identity:
    with suppress(*_DAMAGE):
        state = directory.state(strict=False)
        if state:
            return dict(state.identity.items())
    return {}


def _read_outcome(directory: RunDirectory, run: Run) -> None:
    """Set the run's status, and its result or its error."""
    try:
        outcome = result_file.read(directory.result)
    except FileNotFoundError:
        run.error = "It has no result: it is under way, or was stopped."
        return
    except NewerFormatError:
        run.status = "newer"
        run.error = "A newer release of Shrink Runner wrote its result.json. Upgrade to read it."
        return
    except _DAMAGE as error:
        run.status = "damaged"
        run.error = f"result.json is damaged: {error}"
        return

    run.invocation = outcome.invocation
    if isinstance(outcome, Failure):
        run.status = "failed"
        run.error = outcome.error
        return
    damaged = _damaged_file(directory, outcome, has_digest=bool(run.identity))
    if damaged:
        run.status = "damaged"
        run.error = f"{damaged} is damaged or missing. The run's command makes it again."
        return
    run.status = "finished"
    run.result = outcome


def _damaged_file(directory: RunDirectory, result: Result, *, has_digest: bool) -> str | None:
    """Name a file that is not the one that the result describes."""
    files: list[FileFigures | UnmeasuredFile] = [*result.files, *result.unmeasured_files]
    for file in files:
        try:
            if file is result.packed and has_digest:
                is_whole = directory.packed_is_whole()
            else:
                is_whole = artifacts.size(directory.path, file.file, file.parts) == file.bytes
        except _DAMAGE:
            is_whole = False
        if not is_whole:
            return file.file
    return None


def _read_name(config: Path) -> str:
    # Parsing the whole file would take longer than all the rest of a run's report.
    entry = _NAME_ENTRY.search(config.read_text("utf-8"))
    if entry is None:
        raise ValueError(f"{config} has no name")
    return str(yaml.safe_load(entry[0])["name"])


def _read_curves(path: Path) -> dict[tuple[str, str], Curve]:
    curves: dict[tuple[str, str], Curve] = defaultdict(list)
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        for row in csv.DictReader(file):
            del row["epoch"]
            step = row.pop("step")
            stage = "finetune" if row.pop("stage") == "finetune" else "train"
            for metric, value in row.items():
                with suppress(TypeError, ValueError):
                    point = (float(step), float(value))
                    if is_plottable(point[0]) and is_plottable(point[1]):
                        curves[stage, metric].append(point)
    return {key: _thinned(points) for key, points in curves.items()}


def is_plottable(value: float) -> bool:
    """Tell whether a value is small enough to compute an axis with. NaN is not."""
    return abs(value) < _LARGEST_PLOTTED


def _thinned(points: Curve) -> Curve:
    """Keep every n-th point, counted from the end so that the last one stays."""
    stride = math.ceil(len(points) / _POINTS_PER_CURVE)
    from_the_end = points[::-stride]
    return from_the_end[::-1]
