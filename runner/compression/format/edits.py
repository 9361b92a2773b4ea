"""Write edits into the manifest, and read them back. Only the classes listed here are built."""

from typing import Any

import attrs
from torch import nn

from runner.compression.attached.edits import Edit, Edits, edits_of
from runner.compression.attached.folding import Fold
from runner.compression.attached.raw_weights import RawWeight
from runner.compression.attached.resizing import Resize
from runner.errors import UserError
from runner.parsing.schema import structure

# By the name of the module: each edit's name under `_NAME_KEY`, and its fields.
EditRecords = dict[str, list[dict[str, Any]]]

_NAME_KEY = "edit"
_CLASSES: dict[str, type[Edit]] = {cls.name: cls for cls in (Fold, RawWeight, Resize)}


def record_edits(model: nn.Module) -> EditRecords:
    """Describe the edits that the model's modules have had."""
    records: EditRecords = {}
    for name, module in model.named_modules():
        for edit in edits_of(module):
            fields = attrs.asdict(edit)  # type: ignore[arg-type]
            records.setdefault(name, []).append({_NAME_KEY: edit.name, **fields})
    return records


def read_edits(records: EditRecords) -> Edits:
    """Undo `record_edits`. Raise a `UserError` for an edit that is unknown or malformed."""
    return {name: [_read_edit(record) for record in own] for name, own in records.items()}


def _read_edit(record: dict[str, Any]) -> Edit:
    fields = dict(record)
    name = str(fields.pop(_NAME_KEY, None))
    if name not in _CLASSES:
        raise UserError(f"it needs the edit {name!r:.60}, which this version lacks")
    return structure(fields, _CLASSES[name], name)
