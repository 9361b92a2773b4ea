"""JSON files that carry the version of their format."""

import json
import math
from pathlib import Path
from typing import Any

from runner.errors import UserError
from runner.system.atomic import write_text

# Of result.json, search.json, eval.json and benchmark.json. Added keys do not raise it.
FORMAT = 1


class NewerFormatError(UserError):
    """A later release wrote this file. It must be neither read nor replaced."""


def write(path: Path, content: dict[str, Any]) -> None:
    """Write `content` and the version atomically. NaN and infinity become null."""
    versioned = _without_non_finite({"format": FORMAT, **content})
    write_text(path, json.dumps(versioned, indent=1, allow_nan=False) + "\n")


def read(path: Path) -> dict[str, Any]:
    """Return the content. Raise OSError if there is no file, and ValueError if it is damaged."""
    content = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise ValueError("it has no format version")
    if content["format"] > FORMAT:
        raise NewerFormatError(
            f"{path} has format {content['format']}, from a newer release of Shrink Runner. "
            "Upgrade to read it."
        )
    return content


def _without_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
