"""Reading run directories for the report. Any of their files may be missing or damaged."""

import csv
import json
import math
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import attrs
import yaml

from runner.report.searches import Search, read_search
from runner.runs import results
from runner.runs.directory import RunDirectory
from runner.runs.fingerprint import Identity, without

Curve = list[tuple[float, float]]
DAMAGE = (OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)
_POINTS_PER_CURVE = 60
# A search's list has over a hundred keys. The report draws its entries instead.
_CANDIDATES = "optimization.candidates"
_RECIPE = re.compile(r"\+*optimization(=|\.(global_config\.|module_(name|type)_configs\.)?)")


def _score(value: Any) -> float | None:
    return float(value) if value is not None and abs(value) < 1e100 else None


def _measured(_: object, field: "attrs.Attribute[Any]", value: Any) -> None:
    if not (isinstance(value, int | float) and 1e-9 < value < 1e18):
        raise ValueError(f"{field.name} is {value!r}")


@attrs.frozen
class Figures:
    score: float | None = attrs.field(converter=_score)
    val_score: float | None = attrs.field(converter=_score)
    bytes: int = attrs.field(validator=_measured)
    latency_ms: float = attrs.field(validator=_measured)
    backend: str | None


@attrs.frozen
class Module:
    name: str
    type: str
    method: str
    bits: int
    sparsity: float
    bytes: int
    kernel: str
    remark: str


@attrs.define(kw_only=True)
class Run:
    """`settings` is `identity` as people read it. `curves` are by stage and metric."""

    folder: str
    status: Literal["finished", "failed", "damaged", "unfinished"] = "unfinished"
    identity: Identity = attrs.field(factory=dict)
    settings: dict[str, Any] = attrs.field(factory=dict)
    command: str = ""
    error: str = ""
    metric: str = ""
    mode: str = "max"
    float: Figures | None = None
    packed: Figures | None = None
    contended: bool = False
    modules: list[Module] = attrs.field(factory=list)
    notes: list[str] = attrs.field(factory=list)
    curves: dict[tuple[str, str], Curve] = attrs.field(factory=dict)
    search: Search | None = None


def find_runs(root: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(root):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if "run.json" in files or "result.json" in files:
            yield Path(parent)
            folders[:] = [name for name in folders if name != "archive"]


def read_run(folder: Path, root: Path) -> Run:
    files = RunDirectory(folder)
    run = Run(folder=folder.relative_to(root).as_posix())
    with suppress(*DAMAGE):
        if state := files.state(strict=False):
            run.identity = dict(state.identity.items())
    try:
        run = _with_result(run, results.read(files.result))
    except FileNotFoundError:
        run.error = "It has no result: it is under way, or was stopped."
    except DAMAGE as error:
        run.status, run.error = "damaged", f"result.json is damaged: {error}"
    if not run.command and files.config.exists():
        run.command = shlex.join(["runner", "--config-dir", str(folder), "--config-name", "config"])
    run.settings = _settings(run, files.config)
    with suppress(*DAMAGE, csv.Error):
        run.curves = _curves(files.metrics)
    try:
        run.search = read_search(folder / "optimization" / "search.json")
    except (*DAMAGE, IndexError) as error:
        run.notes.append(f"optimization/search.json is damaged: {error}")
    return run


def _with_result(run: Run, result: results.Result) -> Run:
    run = attrs.evolve(run, status=result["status"], command=str(result.get("command") or ""))
    if run.status == "failed":
        return attrs.evolve(run, error=str(result.get("error")))
    float_, packed = (
        Figures(*map(result[side].get, attrs.fields_dict(Figures)))
        for side in ("baseline", "optimized")
    )
    return attrs.evolve(
        run,
        metric=str(result["metric"]),
        mode="min" if result.get("mode") == "min" else "max",
        float=float_,
        packed=packed,
        contended=bool(result.get("benchmark", {}).get("contended")),
        modules=[_module(row) for row in result.get("modules", [])],
        notes=[str(note) for note in result.get("notes", [])],
    )


def _module(row: dict[str, Any]) -> Module:
    remarks = (row.get(key) for key in ("skipped", "note", "no_kernel"))
    return Module(
        name=str(row["name"] or "(the model)"),
        type=str(row["type"]),
        method=" + ".join(row["methods"]) or "float",
        bits=int(row["bits"]),
        sparsity=float(row["sparsity"]),
        bytes=int(row["bytes"]),
        kernel=str(row.get("kernel") or ""),
        remark="; ".join(filter(None, remarks)),
    )


def _settings(run: Run, config: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    # Parsing the whole file would take longer than all the rest of a run's report.
    with suppress(*DAMAGE, yaml.YAMLError):
        if entry := re.search(r"^name:.*(\n( .*)?$)*", config.read_text("utf-8"), re.MULTILINE):
            found["name"] = str(yaml.safe_load(entry[0])["name"])
    for key, value in run.identity.items():
        parent, _, last = key.rpartition(".")
        if key.startswith(_CANDIDATES):
            continue
        if key == "data._target_" and value is None:
            found["data"] = "from_model"
        elif last == "_target_":
            found[parent] = re.sub(r"^\S*\.", "", str(value))
        elif last.isdigit() and not key.startswith("optimization."):
            found[parent] = f"{found[parent]}, {value}" if parent in found else str(value)
        else:
            found[key] = value if isinstance(value, str | int | float) else json.dumps(value)
    if recipe := _recipe(run):
        found["optimization"] = recipe
    return found


def _recipe(run: Run) -> str:
    """The recipe as the command names it, else by what it holds."""
    words: list[str] = []
    with suppress(ValueError):
        words = [word for word in shlex.split(run.command) if _RECIPE.match(word)]
    if run.identity and not any(word.startswith("optimization=") for word in words):
        held = {key: value for key, value in run.identity.items() if _RECIPE.match(key)}
        if any(key.startswith(_CANDIDATES) for key in held):
            # Null is "float" in a rule, and "no limit" in a budget.
            unset = [key for key, value in held.items() if value is None and key.count(".") == 1]
            held = without(held, (_CANDIDATES, *unset))
            words = ["auto"]
        else:
            words = [] if held else ["none"]
        words += [f"{key}={json.dumps(value)}" for key, value in held.items()]
    return " ".join(_RECIPE.sub("", word, 1) for word in words)


def _curves(path: Path) -> dict[tuple[str, str], Curve]:
    found: dict[tuple[str, str], Curve] = defaultdict(list)
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        for row in csv.DictReader(file):
            step, stage, _ = row.pop("step"), row.pop("stage"), row.pop("epoch")
            for name, value in row.items():
                with suppress(TypeError, ValueError):
                    point = (float(step), float(value))
                    if abs(point[0]) < 1e30 and abs(point[1]) < 1e30:
                        found["finetune" if stage == "finetune" else "train", name].append(point)
    # Counted from the end, so that the last point stays.
    return {
        key: points[:: -math.ceil(len(points) / _POINTS_PER_CURVE)][::-1]
        for key, points in found.items()
    }
