"""Decide which output of the model each label in the data stands for."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from runner.plugin_api import UserError, first_few, suggest

from ...models.hub import from_pretrained

log = logging.getLogger(__name__)
_LISTED_LABELS = 12
# The type of `data.classes`.
Classes = tuple[str | int, ...] | Literal["sorted"] | None


def number_labels(
    places: Mapping[str, str], trained: Sequence[str], classes: Classes, pretrained: str | None
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the class names in the order of the model's outputs, and each label's number.

    Args:
        places: every label, and where it first stands, for messages.
        trained: the labels of the training data, sorted.
    """
    if classes is None and pretrained:
        matched = _number_as_pretrained(places, pretrained)
        if matched:
            return matched

    listed = isinstance(classes, tuple)
    names = tuple(trained)
    if isinstance(classes, tuple):
        names = tuple(map(str, classes))
    numbers = {name: number for number, name in enumerate(names)}
    if len(numbers) < len(names):
        raise UserError(f"data.classes={list(names)}: names a class twice. List each once.")
    for label, place in places.items():
        if label not in numbers:
            where = "data.classes." if listed else "the training data. Add or correct it."
            raise UserError(
                f'{place}: the label "{label}" is not in {where}{suggest(label, names)}'
            )
    if len(names) < 2:
        raise UserError(
            f'{next(iter(places.values()))}: "{names[0]}" is the only class. Add samples of '
            "another, or list all of the model's classes in data.classes."
        )
    if not listed:
        _refuse_case_variants(places)
        _warn_of_lookalikes(places)
    log.info("Classes, numbered from 0: %s", _abbreviate(names))
    return names, numbers


def _number_as_pretrained(
    places: Mapping[str, str], pretrained: str
) -> tuple[tuple[str, ...], dict[str, int]] | None:
    """Match the labels to a pretrained classifier's. None if it has no names to go by."""
    model_labels = _pretrained_labels(pretrained)
    if not model_labels:
        return None
    numbers = _match(list(places), model_labels)
    unknown = [label for label in places if label not in numbers]
    if not unknown:
        shown = [f'{label} as {n} "{model_labels[n]}"' for label, n in numbers.items()]
        log.info("Labels are those of %s: %s", pretrained, _abbreviate(shown))
        return model_labels, numbers
    if all(name.startswith("LABEL_") for name in model_labels):
        return None
    label = unknown[0]
    raise UserError(
        f'{places[label]}: "{label}" is not one of the {len(model_labels)} labels of '
        f"{pretrained}, so the model can't be scored on it.{suggest(label, model_labels)}\n"
        f"Use its labels or their numbers, 0 to {len(model_labels) - 1}; or list yours in the "
        "order of its outputs, as in data.classes=[bad,good]; or train it on new classes with "
        "data.classes=sorted."
    )


def _refuse_case_variants(places: Mapping[str, str]) -> None:
    seen: dict[str, str] = {}
    for label, place in places.items():
        twin = seen.setdefault(label.casefold(), label)
        if twin != label:
            raise UserError(
                f'{place}: the label "{label}" differs from "{twin}" only in case. Spell them '
                "alike or, if they are two classes, list all classes in data.classes."
            )


def _warn_of_lookalikes(places: Mapping[str, str]) -> None:
    """Point out labels that differ only in a final period, spacing or the width of letters."""
    seen: dict[str, str] = {}
    for label, place in places.items():
        words = unicodedata.normalize("NFKC", label).rstrip(".").split()
        twin = seen.setdefault(" ".join(words), label)
        if twin != label:
            log.warning(
                '%s: "%s" and "%s" are read as two classes. If they are one, spell them alike.',
                place,
                label,
                twin,
            )


def is_classifier(pretrained: str) -> bool:
    config = from_pretrained("AutoConfig", pretrained, "data.pretrained")
    return any("Classification" in kind for kind in config.architectures or ())


def _pretrained_labels(name: str) -> tuple[str, ...]:
    config = from_pretrained("AutoConfig", name, "data.pretrained")
    if not is_classifier(name) or config.num_labels < 2:
        return ()
    return tuple(str(label) for _, label in sorted(config.id2label.items()))


def _match(labels: list[str], model_labels: tuple[str, ...]) -> dict[str, int]:
    """Match by whole name, else by one of the synonyms that ImageNet lists, else by number."""
    by_name = defaultdict(set)
    by_synonym = defaultdict(set)
    for number, name in enumerate(model_labels):
        by_name[_normalize(name)].add(number)
        for synonym in name.split(","):
            by_synonym[_normalize(synonym)].add(number)
    # Where the model's labels are numbers themselves, a number in the data is a name.
    by_number = not any(name.isdecimal() for name in model_labels)
    numbers = {}
    for label in labels:
        found = by_name[_normalize(label)] or by_synonym[_normalize(label)]
        if len(found) == 1:
            numbers[label] = min(found)
        elif by_number and re.fullmatch(r"\d{1,9}", label) and int(label) < len(model_labels):
            numbers[label] = int(label)
    return numbers


def _normalize(label: str) -> str:
    return " ".join(label.replace("_", " ").casefold().split())


def _abbreviate(items: Sequence[str]) -> str:
    return first_few(items, _LISTED_LABELS)
