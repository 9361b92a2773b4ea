"""Let an exporter that was written against the first release serve under today's contract."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from runner.compression.tensor.calls import Inputs
from runner.exporting.contract import Exporter, ExportReport, Session, Signature


def as_exporter(candidate: Any) -> Exporter:
    """Wrap an object whose `export` takes no signature, or that is no `Exporter`."""
    if isinstance(candidate, Exporter):
        parameters = inspect.signature(candidate.export).parameters
        if "signature" in parameters:
            return candidate
    return _WithoutSignature(candidate)


class _WithoutSignature(Exporter):
    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped
        self.suffix = wrapped.suffix
        self.backend = wrapped.backend

    def export(
        self,
        model: nn.Module,
        example: Inputs,
        calibration: Iterable[Inputs],
        path: Path,
        signature: Signature | None = None,
    ) -> ExportReport:
        report: ExportReport = self._wrapped.export(model, example, calibration, path)
        return report

    def open(self, path: Path, threads: int) -> Session:
        session: Session = self._wrapped.open(path, threads)
        return session
