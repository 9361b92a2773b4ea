"""Which output of the model each label in the data stands for."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from runner.plugin_api import UserError, suggest

from ...models.hub import from_pretrained

log = logging.getLogger(__name__)
# The type of `data.classes`.
Classes = tuple[str | int, ...] | Literal["sorted"] | None


def number_labels(
    places: Mapping[str, str], trained: Sequence[str], classes: Classes, pretrained: str | None
) -> tuple[tuple[str, ...], dict[str, int]]:
    """The class names in the order of the model's outputs, and each label's number.

    Args:
        places: every label, and where it first stands, for messages.
        trained: the labels of the training data, sorted.
    """
    if classes is None and pretrained and (own := _pretrained_labels(pretrained)):
        numbers = _match(list(places), own)
        unknown = [label for label in places if label not in numbers]
        if not unknown:
            shown = [f'{label} as {n} "{own[n]}"' for label, n in numbers.items()]
            log.info("Labels are those of %s: %s", pretrained, _some(shown))
            return own, numbers
        if not all(name.startswith("LABEL_") for name in own):
            raise UserError(
                f'{places[unknown[0]]}: "{unknown[0]}" is not one of the {len(own)} labels of '
                f"{pretrained}, so the model can't be scored on it.{suggest(unknown[0], own)}\n"
                f"Use its labels or their numbers, 0 to {len(own) - 1}; or list yours in the order "
                "of its outputs, as in data.classes=[bad,good]; or train it on new classes with "
                "data.classes=sorted."
            )
    listed = isinstance(classes, tuple)
    names = tuple(map(str, classes)) if isinstance(classes, tuple) else tuple(trained)
    numbers = {name: number for number, name in enumerate(names)}
    if len(numbers) < len(names):
        raise UserError(f"data.classes={list(names)}: names a class twice. List each once.")
    for label, place in places.items():
        if label not in numbers:
            raise UserError(
                f'{place}: the label "{label}" is not in '
                + ("data.classes." if listed else "the training data. Add or correct it.")
                + suggest(label, names)
            )
    if len(names) < 2:
        raise UserError(
            f'{next(iter(places.values()))}: "{names[0]}" is the only class. Add samples of '
            "another, or list all of the model's classes in data.classes."
        )
    if not listed:
        _refuse_twins(places)
    log.info("Classes, numbered from 0: %s", _some(names))
    return names, numbers


def _refuse_twins(places: Mapping[str, str]) -> None:
    seen: dict[str, str] = {}
    for label, place in places.items():
        if (twin := seen.setdefault(label.casefold(), label)) != label:
            raise UserError(
                f'{place}: the label "{label}" differs from "{twin}" only in case. Spell them '
                "alike or, if they are two classes, list all classes in data.classes."
            )


def _pretrained_labels(name: str) -> tuple[str, ...]:
    config = from_pretrained("AutoConfig", name, "data.pretrained")
    classifier = any("Classification" in kind for kind in config.architectures or ())
    if not classifier or config.num_labels < 2:
        return ()
    return tuple(str(label) for _, label in sorted(config.id2label.items()))


def _match(labels: list[str], own: tuple[str, ...]) -> dict[str, int]:
    """By whole name, else by one of the synonyms that ImageNet's labels list, else by number."""
    wholes, synonyms = defaultdict(set), defaultdict(set)
    for number, name in enumerate(own):
        wholes[_plain(name)].add(number)
        for synonym in name.split(","):
            synonyms[_plain(synonym)].add(number)
    # Where the model's labels are numbers themselves, a number in the data is a name.
    by_number = not any(name.isdecimal() for name in own)
    numbers = {}
    for label in labels:
        found = wholes[_plain(label)] or synonyms[_plain(label)]
        if len(found) == 1:
            numbers[label] = min(found)
        elif by_number and re.fullmatch(r"\d{1,9}", label) and int(label) < len(own):
            numbers[label] = int(label)
    return numbers


def _plain(label: str) -> str:
    return " ".join(label.replace("_", " ").casefold().split())


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:12]) + (f" and {len(items) - 12} more" if items[12:] else "")
