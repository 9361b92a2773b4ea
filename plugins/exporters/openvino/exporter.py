"""Export a model step by step: build the graph, convert it, and check it in OpenVINO."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from torch import nn

from runner.plugin_api import (
    Exporter,
    ExportReport,
    Inputs,
    Layer,
    PackedInput,
    PackedWeight,
    Session,
    Signature,
    UserError,
    prepare_export,
    require_extra,
)

from ..onnx import OnnxExporter
from .files import write_files
from .report import build_report, layer_kernels, no_kernel_reason
from .rewrite import rewrite
from .runtime import PRECISION, CompiledFile

_SNIPPET = """\
import sys

sys.modules["openvino_telemetry"] = None  # else importing OpenVINO reports usage
import openvino

model = openvino.Core().compile_model({file!r}, "CPU", {settings!r})
outputs = list(model(inputs).to_tuple())
"""


class OpenVinoExporter(Exporter):
    """Writes an `.xml` file for OpenVINO, and its weights in a `.bin` file beside it."""

    suffix = ".xml"
    backend = "openvino"
    name = "openvino"
    file_name = "openvino/model.xml"
    packages = ("openvino",)

    def __init__(self) -> None:
        require_extra("openvino", extra="openvino")
        self._onnx = OnnxExporter()

    def export(
        self,
        model: nn.Module,
        example: Inputs,
        calibration: Iterable[Inputs],
        path: Path,
        signature: Signature | None = None,
    ) -> ExportReport:
        if path.suffix != self.suffix:
            raise UserError(
                f'path: OpenVINO reads only files that end in .xml, and not "{path.name}". '
                f'Name it "{path.stem}.xml".'
            )
        prepared = prepare_export(model, example, signature)
        graph = self._onnx.build(prepared, calibration, rewrite)
        write_files(graph.model, path)

        session = CompiledFile(path, threads=1)
        kernels = layer_kernels(session.compiled)
        runtime_rounds = any(kernel.may_round_inputs for kernel in kernels.values())
        error = prepared.check(session, runtime_rounds=runtime_rounds, takes=graph.takes)
        return build_report(graph, kernels, error)

    def open(self, path: Path, threads: int) -> Session:
        return CompiledFile(path, threads)

    def bind(self, session: Session, inputs: Inputs) -> Callable[[], object]:
        assert isinstance(session, CompiledFile)
        return partial(session.run, session.arrays(inputs))

    def no_kernel_reason(
        self, layer: Layer, weight: PackedWeight, packed_input: PackedInput | None
    ) -> str | None:
        return no_kernel_reason(layer.kind, weight, packed_input)

    def snippet(self, file: str) -> str:
        return _SNIPPET.format(file=file, settings=PRECISION)
