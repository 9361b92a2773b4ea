"""Choose what each of the report's charts shows."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import attrs
from rich import filesize

from runner.report.charts import Axis, Chart, Dot, Line, chart
from runner.report.rows import FileRow
from runner.report.runs import Run
from runner.report.searches import ModuleSensitivity, ReportedSearch, SearchPoint
from runner.runs.pareto import pareto_front

# How many page.css defines.
COLOURS = 10
_SMALL_CHART = (310, 185)
_SEARCH_CHART = (560, 260)
_MOST_CURVE_CHARTS = 6
_MOST_FLOAT_LEVELS = 3
# By whether the recipes are fine-tuned.
_CURVE_COLOURS = {False: "c0", True: "c2"}


def _size_tick(size: float) -> str:
    return filesize.decimal(round(size)).replace(".0 ", " ")


_SIZE_AXIS = Axis("size (log scale)", log=True, text=_size_tick)
_SPEED_AXIS = Axis("speed-up over the float model (log scale)", log=True, text="{:.4g}x".format)
_DIVERGENCE_AXIS = Axis("divergence", log=True, text="{:.2g}".format)


@attrs.frozen
class TradeOff:
    """A plot of the score against size or speed. `front` holds the indices of the best rows."""

    against: Literal["size", "speed"]
    chart: Chart | None
    front: set[int]


@attrs.frozen
class CurveSource:
    """A run whose curves are drawn, under `label` and in `colour`."""

    run: Run
    label: str
    colour: str


def trade_offs(rows: Sequence[FileRow], metric: str, mode: str) -> list[TradeOff]:
    """Plot each file's score against its own size, and against its own paired speed-up."""
    return [_trade_off(rows, "size", metric, mode), _trade_off(rows, "speed", metric, mode)]


def _trade_off(
    rows: Sequence[FileRow], against: Literal["size", "speed"], metric: str, mode: str
) -> TradeOff:
    dots = {}
    for index, row in enumerate(rows):
        dot = _file_dot(row, against)
        if dot:
            dots[index] = dot

    # For the front, lower is better on both axes.
    x_axis, x_sign = {"size": (_SIZE_AXIS, 1), "speed": (_SPEED_AXIS, -1)}[against]
    better, y_sign = {"max": ("higher", -1), "min": ("lower", 1)}[mode]
    usable = [index for index in dots if not rows[index].rejected]
    costs = [(x_sign * dots[index].x, y_sign * dots[index].y) for index in usable]
    front = [usable[position] for position in pareto_front(costs, keep_ties=True)]

    staircase = []
    for first, second in pairwise(dots[index] for index in front):
        staircase += [(first.x, first.y), (second.x, first.y), (second.x, second.y)]

    # The first dots get the best places for their labels.
    floats = [index for index in dots if rows[index].kind == "float"]
    by_importance = dict.fromkeys([*front, *floats, *dots])
    drawn = chart(
        x_axis,
        Axis(f"test {metric} ({better} is better)"),
        dots=[dots[index] for index in by_importance],
        lines=[Line(staircase, "front", "Pareto front")],
        levels=[dots[index].y for index in floats[:_MOST_FLOAT_LEVELS]],
    )
    return TradeOff(against, drawn, set(front))


def _file_dot(row: FileRow, against: str) -> Dot | None:
    if row.score is None or row.bytes is None or row.speedup is None:
        return None
    styles = [row.recipe.colour, row.kind]
    if against == "size":
        x = row.bytes.mean
        amount = filesize.decimal(round(x))
    else:
        x = row.speedup.mean
        amount = f"{row.marks}{x:.2f}x"
        if row.marks:
            styles.append("hollow")
    if row.rejected:
        styles.append("faint")
    name = f"{row.recipe.label} {row.file}".strip()
    return Dot(
        x=x,
        y=row.score.mean,
        spread=row.score.deviation or 0,
        style=" ".join(styles),
        label=row.recipe.label,
        short_label=f"#{row.recipe.number}",
        tip=f"{name}: {row.score.mean:.4f} at {amount}",
    )


