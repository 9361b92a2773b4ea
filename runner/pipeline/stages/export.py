"""Write the files that other runtimes take."""

import logging
from collections.abc import Mapping
from pathlib import Path

import attrs
from rich import filesize
from torch import nn

from runner.errors import UserError
from runner.exporting.check import WrongOutputsError
from runner.exporting.contract import Exporter
from runner.exporting.source_lines import failing_line
from runner.pipeline.saved_models import ModelInUse
from runner.pipeline.stages.backends import Backend, Backends
from runner.runs.result import FailedExport

log = logging.getLogger(__name__)
_LONGEST_CAUSE = 600  # characters, of an error that is not ours


@attrs.frozen
class ExportedFile:
    """A file that passed its exporter's check, loaded in its own runtime."""

    path: Path
    backend: Backend


Exports = dict[str, ExportedFile | FailedExport]


def export(
    model: nn.Module, beside: Path, exporters: Mapping[str, Exporter], backends: Backends
) -> Exports:
    """Write each exporter's file, named like `beside`. One that fails costs only its own file."""
    exports: Exports = {}
    for name, exporter in exporters.items():
        path = beside.with_suffix(exporter.suffix)
        log.info("Exporting %s", path.name)
        try:
            backend = backends.in_file(model, exporter, path)
        except Exception as error:
            log.debug("The export failed", exc_info=True)
            path.unlink(missing_ok=True)
            exports[name] = FailedExport(_describe(error, model), transient=_is_transient(error))
            continue
        for note in backend.notes:
            log.info("%s: %s", path.name, note)
        exports[name] = ExportedFile(path, backend)
    return exports


def export_in_use(
    in_use: ModelInUse, packed: Path, exporters: Mapping[str, Exporter], backends: Backends
) -> Path:
    """Do `task=export`. Beside a packed model, a checkpoint's file gets a name of its own."""
    if not exporters:
        raise UserError("exporter: none is set. Choose exporter=onnx.")
    (exporter,) = exporters.values()
    path = packed.with_suffix(exporter.suffix)
    if in_use.path is None and packed.exists():
        path = path.with_stem("model.weights")
    elif in_use.path is not None and in_use.path != packed and packed.exists():
        path = path.with_stem("model." + in_use.path.stem.removeprefix("model."))

    report = backends.write_file(in_use.model, exporter, path)
    for note in report.notes:
        log.info("%s", note)
    for name, reason in report.unfused.items():
        log.info("%s is not fused: %s", name, reason)
    log.info("Wrote %s (%s)", path, filesize.decimal(path.stat().st_size))
    return path


def _describe(error: Exception, model: nn.Module) -> str:
    """Put an error on one line. A library's gets a place in the model and a fix, as ours have."""
    message = " ".join(str(error).split())
    if isinstance(error, UserError | WrongOutputsError):
        return message
    cause = message[:_LONGEST_CAUSE] or type(error).__name__
    if _is_transient(error):
        return cause
    return (
        f"{failing_line(error, model)}: {cause.rstrip('.')}. Write the step that this names with "
        "other operators, or deploy the packed file."
    )


def _is_transient(error: BaseException | None) -> bool:
    """Whether the machine caused the failure, as a full disk does, and not the model."""
    while error is not None:
        if isinstance(error, OSError | MemoryError):
            return True
        error = error.__cause__
    return False
