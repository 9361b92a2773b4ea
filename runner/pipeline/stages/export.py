"""Write the files that other runtimes take."""

import logging
from collections.abc import Mapping
from pathlib import Path

import attrs
from rich import filesize
from torch import nn

from runner.errors import UserError
from runner.exporting.artifact import Artifact, top_name
from runner.exporting.check import WrongOutputsError
from runner.exporting.contract import Exporter
from runner.exporting.source_lines import failing_line
from runner.pipeline.saved_models import ModelInUse
from runner.pipeline.stages.backends import Backend, Backends
from runner.runs import artifacts
from runner.runs.directory import RunDirectory
from runner.runs.result import FailedExport
from runner.system.atomic import remove

log = logging.getLogger(__name__)
_LONGEST_CAUSE = 600  # characters, of an error that is not ours
_TORCH_BACKENDS = ("torch", "torch+kernels", "torch+cuda")


@attrs.frozen
class ExportedFile:
    """A file that passed its exporter's check, loaded in its own runtime if it has one."""

    artifact: Artifact
    backend: Backend | None


Exports = dict[str, ExportedFile | FailedExport]


def export_run(
    model: nn.Module, run: RunDirectory, exporters: Mapping[str, Exporter], backends: Backends
) -> Exports:
    """Write each exporter's file into the run directory."""
    for exporter in exporters.values():
        run.reserve_for_export(top_name(exporter.file_name))
    exports = export(model, run.path, exporters, backends)
    for file in exports.values():
        if isinstance(file, ExportedFile):
            for note in file.artifact.report.notes:
                log.info("%s: %s", file.artifact.file, note)
    return exports


def export(
    model: nn.Module,
    folder: Path,
    exporters: Mapping[str, Exporter],
    backends: Backends,
    purpose: str = "",
) -> Exports:
    """Write and open each exporter's file. One that fails costs only its own file.

    `purpose` follows the file's name in the log.
    """
    exports: Exports = {}
    backend_names = _backend_names(exporters)
    for name, exporter in exporters.items():
        log.info("Exporting %s%s", exporter.file_name, purpose)
        try:
            artifact = backends.write(model, exporter, folder, exporter.file_name)
            backend = None
            if name in backend_names:
                opened = backends.open(model, exporter, artifact)
                backend = attrs.evolve(opened, name=backend_names[name])
        except Exception as error:
            log.debug("The export failed", exc_info=True)
            remove(folder / top_name(exporter.file_name))
            exports[name] = FailedExport(_describe(error, model), transient=_is_transient(error))
            continue
        exports[name] = ExportedFile(artifact, backend)
    return exports


def with_runtime(exporters: Mapping[str, Exporter]) -> dict[str, Exporter]:
    """Pick the exporters whose files can be run."""
    return {name: exporter for name, exporter in exporters.items() if exporter.backend}


def backends_of(exports: Exports) -> list[Backend]:
    files = [file for file in exports.values() if isinstance(file, ExportedFile)]
    return [file.backend for file in files if file.backend is not None]


def _backend_names(exporters: Mapping[str, Exporter]) -> dict[str, str]:
    """Name each exporter's runtime. Speeds are kept by that name, so two never share one."""
    names: dict[str, str] = {}
    for name, exporter in with_runtime(exporters).items():
        backend = str(exporter.backend)
        if backend in (*_TORCH_BACKENDS, *names.values()):
            backend = f"{backend} ({name})"
        names[name] = backend
    return names


def export_in_use(
    in_use: ModelInUse, packed: Path, exporters: Mapping[str, Exporter], backends: Backends
) -> Path:
    """Do `task=export`, and return the first file. A failure is raised once all were tried."""
    if not exporters:
        raise UserError("exporter: none is set. Choose exporter=onnx.")
    run = RunDirectory(packed.parent)
    paths = []
    errors = {}
    for exporter in exporters.values():
        file = _labelled(exporter.file_name, _label(in_use, packed))
        run.reserve_for_export(top_name(file))
        try:
            artifact = backends.write(in_use.model, exporter, run.path, file)
        except Exception as error:
            errors[file] = error
            continue
        _log_artifact(artifact)
        paths.append(artifact.path)

    if not errors:
        return paths[0]
    first_error, *_ = errors.values()
    if len(exporters) == 1:
        raise first_error
    failures = [
        f"The export to {file} failed: {_describe(error, in_use.model)}"
        for file, error in errors.items()
    ]
    raise UserError("\n".join(failures)) from first_error


def _label(in_use: ModelInUse, packed: Path) -> str | None:
    """Beside a packed model, the file of any other weights gets a name of its own."""
    if in_use.path == packed or not packed.exists():
        return None
    if in_use.path is None:
        return "weights"
    return in_use.path.stem.removeprefix("model.")


def _labelled(file: str, label: str | None) -> str:
    """Put the label into the first name: `model.LABEL.onnx`, `openvino.LABEL/model.xml`."""
    if label is None:
        return file
    top = Path(top_name(file))
    return f"{top.stem}.{label}{top.suffix}{file.removeprefix(top.name)}"


def _log_artifact(artifact: Artifact) -> None:
    for note in artifact.report.notes:
        log.info("%s", note)
    for name, reason in artifact.report.unfused.items():
        log.info("%s is not fused: %s", name, reason)
    size = artifacts.size(artifact.folder, artifact.file, artifact.parts)
    log.info("Wrote %s (%s)", artifact.path, filesize.decimal(size))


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
