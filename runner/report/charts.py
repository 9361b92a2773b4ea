"""Laying points and lines out as an SVG picture's coordinates.

Not matplotlib: a report has thousands of charts, and importing it takes longer than a finished
sweep's whole repeat.
"""

import math
from collections.abc import Callable, Sequence

import attrs

_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 16, 12, 40
_LETTER, _LINE = 6.3, 13
_MOST_LABELS = 24


@attrs.frozen(kw_only=True)
class Dot:
    """`spread` is drawn above and below `y`. `label` is shown where there is room for it."""

    x: float
    y: float
    tip: str
    style: str = ""
    label: str = ""
    spread: float = 0.0


@attrs.frozen
class Line:
    points: Sequence[tuple[float, float]]
    style: str
    tip: str = ""


@attrs.frozen
class Axis:
    title: str
    log: bool = False
    text: Callable[[float], str] = "{:.6g}".format


@attrs.frozen(kw_only=True)
class Chart:
    """All in pixels. `levels` are lines across the whole width."""

    width: int
    height: int
    box: tuple[int, int, int, int]
    x_title: str
    y_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    dots: list[Dot]
    labels: list[tuple[float, float, str]]
    lines: list[Line]
    levels: list[float]


class _Scale:
    def __init__(self, axis: Axis, values: list[float], start: int, end: int) -> None:
        self._axis, self._start, self._end = axis, start, end
        low, high = self._warp(min(values)), self._warp(max(values))
        margin = 0.07 * (high - low)
        if margin < 1e-7 * max(abs(high), 1e-30):
            linear = 0.01 * abs(high) if abs(high) > 1e-30 else 1
            margin = 0.2 if axis.log else linear
        self._low, self._high = low - margin, high + margin

    def _warp(self, value: float) -> float:
        return math.log10(value) if self._axis.log else value

    def __call__(self, value: float) -> float:
        share = (self._warp(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        low, high = self._low, self._high
        if self._axis.log and high - low > 0.8:
            powers = range(math.floor(low), math.ceil(high) + 1, math.ceil((high - low) / 5))
            factors = (1, 2, 5) if high - low < 2.2 else (1,)
            values = [factor * 10.0**power for power in powers for factor in factors]
        else:
            values = _even(10**low, 10**high) if self._axis.log else _even(low, high)
        inside = [
            v for v in values if (v > 0 or not self._axis.log) and low <= self._warp(v) <= high
        ]
        return [(self(value), self._axis.text(value)) for value in inside]


def _even(low: float, high: float) -> list[float]:
    unit = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(
        (unit * factor for factor in (1, 2, 5) if (high - low) / unit / factor <= 6), 10 * unit
    )
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def chart(
    x: Axis,
    y: Axis,
    dots: Sequence[Dot] = (),
    lines: Sequence[Line] = (),
    levels: Sequence[float] = (),
    size: tuple[int, int] = (560, 330),
) -> Chart | None:
    """None if there is nothing to draw."""
    points = [(dot.x, dot.y + sign * dot.spread) for dot in dots for sign in (-1, 1)]
    points += [point for line in lines for point in line.points]
    if not points:
        return None
    box = left, top, right, bottom = _LEFT, _TOP, size[0] - _RIGHT, size[1] - _BOTTOM
    across = _Scale(x, [point[0] for point in points], left, right)
    up = _Scale(y, [*(point[1] for point in points), *levels], bottom, top)
    placed = [
        attrs.evolve(d, x=across(d.x), y=up(d.y), spread=round(up(d.y) - up(d.y + d.spread), 1))
        for d in dots
    ]
    return Chart(
        width=size[0],
        height=size[1],
        box=box,
        x_title=x.title,
        y_title=y.title,
        x_ticks=across.ticks(),
        y_ticks=up.ticks(),
        dots=placed,
        labels=_labels([dot for dot in placed if dot.label][:_MOST_LABELS], box),
        lines=[
            attrs.evolve(line, points=[(across(a), up(b)) for a, b in line.points])
            for line in lines
        ],
        levels=[up(level) for level in levels],
    )


def _labels(dots: list[Dot], box: tuple[int, int, int, int]) -> list[tuple[float, float, str]]:
    """Each label takes the first free place around its dot, or is left out."""
    taken = [(dot.x - 5, dot.y - 5, dot.x + 5, dot.y + 5) for dot in dots]
    found = []
    for dot in dots:
        width = _LETTER * len(dot.label)
        for dx, dy in (
            (7, -7),
            (7, 16),
            (-7 - width, -7),
            (-7 - width, 16),
            (9, 4),
            (-9 - width, 4),
        ):
            left, top, right, bottom = (
                dot.x + dx,
                dot.y + dy - _LINE + 2,
                dot.x + dx + width,
                dot.y + dy,
            )
            inside = left >= box[0] and top >= 0 and right <= box[2] + _RIGHT and bottom <= box[3]
            if inside and not any(
                left < c and a < right and top < d and b < bottom for a, b, c, d in taken
            ):
                taken.append((left, top, right, bottom))
                found.append((round(left, 1), round(bottom, 1), dot.label))
                break
    return found
