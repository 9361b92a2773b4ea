"""Flatten a run's config and result into what a tracker stores."""

import attrs

from runner.config.settings import Node, Settings
from runner.runs.result import FileFigures, Result, UnmeasuredFile

# They say what one command does with the run. A logger's own node may also hold a password.
_NOT_HYPERPARAMETERS = ("task", "run", "fresh", "predict", "logger")


def hyperparameters(settings: Settings) -> Node:
    config = attrs.asdict(settings)
    for key in _NOT_HYPERPARAMETERS:
        del config[key]
    config["trainer"].pop("logger", None)
    return config


def result_figures(result: Result) -> dict[str, float]:
    """Name each figure after the one model or file that it describes, as in `onnx/speedup`."""
    baseline = result.baseline
    figures_by_owner: dict[str, dict[str, float | None]] = {
        "float": {
            "score": baseline.score,
            "bytes": baseline.bytes,
            "latency_ms": baseline.latency_ms,
        },
        "packed": _file_figures(result.packed),
    }
    for exporter, entry in result.exports.items():
        if isinstance(entry, FileFigures):
            figures_by_owner[exporter] = _file_figures(entry)
        elif isinstance(entry, UnmeasuredFile):
            figures_by_owner[exporter] = {"bytes": entry.bytes}

    return {
        f"{owner}/{name}": float(value)
        for owner, figures in figures_by_owner.items()
        for name, value in figures.items()
        if value is not None
    }


def _file_figures(file: FileFigures) -> dict[str, float | None]:
    return {
        "score": file.score,
        "agreement": file.agreement,
        "bytes": file.bytes,
        "latency_ms": file.latency_ms,
        "speedup": file.speedup,
        "unsteady": file.unsteady,
        "rejected": file.rejected is not None,
    }
