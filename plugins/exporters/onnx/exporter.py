"""Export a model step by step: trace, rewrite, write, check."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import attrs
import onnx_ir as ir
import onnxruntime as ort
from torch import Tensor, nn

from runner.plugin_api import (
    Exporter,
    ExportReport,
    Inputs,
    PreparedModel,
    Session,
    Signature,
    UserError,
    WrongOutputsError,
    atomic_path,
    input_names,
    prepare_export,
)

from . import runtime
from .axes import AxisSizes, fixed_axes, fixed_axes_notes, takes
from .graph import finalize, serialize
from .layers import ExportedWeight, GraphLayer
from .projections import replace_projections
from .report import build_report
from .rewrite import rewrite
from .trace import bind_weights, trace, trace_key

# A protocol buffer holds 2 GiB, and the calibration graph holds the weights as float32.
_MAX_PARAMETERS = 500_000_000
Rewrite = Callable[
    [ir.Model, Sequence[ExportedWeight], Iterable[Inputs]], tuple[list[GraphLayer], list[str]]
]
_SNIPPET = """\
import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

session = onnxruntime.InferenceSession({file!r}, providers=["CPUExecutionProvider"])
outputs = session.run(None, inputs)
"""


@attrs.frozen(kw_only=True)
class OnnxGraph:
    """A finished graph that is not written yet. `fixed` has the axes that the trace has fixed."""

    model: ir.Model
    weights: list[ExportedWeight]
    layers: list[GraphLayer]
    notes: list[str]
    fixed: AxisSizes

    def takes(self, batch: Inputs) -> bool:
        return takes(batch, self.fixed)


@attrs.frozen
class _Session:
    loaded: ort.InferenceSession

    def __call__(self, inputs: Inputs) -> list[Tensor]:
        return runtime.run(self.loaded, inputs)


class OnnxExporter(Exporter):
    """Writes one ONNX file for onnxruntime. It keeps its last trace for the next export."""

    suffix = ".onnx"
    backend = "onnxruntime"
    packages = ("onnxruntime",)

    def __init__(self) -> None:
        self._trace_key: object = None
        self._trace = b""

    def export(
        self,
        model: nn.Module,
        example: Inputs,
        calibration: Iterable[Inputs],
        path: Path,
        signature: Signature | None = None,
    ) -> ExportReport:
        _check_size(model)
        prepared = prepare_export(model, example, signature)
        graph = self.build(prepared, calibration)
        try:
            return _write(graph, prepared, path)
        except WrongOutputsError:
            if not any(layer.rounds_input for layer in graph.layers):
                raise
        # Rounding in recurrent layers was the exporter's own choice, so it tries without.
        graph = self.build(prepared, calibration, partial(rewrite, round_recurrent=False))
        return _write(graph, prepared, path)

    def build(
        self, prepared: PreparedModel, calibration: Iterable[Inputs], rewrite: Rewrite = rewrite
    ) -> OnnxGraph:
        """Trace the float model, and have `rewrite` put the compression into the graph."""
        model = prepared.model
        signature = prepared.signature
        _check_size(model)
        replace_projections(model)
        onnx_model, initializers = self._float_graph(model, prepared.example, signature)
        fixed = fixed_axes(onnx_model.graph, signature)

        weights = []
        for weight in prepared.weights:
            parameter = getattr(model.get_submodule(weight.name), weight.parameter)
            exported = ExportedWeight(
                module=weight.name,
                packed=weight.packed,
                input=weight.input,
                initializer=initializers.get(id(parameter)),
            )
            weights.append(exported)
        layers, notes = rewrite(onnx_model, weights, chain([prepared.example], calibration))
        finalize(onnx_model, prepared.output_names)
        notes += fixed_axes_notes(onnx_model.graph, fixed, signature.checks)
        return OnnxGraph(model=onnx_model, weights=weights, layers=layers, notes=notes, fixed=fixed)

    def open(self, path: Path, threads: int) -> Session:
        return _Session(runtime.load(path, threads))

    def bind(self, session: Session, inputs: Inputs) -> Callable[[], object]:
        if not isinstance(session, _Session):  # A subclass opens its files in another way.
            return super().bind(session, inputs)
        return partial(session.loaded.run, None, runtime.input_arrays(session.loaded, inputs))

    def snippet(self, file: str) -> str:
        return _SNIPPET.format(file=file)

    def _float_graph(
        self, model: nn.Module, example: Inputs, signature: Signature
    ) -> tuple[ir.Model, dict[int, ir.Value]]:
        """Trace the model, unless the last trace fits it, and return what `bind_weights` does."""
        key = trace_key(model, example, signature)
        if key != self._trace_key:
            self._trace = trace(model, example, signature)
            self._trace_key = key
        onnx_model, initializers = bind_weights(self._trace, model)
        for value, name in zip(onnx_model.graph.inputs, input_names(model, example), strict=True):
            value.name = name
        return onnx_model, initializers


def _write(graph: OnnxGraph, prepared: PreparedModel, path: Path) -> ExportReport:
    """Write the file. It takes its name only if it agrees with the model."""
    with atomic_path(path) as draft:
        draft.write_bytes(serialize(graph.model))
        session, operators = runtime.load_and_list_operators(draft)
        runtime_rounds = any("MatMulNBits" in names for names in operators.values())
        runtime_rounds |= any(layer.rounds_input for layer in graph.layers)
        error = prepared.check(_Session(session), runtime_rounds=runtime_rounds, takes=graph.takes)
    return build_report(graph.weights, graph.layers, operators, graph.notes, error)


def _check_size(model: nn.Module) -> None:
    count = sum(parameter.numel() for parameter in model.parameters())
    if count > _MAX_PARAMETERS:
        raise UserError(
            f"The model has {count:,} parameters, and one ONNX file is limited to "
            f"{_MAX_PARAMETERS:,}. Deploy the packed file instead."
        )
