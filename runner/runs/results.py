"""result.json. docs/formats.md lists its keys."""

import json
import math
from pathlib import Path
from typing import Any

from runner.system.atomic import write_text

FORMAT = 1
Result = dict[str, Any]


def write(path: Path, content: Result) -> Result:
    """Write a versioned JSON file atomically, and return what it holds."""
    result: Result = _finite({"format": FORMAT, **content})
    write_text(path, json.dumps(result, indent=1, allow_nan=False) + "\n")
    return result


def read(path: Path) -> Result:
    """Raises OSError if there is none, and ValueError if it is damaged or from a newer release."""
    result = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(result, dict) or result.get("status") not in ("finished", "failed"):
        raise ValueError("it has no status")
    if not isinstance(result.get("format"), int) or result["format"] > FORMAT:
        raise ValueError(f"its format, {result.get('format')}, is not one that this release knows")
    if result["status"] == "finished":
        for side in ("baseline", "optimized"):
            for key in ("score", "bytes", "latency_ms"):
                if not isinstance(result.get(side), dict) or key not in result[side]:
                    raise ValueError(f"it has no {side}.{key}")
    return result


def finished(path: Path) -> Result | None:
    try:
        result = read(path)
    except (OSError, ValueError):
        return None
    return result if result["status"] == "finished" else None


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
