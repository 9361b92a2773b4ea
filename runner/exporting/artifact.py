"""Have an exporter write its file or folder, which takes its name only once it is complete."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import attrs
from torch import nn

from runner.compression.tensor.calls import Inputs
from runner.errors import UserError
from runner.exporting.contract import Exporter, ExportReport, Signature
from runner.system.atomic import atomic_files


@attrs.frozen(kw_only=True)
class Artifact:
    """All that one export wrote into `folder`.

    Attributes:
        file: the file or folder that a runtime opens, from `folder`.
        parts: the other files, such as weights beside a graph, from `folder`.
    """

    folder: Path
    file: str
    parts: list[str]
    report: ExportReport

    @property
    def path(self) -> Path:
        return self.folder / self.file


def top_name(file: str) -> str:
    """Return the first name in a relative path: `openvino` for `openvino/model.xml`."""
    return PurePosixPath(file).parts[0]


def write_artifact(
    exporter: Exporter,
    model: nn.Module,
    example: Inputs,
    calibration: Iterable[Inputs],
    signature: Signature | None,
    *,
    folder: Path,
    file: str,
) -> Artifact:
    """Export to `folder / file`. If that fails, what was there before stays."""
    with atomic_files(folder, last=top_name(file)) as staging:
        path = staging / file
        path.parent.mkdir(parents=True, exist_ok=True)
        report = exporter.export(model, example, calibration, path, signature=signature)
        if not path.exists():
            raise UserError(f"{type(exporter).__name__}.export wrote nothing at its path, {file}.")
        others = [other for other in staging.rglob("*") if other.is_file() and other != path]
        parts = sorted(other.relative_to(staging).as_posix() for other in others)
    return Artifact(folder=folder, file=file, parts=parts, report=report)
