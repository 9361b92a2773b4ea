"""The record of a run's inputs: its parts, its file, and the comparison with the present."""

import glob
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self

import attrs
import cattrs

from runner.runs import json_files
from runner.runs.inputs import code, files, hub
from runner.runs.inputs.files import Absence, FileState, Listing
from runner.system import file_watch

# The inputs that decide the float model, and those that only decide what is made from it.
Part = Literal["float_model", "compression"]
PARTS: tuple[Part, ...] = ("float_model", "compression")

# Another CPU may round the same preprocessing otherwise.
_ROUNDING = 1e-5
_converter = cattrs.Converter(detailed_validation=False)


@attrs.frozen
class BatchDigest:
    """One real batch.

    Attributes:
        exact: a digest of its shapes, its types and its integers.
        floats: for each float tensor, its norm and a weighted sum of its values.
    """

    exact: str
    floats: list[tuple[float, float]]

    def is_like(self, other: Self) -> bool:
        if self.exact != other.exact:
            return False
        for (norm, total), (other_norm, other_total) in zip(self.floats, other.floats, strict=True):
            if math.dist((norm, total), (other_norm, other_total)) > _ROUNDING * norm:
                return False
        return True


@attrs.define
class Inputs:
    """Files and absences by path, listings by pattern, libraries by name, and batches by split."""

    files: dict[str, FileState] = attrs.field(factory=dict)
    listings: dict[str, Listing] = attrs.field(factory=dict)
    libraries: dict[str, code.Library] = attrs.field(factory=dict)
    commits: list[hub.HubCommit] = attrs.field(factory=list)
    batches: dict[str, BatchDigest] = attrs.field(factory=dict)
    absent: dict[str, Absence] = attrs.field(factory=dict)

    def add(self, other: Self) -> None:
        """Take over the entries that only `other` has."""
        self.files = other.files | self.files
        self.listings = other.listings | self.listings
        self.absent = other.absent | self.absent
        self.libraries = other.libraries | self.libraries
        self.batches = other.batches | self.batches
        known = {(used.name, used.commit) for used in self.commits}
        self.commits += [used for used in other.commits if (used.name, used.commit) not in known]

    def without(self, other: Self) -> "Inputs":
        """Return the entries that `other` does not have."""
        return Inputs(
            files=_without(self.files, other.files),
            listings=_without(self.listings, other.listings),
            libraries=_without(self.libraries, other.libraries),
            commits=[used for used in self.commits if used not in other.commits],
            batches=_without(self.batches, other.batches),
            absent=_without(self.absent, other.absent),
        )

    def changes(self, loaded: list[hub.HubCommit] | None = None) -> list[str]:
        """Say what is not as recorded, but for the batches. This needs no torch and no network."""
        with file_watch.paused():
            return [change for change in self._compare(loaded or []) if change]

    def _compare(self, loaded: list[hub.HubCommit]) -> Iterator[str | None]:
        for used in self.commits:
            yield hub.commit_change(used, loaded)
        for name, library in self.libraries.items():
            yield code.library_change(name, library)
        for pattern, listing in self.listings.items():
            yield files.listing_change(pattern, listing)
        for path in self.absent:
            yield files.absence_change(path)
        for path, state in self.files.items():
            yield files.file_change(path, state)


@attrs.define
class InputRecord:
    """The content of inputs.json.

    Attributes:
        folder: the working directory. Paths that start from it move with the project.
        made_with: versions of this package and of its own libraries. They are never compared.
    """

    float_model: Inputs = attrs.field(factory=Inputs)
    compression: Inputs = attrs.field(factory=Inputs)
    folder: str = attrs.field(factory=os.getcwd)
    made_with: dict[str, str] = attrs.field(factory=dict)

    def part(self, name: Part) -> Inputs:
        if name == "float_model":
            return self.float_model
        return self.compression

    def whole(self) -> Inputs:
        inputs = Inputs()
        inputs.add(self.float_model)
        inputs.add(self.compression)
        return inputs


def write(path: Path, record: InputRecord) -> None:
    with file_watch.paused():
        json_files.write(path, attrs.asdict(record))


def read(path: Path) -> InputRecord | None:
    """Return None if there is no file. A damaged one gives a record that nothing matches."""
    try:
        with file_watch.paused():
            return structure(json_files.read(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except json_files.NewerFormatError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError):
        return InputRecord(Inputs({str(path.absolute()): FileState(files.UNKNOWN)}))


def structure(content: dict[str, Any]) -> InputRecord:
    """Build a record from stored values, for the present working directory."""
    fields = {name: content[name] for name in attrs.fields_dict(InputRecord)}
    record = _converter.structure(fields, InputRecord)
    _follow_project(record)
    return record


def summary(changes: list[str]) -> str:
    """Join the first few changes into a phrase."""
    text = "; ".join(changes[:3])
    if len(changes) > 3:
        text += f"; and {len(changes) - 3:,} more"
    return text


def _without(entries: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    return {key: entry for key, entry in entries.items() if key not in others}


def _follow_project(record: InputRecord) -> None:
    """If the working directory is a copy of the recorded one, refer to the copy's files."""
    old = record.folder
    new = str(Path.cwd())
    record.folder = new
    if old == new:
        return
    recorded = record.whole().files
    if not any(Path(path).exists() for path in _moved(recorded, old, new).keys() - recorded.keys()):
        return
    for inputs in map(record.part, PARTS):
        inputs.files = _moved(inputs.files, old, new)
        inputs.absent = _moved(inputs.absent, old, new)
        inputs.listings = _moved(inputs.listings, glob.escape(old), glob.escape(new))


def _moved(entries: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    """Give each entry the paths that code which runs in `new` instead of `old` may mean."""
    moved = {}
    for path, entry in entries.items():
        is_inside = path.startswith(old + os.sep)
        if not (entry.relative or is_inside):
            moved[path] = entry
            continue
        moved[os.path.normpath(Path(new, os.path.relpath(path, old)))] = entry
        if entry.relative or path.endswith(".py"):
            continue
        # An absolute path may be written out, or be made from `__file__`. So both places count,
        # though the old one may be gone.
        moved[path] = entry if isinstance(entry, Absence) else attrs.evolve(entry, temporary=True)
    return moved
