"""Write a `Result` or a `Failure` as result.json, and read it back from any release."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import cattrs

from runner.runs import json_files
from runner.runs.recipe_labels import recipe_label
from runner.runs.result import (
    ExportEntry,
    FailedExport,
    Failure,
    FileFigures,
    Invocation,
    Result,
    UnmeasuredFile,
    file_to_ship,
)

Content = dict[str, Any]

# The first release stored notes without their kinds. These are their beginnings.
_RELEASED_NOTES = {
    "The packed model is slower": "slower",
    "The packed file is no smaller": "not_smaller",
    "Other jobs ran on this machine": "contended",
}
# Every release writes these. A file without one can be listed, but not shown as a run's answer.
_COMPLETE = ("modules", "export", "runtime", "benchmark", "notes")

_converter = cattrs.Converter(detailed_validation=False)


@_converter.register_structure_hook
def _export_entry(entry: Content, _: Any) -> ExportEntry:
    if "error" in entry:
        return _converter.structure(entry, FailedExport)
    if "backend" not in entry:
        return _converter.structure(entry, UnmeasuredFile)
    return _converter.structure(entry, FileFigures)


def write(path: Path, outcome: Result | Failure) -> None:
    content = attrs.asdict(outcome)
    invocation = content.pop("invocation")
    if isinstance(outcome, Failure):
        json_files.write(path, {"status": "failed", **content, **invocation})
        return
    content["notes"] = [note.text for note in outcome.notes]
    content["note_kinds"] = [note.kind for note in outcome.notes]
    # Programs written against the first release read its only exporter from here.
    content["export"] = next(iter(content["exports"].values()), None)
    if outcome.search is None:
        del content["search"]
    json_files.write(path, {"status": "finished", **content, **invocation})


def read(path: Path, *, complete: bool = False) -> Result | Failure:
    """Raise OSError if there is no file, NewerFormatError, or ValueError if it is damaged."""
    content = json_files.read(path)
    try:
        return _structure(content, complete)
    except KeyError as error:
        raise ValueError(f"it has no {error}") from error
    except (TypeError, AttributeError, ArithmeticError, cattrs.BaseValidationError) as error:
        raise ValueError(str(error)) from error


def finished(path: Path) -> Result | None:
    """The result, or None if it is missing, damaged or a failure. A newer format is refused."""
    try:
        outcome = read(path, complete=True)
    except json_files.NewerFormatError:
        raise
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    if isinstance(outcome, Failure):
        return None
    return outcome


def _structure(content: Content, complete: bool) -> Result | Failure:
    invocation = _invocation(content)
    if content["status"] == "failed":
        return Failure(str(content.get("error")), invocation)
    if content["status"] != "finished":
        raise ValueError(f"its status is {content['status']!r}")
    for key in _COMPLETE:
        if complete and key not in content:
            raise KeyError(key)

    from_first_release = "packed" not in content
    if from_first_release:
        content = _upgraded(content)
    texts_and_kinds = zip(content.get("notes", []), content["note_kinds"], strict=True)
    notes = [{"text": text, "kind": kind} for text, kind in texts_and_kinds]
    result = _converter.structure({**content, "notes": notes}, Result)
    if from_first_release:
        result = attrs.evolve(result, ship=file_to_ship(result.files, result.baseline.bytes))
    return attrs.evolve(result, invocation=invocation)


def _invocation(content: Content) -> Invocation:
    command = str(content.get("command") or "")
    recipe = content.get("recipe")
    if "recipe" not in content:
        # The first release stored only the command.
        with suppress(ValueError):
            recipe = recipe_label(shlex.split(command))
    return Invocation(command=command, recipe=recipe and str(recipe))


def _upgraded(content: Content) -> Content:
    """Add to a result of the first release the keys that describe each file on its own."""
    baseline = content["baseline"]
    optimized = content["optimized"]
    export = content.get("export")

    # `optimized.latency_ms` may be the exported file's. The packed file runs in torch.
    times = {optimized.get("backend") or "torch": optimized["latency_ms"]}
    if export and export.get("backend") in times:
        raced = content["benchmark"]["latency_ms"]
        times = {name: time for name, time in raced.items() if name.startswith("torch")}
    backend = min(times, key=times.__getitem__)
    packed = {
        "file": "model.safetensors",
        "backend": backend,
        "bytes": optimized["bytes"],
        "score": optimized["score"],
        "latency_ms": times[backend],
        "speedup": baseline["latency_ms"] / times[backend],
    }

    exports = {}
    if export and "error" in export:
        exports["onnx"] = export
    elif export:
        entry = {**export, "speedup": baseline["latency_ms"] / export["latency_ms"]}
        if export["latency_ms"] < optimized["latency_ms"]:
            entry["rejected"] = "its score is too far from the packed file's"
        exports[Path(export["file"]).suffix.removeprefix(".")] = entry

    kinds = [_released_note_kind(text) for text in content.get("notes", [])]
    return {**content, "packed": packed, "exports": exports, "note_kinds": kinds}


def _released_note_kind(text: str) -> str:
    for beginning, kind in _RELEASED_NOTES.items():
        if text.startswith(beginning):
            return kind
    return "other"
