"""report.html: one file, which asks the network for nothing. The template escapes all text."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
from rich import filesize

from runner.report import plots
from runner.report.comparison import (
    Group,
    columns,
    comparable,
    comparison_keys,
    float_models,
    recipes,
)
from runner.report.plots import COLOURS, Entry
from runner.report.runs import Run
from runner.runs import fingerprint as fp
from runner.system.atomic import atomic_path


def write_page(runs: list[Run], path: Path) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("runner.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["size"] = filesize.decimal
    pieces = environment.get_template("page.html").generate(
        root=path.parent.resolve().name,
        runs=runs,
        anchors={run.folder: f"run-{number}" for number, run in enumerate(runs)},
        counts=Counter(run.status for run in runs),
        sections=(_section(found) for found in comparable(runs)),
        plots=plots,
    )
    with (
        atomic_path(path) as partial,
        partial.open("w", encoding="utf-8", errors="replace") as file,
    ):
        file.writelines(pieces)


def _section(runs: list[Run]) -> dict[str, Any]:
    groups = recipes(sorted(runs, key=lambda run: run.packed.bytes if run.packed else 0))
    floats = float_models(runs)
    keys = [key for key in columns(runs) if key != "seed"]
    of_training = [key for key in fp.of_training(dict.fromkeys(keys)) if key != "name"]
    outer = [key for key in keys if key.split(".")[0] != "optimization"]
    entries = [
        Entry(
            group,
            "packed",
            _label(
                str(group.runs[0].settings.get("optimization", group.runs[0].folder)), group, outer
            ),
            f"c{index if len(groups) <= COLOURS else 0}",
        )
        for index, group in enumerate(groups)
    ]
    entries += [Entry(g, "float", _label("float", g, of_training), "float") for g in floats]
    by_size, smallest = plots.trade_off(entries, "bytes")
    by_latency, fastest = plots.trade_off(entries, "latency_ms")
    trainings = list(_trainings(floats, of_training))
    return {
        "first": runs[0],
        "about": comparison_keys(runs[0].settings),
        "keys": keys,
        "of_training": of_training,
        "entries": entries,
        "plots": {"Score against size": by_size, "Score against latency": by_latency},
        "fronts": {"size": smallest, "latency": fastest},
        "trainings": trainings[:COLOURS],
        "more_trainings": len(trainings) > COLOURS,
    }


def _label(start: str, group: Group, keys: list[str]) -> str:
    settings = group.runs[0].settings
    return " ".join([start, *(f"{k.split('.')[-1]}={settings[k]}" for k in keys if k in settings)])


def _trainings(floats: list[Group], keys: list[str]) -> Iterator[tuple[Run, str, str]]:
    runs = (
        (run, group)
        for group in floats
        for run in sorted(group.runs, key=lambda run: str(run.identity.get("seed")).zfill(20))
        if run.curves
    )
    for index, (run, group) in enumerate(runs):
        yield run, _label(f"seed {run.identity.get('seed')}", group, keys), f"c{index}"