def curves(sources: Sequence[CurveSource], stage: str) -> list[Chart]:
    """Draw a chart for each metric that the runs logged in `stage`."""
    lines_by_metric = defaultdict(list)
    for source in sources:
        for (curve_stage, metric), points in source.run.curves.items():
            if curve_stage == stage:
                lines_by_metric[metric].append(Line(points, f"curve {source.colour}", source.label))

    steps = Axis("fine-tuning step" if stage == "finetune" else "step")
    charts = []
    for metric, lines in list(lines_by_metric.items())[:_MOST_CURVE_CHARTS]:
        drawn = chart(steps, Axis(metric), _lone_points(lines), lines, size=_SMALL_CHART)
        if drawn:
            charts.append(drawn)
    return charts


def run_curves(run: Run) -> list[Chart]:
    """Draw one run's training curves, then its fine-tuning curves."""
    training = curves([CurveSource(run, "train", "c0")], "train")
    fine_tuning = curves([CurveSource(run, "finetune", "c1")], "finetune")
    return training + fine_tuning


def _lone_points(lines: list[Line]) -> list[Dot]:
    """Turn each line of a single point, which would not show, into a dot."""
    dots = []
    for line in lines:
        if len(line.points) == 1:
            [(x, y)] = line.points
            dots.append(Dot(x=x, y=y, style=line.style, tip=line.tip))
    return dots


def search_curve(search: ReportedSearch, metric: str) -> Chart | None:
    """Plot the validation score of each recipe that the search built against its size."""
    dots = []
    for recipe in search.recipes:
        if recipe.chosen:
            dots.append(_search_dot(recipe, ".4f", style="c1", label="chosen"))
        else:
            dots.append(_search_dot(recipe, ".4f", style=_CURVE_COLOURS[recipe.finetuned]))
    levels = []
    if math.isfinite(search.float_model.value):
        dots.append(_search_dot(search.float_model, ".4f", style="float", label="float"))
        levels.append(search.float_model.value)
    untrained = [recipe for recipe in search.recipes if not recipe.finetuned]
    line = Line([(recipe.bytes, recipe.value) for recipe in untrained], "curve c0")
    return chart(_SIZE_AXIS, Axis(f"validation {metric}"), dots, [line], levels, _SEARCH_CHART)


def speed_curve(search: ReportedSearch, metric: str) -> Chart | None:
    """Plot the validation score of each file that the search raced against its speed-up."""
    dots: list[Dot] = []
    points: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    for recipe in search.recipes:
        if recipe.speedup is None:
            continue
        points[recipe.finetuned].append((recipe.speedup, recipe.value))
        tip = f"{recipe.label}: {recipe.value:.4f} at {recipe.speedup:.2f}x"
        dot = Dot(x=recipe.speedup, y=recipe.value, tip=tip, style=_CURVE_COLOURS[recipe.finetuned])
        if recipe.chosen:
            dots.insert(0, attrs.evolve(dot, style="c1", label="chosen"))
        else:
            dots.append(dot)
    levels = []
    score = search.float_model.value
    if math.isfinite(score):
        dots.append(Dot(x=1.0, y=score, tip=f"float: {score:.4f}", style="float", label="float"))
        levels.append(score)
    lines = [
        Line(sorted(own), f"curve {_CURVE_COLOURS[finetuned]}") for finetuned, own in points.items()
    ]
    return chart(_SPEED_AXIS, Axis(f"validation {metric}"), dots, lines, levels, _SEARCH_CHART)


def sensitivity(module: ModuleSensitivity) -> Chart | None:
    """Plot the divergence of each of a module's candidates against its size."""
    dots: list[Dot] = []
    for candidate in module.candidates:
        # A candidate that changes nothing has no place on a log scale.
        if not 0 < candidate.value < math.inf:
            continue
        if candidate.chosen:
            dots.insert(0, _search_dot(candidate, ".3g", style="c1"))
        else:
            dots.append(_search_dot(candidate, ".3g", style="c0 faint"))
    return chart(_SIZE_AXIS, _DIVERGENCE_AXIS, dots, size=_SMALL_CHART)


def _search_dot(point: SearchPoint, value_format: str, *, style: str, label: str = "") -> Dot:
    tip = f"{point.label}: {point.value:{value_format}} at {filesize.decimal(point.bytes)}"
    return Dot(x=point.bytes, y=point.value, tip=tip, style=style, label=label)
