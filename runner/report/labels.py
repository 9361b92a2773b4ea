"""Place labels beside a chart's dots, so that none covers a dot or another label."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len

# In pixels, of the monospace font that page.css gives to labels.
_LETTER_WIDTH = 6.7
_LINE_HEIGHT = 14
_DOT_RADIUS = 5
_LONGEST_LABEL = 26
_MOST_LABELS = 30


class Box(NamedTuple):
    """A rectangle in pixels. `top` is less than `bottom`."""

    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "Box") -> bool:
        across = self.left < other.right and other.left < self.right
        down = self.top < other.bottom and other.top < self.bottom
        return across and down

    def holds(self, other: "Box") -> bool:
        across = self.left <= other.left and other.right <= self.right
        down = self.top <= other.top and other.bottom <= self.bottom
        return across and down


class Anchor(NamedTuple):
    """A dot's centre, and the texts that may label it, the best one first."""

    x: float
    y: float
    texts: Sequence[str]


class Label(NamedTuple):
    text: str
    box: Box


def place_labels(anchors: Sequence[Anchor], area: Box) -> list[Label]:
    """Label the first dots with the first of their texts that finds room. No text is cut."""
    taken = [_dot_box(anchor) for anchor in anchors]
    labels = []
    for anchor in anchors[:_MOST_LABELS]:
        label = _first_free_label(anchor, taken, area)
        if label:
            labels.append(label)
            left, top, right, bottom = label.box
            # A letter's room on each side keeps two labels from reading as one.
            taken.append(Box(left - _LETTER_WIDTH, top, right + _LETTER_WIDTH, bottom))
    return labels


def _dot_box(anchor: Anchor) -> Box:
    x, y, _ = anchor
    return Box(x - _DOT_RADIUS, y - _DOT_RADIUS, x + _DOT_RADIUS, y + _DOT_RADIUS)


def _first_free_label(anchor: Anchor, taken: list[Box], area: Box) -> Label | None:
    for text in anchor.texts:
        letters = cell_len(text)
        if not 0 < letters <= _LONGEST_LABEL:
            continue
        for box in _places_around(anchor, letters * _LETTER_WIDTH):
            if area.holds(box) and not any(box.overlaps(other) for other in taken):
                return Label(text, box)
    return None


def _places_around(anchor: Anchor, width: float) -> list[Box]:
    gap = _DOT_RADIUS + 2
    to_the_right = anchor.x + gap
    to_the_left = anchor.x - gap - width
    centred = anchor.x - width / 2
    level = anchor.y - _LINE_HEIGHT / 2
    above = anchor.y - gap - _LINE_HEIGHT
    below = anchor.y + gap
    corners = [(centred, above), (centred, below), (to_the_right, level), (to_the_left, level)]
    corners += [(anchor.x, above), (anchor.x, below)]
    corners += [(anchor.x - width, above), (anchor.x - width, below)]
    return [Box(left, top, left + width, top + _LINE_HEIGHT) for left, top in corners]
