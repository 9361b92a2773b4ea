"""The report's charts."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import attrs
from rich import filesize

from runner.report.charts import Axis, Chart, Dot, Line, chart
from runner.report.comparison import Group, pareto
from runner.report.runs import Run
from runner.report.searches import Search, Sensitivity

COLOURS = 10
_SMALL = (310, 185)
_MOST_CURVE_CHARTS = 6
_SIZE = Axis(
    "size (log scale)", True, lambda count: filesize.decimal(round(count)).replace(".0 ", " ")
)
_COSTS = {"bytes": _SIZE, "latency_ms": Axis("latency in ms (log scale)", True)}


@attrs.frozen
class Entry:
    """A row of a section's table, and a dot in its plots. `side` is `packed` or `float`."""

    group: Group
    side: str
    label: str
    style: str


def _dot(entry: Entry, cost: str) -> Dot | None:
    x, y = entry.group.spread(entry.side, cost), entry.group.spread(entry.side, "score")
    if x is None or y is None:
        return None
    noisy = cost == "latency_ms" and entry.group.contended
    amount = filesize.decimal(round(x.mean)) if cost == "bytes" else f"{x.mean:.3f} ms"
    return Dot(
        x=x.mean,
        y=y.mean,
        spread=y.deviation or 0,
        style=f"{entry.style} hollow" if noisy else entry.style,
        label=entry.label if len(entry.label) <= 28 else f"{entry.label[:13]}…{entry.label[-14:]}",
        tip=f"{entry.label}: {y.mean:.4f} at {amount}",
    )


def trade_off(entries: Sequence[Entry], cost: str) -> tuple[Chart | None, set[int]]:
    """Score against `cost`, and the indices of the entries on the Pareto front."""
    run = entries[0].group.runs[0]
    sign = 1 if run.mode == "max" else -1
    dots = {index: dot for index, entry in enumerate(entries) if (dot := _dot(entry, cost))}
    front = pareto(dots, lambda index: (dots[index].x, sign * dots[index].y))
    best = [dots[index] for index in front]
    steps = [point for a, b in pairwise(best) for point in ((a.x, a.y), (b.x, a.y), (b.x, b.y))]
    on_front = set(front)
    floats = [index for index in dots if entries[index].side == "float"]
    # Labels go to the first dots, as long as there is room.
    order = sorted(dots, key=lambda i: (i not in on_front, entries[i].side != "float"))
    plot = chart(
        _COSTS[cost],
        Axis(f"test {run.metric} ({'higher' if sign > 0 else 'lower'} is better)"),
        [dots[index] for index in order],
        [Line(steps, "front", "Pareto front")],
        [dots[index].y for index in floats[:3]],
    )
    return plot, on_front


def curves(runs: Sequence[tuple[Run, str, str]], stage: str) -> list[Chart]:
    """One chart for each metric that the runs logged. Each run comes with a name and a style."""
    lines = defaultdict(list)
    for run, name, style in runs:
        for (at, metric), points in run.curves.items():
            if at == stage:
                lines[metric].append(Line(points, f"curve {style}", name))
    steps = Axis("fine-tuning step" if stage == "finetune" else "step")
    charts = (
        chart(steps, Axis(metric), _lone_points(lines[metric]), lines[metric], size=_SMALL)
        for metric in list(lines)[:_MOST_CURVE_CHARTS]
    )
    return [found for found in charts if found]


def _lone_points(lines: list[Line]) -> list[Dot]:
    alone = (line for line in lines if len(line.points) == 1)
    return [Dot(x=a.points[0][0], y=a.points[0][1], style=a.style, tip=a.tip) for a in alone]


def search_curve(search: Search, metric: str) -> Chart | None:
    known = [search.float_model] if math.isfinite(search.float_model.value) else []
    dots = [
        Dot(
            x=option.bytes,
            y=option.value,
            tip=f"{option.label}: {option.value:.4f} at {filesize.decimal(option.bytes)}",
            style="float" if option in known else "c1" if option.chosen else "c0",
            label="float" if option in known else "chosen" if option.chosen else "",
        )
        for option in (*search.recipes, *known)
    ]
    line = Line([(option.bytes, option.value) for option in search.recipes], "curve c0")
    levels = [option.value for option in known]
    return chart(_SIZE, Axis(f"validation {metric or 'score'}"), dots, [line], levels, (560, 260))


def sensitivity(module: Sensitivity) -> Chart | None:
    """A candidate that changes nothing has no place on a log scale."""
    dots = [
        Dot(
            x=option.bytes,
            y=option.value,
            tip=f"{option.label}: {option.value:.3g} at {filesize.decimal(option.bytes)}",
            style="c1" if option.chosen else "c0 faint",
        )
        for option in sorted(module.candidates, key=lambda option: not option.chosen)
        if 0 < option.value < math.inf
    ]
    return chart(_SIZE, Axis("divergence", True, "{:.2g}".format), dots, size=_SMALL)
