"""Lay points and lines out in the coordinates of an SVG picture.

Not matplotlib: a report has thousands of charts, and importing it takes longer than a finished
sweep's whole repeat.
"""

import math
from collections.abc import Callable, Sequence

import attrs

from runner.report.labels import Anchor, Box, Label, place_labels

# The room around the plotted area, in pixels.
_LEFT_MARGIN = 66
_RIGHT_MARGIN = 24
_TOP_MARGIN = 12
_BOTTOM_MARGIN = 40
_MOST_TICK_STEPS = 6


@attrs.frozen(kw_only=True)
class Dot:
    """A point with a tooltip.

    Attributes:
        style: classes in page.css.
        label, short_label: the first of them that finds room is written beside the dot.
        spread: the length of a bar above and below it.
    """

    x: float
    y: float
    tip: str
    style: str = ""
    label: str = ""
    short_label: str = ""
    spread: float = 0.0


@attrs.frozen
class Line:
    points: Sequence[tuple[float, float]]
    style: str
    tip: str = ""


@attrs.frozen
class Axis:
    """`text` formats the value of a tick."""

    title: str
    log: bool = False
    text: Callable[[float], str] = "{:.6g}".format


@attrs.frozen(kw_only=True)
class Chart:
    """A chart in pixels. `box` is the plotted area, and `levels` are lines across all of it."""

    width: int
    height: int
    box: Box
    x_title: str
    y_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    dots: list[Dot]
    labels: list[Label]
    lines: list[Line]
    levels: list[float]


class _Scale:
    """Map the values along an axis to the pixels from `start` to `end`."""

    def __init__(self, axis: Axis, values: list[float], start: float, end: float) -> None:
        self._axis = axis
        self._start = start
        self._end = end
        low = self._position(min(values))
        high = self._position(max(values))
        margin = self._margin(low, high)
        self._low = low - margin
        self._high = high + margin

    def _position(self, value: float) -> float:
        """Return where a value lies along the axis: on a log scale, its logarithm."""
        if self._axis.log:
            return math.log10(value)
        return value

    def _margin(self, low: float, high: float) -> float:
        margin = 0.07 * (high - low)
        if margin >= 1e-7 * max(abs(high), 1e-30):
            return margin
        # All values are the same, as far as a tick could tell.
        if self._axis.log:
            return 0.2
        if abs(high) > 1e-30:
            return 0.01 * abs(high)
        return 1

    def pixel(self, value: float) -> float:
        share = (self._position(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        """Return the pixel and the text of each tick."""
        if not self._axis.log:
            values = _even_ticks(self._low, self._high)
        elif self._high - self._low > 0.8:
            values = _decade_ticks(self._low, self._high)
        else:
            values = _even_ticks(10**self._low, 10**self._high)
        inside = [value for value in values if self._low <= self._position(value) <= self._high]
        return [(self.pixel(value), self._axis.text(value)) for value in inside]


def _even_ticks(low: float, high: float) -> list[float]:
    """Step from `low` to `high` by 1, 2 or 5 times a power of ten."""
    unit = 10.0 ** math.floor(math.log10((high - low) / _MOST_TICK_STEPS))
    for factor in (1, 2, 5, 10):
        step = unit * factor
        if (high - low) / step <= _MOST_TICK_STEPS:
            break
    return [count * step for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _decade_ticks(low_power: float, high_power: float) -> list[float]:
    """List powers of ten, and over a short range also twice and five times each."""
    decades = high_power - low_power
    powers = range(math.floor(low_power), math.ceil(high_power) + 1, math.ceil(decades / 5))
    factors = (1, 2, 5) if decades < 2.2 else (1,)
    return [factor * 10.0**power for power in powers for factor in factors]


def chart(
    x: Axis,
    y: Axis,
    dots: Sequence[Dot] = (),
    lines: Sequence[Line] = (),
    levels: Sequence[float] = (),
    size: tuple[int, int] = (560, 330),
) -> Chart | None:
    """Fit the axes to the dots and lines, and convert all to pixels. Return None if it is empty."""
    points = [point for line in lines for point in line.points]
    for dot in dots:
        points += [(dot.x, dot.y - dot.spread), (dot.x, dot.y + dot.spread)]
    if not points:
        return None

    width, height = size
    box = Box(_LEFT_MARGIN, _TOP_MARGIN, width - _RIGHT_MARGIN, height - _BOTTOM_MARGIN)
    x_scale = _Scale(x, [point[0] for point in points], box.left, box.right)
    y_scale = _Scale(y, [*(point[1] for point in points), *levels], box.bottom, box.top)

    placed_dots = []
    for dot in dots:
        centre = y_scale.pixel(dot.y)
        spread = round(centre - y_scale.pixel(dot.y + dot.spread), 1)
        placed_dots.append(attrs.evolve(dot, x=x_scale.pixel(dot.x), y=centre, spread=spread))
    placed_lines = []
    for line in lines:
        pixels = [(x_scale.pixel(point[0]), y_scale.pixel(point[1])) for point in line.points]
        placed_lines.append(attrs.evolve(line, points=pixels))

    anchors = [Anchor(dot.x, dot.y, (dot.label, dot.short_label)) for dot in placed_dots]
    return Chart(
        width=width,
        height=height,
        box=box,
        x_title=x.title,
        y_title=y.title,
        x_ticks=x_scale.ticks(),
        y_ticks=y_scale.ticks(),
        dots=placed_dots,
        labels=place_labels(anchors, Box(box.left, 0, width, box.bottom)),
        lines=placed_lines,
        levels=[y_scale.pixel(level) for level in levels],
    )
