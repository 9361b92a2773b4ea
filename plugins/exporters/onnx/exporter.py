"""Export a model step by step: trace, rewrite, write, check."""

import logging
import textwrap
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import attrs
import onnx_ir as ir
from torch import nn

from runner.plugin_api import (
    Exporter,
    ExportReport,
    Inputs,
    OpenDecoder,
    PreparedModel,
    Session,
    Signature,
    WrongOutputsError,
    atomic_files,
    input_names,
    model_task,
    prepare_export,
)

from . import files, runtime
from .axes import AxisSizes, fixed_axes, fixed_axes_notes, takes
from .cache import DECODER, PAST, PRESENT, CacheLayout, cache_names
from .graph import finalize
from .layers import ExportedWeight, GraphLayer
from .projections import replace_projections
from .report import build_report
from .rewrite import rewrite
from .session import OnnxSession, check_cache
from .trace import bind_weights, trace, trace_key

log = logging.getLogger(__name__)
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
    cache: CacheLayout | None = None

    def takes(self, batch: Inputs) -> bool:
        return takes(batch, self.fixed)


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
        prepared = prepare_export(model, example, signature)
        task = model_task(model)
        notes = []
        if task and task.generation and task.generation.exports_cache:
            try:
                cache = CacheLayout.of(prepared.model, prepared.example)
                return _write(self.build(prepared, calibration, cache=cache), prepared, path)
            except (MemoryError, OSError):
                raise
            except Exception as error:
                log.debug("The export with a cache failed", exc_info=True)
                cause = textwrap.shorten(str(error), 240).rstrip(".")
                notes.append(
                    f"It has no cache of keys and values, so it generates slowly: {cause}."
                )
        report = self._export_without_cache(prepared, calibration, path)
        return attrs.evolve(report, notes=[*notes, *report.notes])

    def _export_without_cache(
        self, prepared: PreparedModel, calibration: Iterable[Inputs], path: Path
    ) -> ExportReport:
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
        self,
        prepared: PreparedModel,
        calibration: Iterable[Inputs],
        rewrite: Rewrite = rewrite,
        cache: CacheLayout | None = None,
    ) -> OnnxGraph:
        """Trace the float model, and have `rewrite` put the compression into the graph."""
        model = prepared.model
        signature = prepared.signature
        replace_projections(model)
        onnx_model, initializers = self._float_graph(model, prepared.example, signature, cache)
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
        presents = cache_names(PRESENT, len(cache.sizes)) if cache else []
        finalize(onnx_model, [*prepared.output_names, *presents])
        notes += fixed_axes_notes(onnx_model.graph, fixed, signature.checks)
        return OnnxGraph(
            model=onnx_model, weights=weights, layers=layers, notes=notes, fixed=fixed, cache=cache
        )

    def open(self, path: Path, threads: int) -> Session:
        return OnnxSession(runtime.load(path, threads), path, threads)

    def decoder(self, session: Session) -> OpenDecoder | None:
        if isinstance(session, OnnxSession) and session.has_cache:
            return session.open_decoder
        return None

    def bind(self, session: Session, inputs: Inputs) -> Callable[[], object]:
        if not isinstance(session, OnnxSession):  # A subclass opens its files in another way.
            return super().bind(session, inputs)
        arrays = runtime.input_arrays(session.loaded, inputs)
        return partial(session.loaded.run, session.answers, arrays)

    def snippet(self, file: str) -> str:
        return _SNIPPET.format(file=file)

    def _float_graph(
        self, model: nn.Module, example: Inputs, signature: Signature, cache: CacheLayout | None
    ) -> tuple[ir.Model, dict[int, ir.Value]]:
        """Trace the model, unless the last trace fits it, and return what `bind_weights` does."""
        key = (trace_key(model, example, signature), cache)
        if key != self._trace_key:
            self._trace = trace(model, example, signature, cache)
            self._trace_key = key
        onnx_model, initializers = bind_weights(self._trace, model)
        for value, name in zip(
            onnx_model.graph.inputs, input_names(model, example), strict=not cache
        ):
            value.name = name
        return onnx_model, initializers


def _write(graph: OnnxGraph, prepared: PreparedModel, path: Path) -> ExportReport:
    """Write the file and its parts. They take their names only if they agree with the model."""
    names = [str(value.name) for value in graph.model.graph.inputs]
    has_encoder = graph.cache is not None and any(name.startswith(DECODER) for name in names)
    with atomic_files(path.parent, last=path.name) as staging:
        draft = staging / path.name
        files.save(graph.model, draft, shares_weights=has_encoder)
        if has_encoder:
            files.save_parts(draft, {name for name in names if name.startswith((DECODER, PAST))})
        loaded, operators = runtime.load_and_list_operators(draft)
        session = OnnxSession(loaded, draft, threads=1)
        runtime_rounds = any("MatMulNBits" in names for names in operators.values())
        runtime_rounds |= any(layer.rounds_input for layer in graph.layers)
        error = prepared.check(session, runtime_rounds=runtime_rounds, takes=graph.takes)
        if graph.cache is not None:
            check_cache(session, graph.cache, prepared.example)
    return build_report(graph.weights, graph.layers, operators, graph.notes, error)
