"""Export a model step by step: trace, rewrite, write, check."""

import copy
import textwrap
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort
import torch
from torch import Tensor, nn

from runner.plugin_api import (
    CheckedBatch,
    Exporter,
    ExportReport,
    Inputs,
    Session,
    Signature,
    UserError,
    atomic_path,
    call,
    check_outputs,
    compressed_weights,
    detach,
    forward_line,
    half_type,
    in_type_of,
    input_names,
    map_tensors,
    output_names,
    reset_runtime,
    tensors,
)

from . import runtime
from .axes import fixed_axes, fixed_axes_notes, takes
from .graph import finalize, serialize
from .layers import ExportedWeight
from .projections import replace_projections
from .recurrent import INTEGER_LSTM
from .report import build_report
from .rewrite import rewrite
from .trace import bind_weights, trace, trace_key

# A protocol buffer holds 2 GiB, and the calibration graph holds the weights as float32.
_MAX_PARAMETERS = 500_000_000
_ROUNDING_KERNELS = {"MatMulNBits", INTEGER_LSTM}


class OnnxExporter(Exporter):
    """Writes one ONNX file for onnxruntime. It keeps its last trace for the next export."""

    suffix = ".onnx"
    backend = "onnxruntime"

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

        # 1. Work on copies, on the CPU.
        model = copy.deepcopy(model)
        reset_runtime(model)
        model.cpu().eval()
        example = _on_cpu(example)
        if signature is None:
            signature = Signature.batch_first(example)
        checks = [_on_cpu(batch) for batch in signature.checks]

        # 2. Record what the file must compute, and take the compression off the model.
        compressed = list(compressed_weights(model))
        # The example runs last, because a model may keep what it has computed for a size.
        batches = [*checks, example]
        expected = [_run_model(model, batch) for batch in batches]
        names = output_names(expected[-1])
        detach(model)
        unrounded: list[list[Tensor] | None] = [None] * len(batches)
        if any(weight.input is not None for weight in compressed):
            unrounded = [tensors(_run_model(model, batch)) for batch in batches]

        # 3. Trace the float model.
        is_16_bit = half_type(model) is not None
        model.float()
        replace_projections(model)
        example = map_tensors(runtime.as_float32, example)
        onnx_model, initializers = self._float_graph(model, example, signature)
        fixed = fixed_axes(onnx_model.graph, signature)

        # 4. Write the compression into the graph.
        weights = []
        for weight in compressed:
            parameter = getattr(model.get_submodule(weight.name), weight.parameter)
            exported = ExportedWeight(
                module=weight.name,
                packed=weight.packed,
                input=weight.input,
                initializer=initializers.get(id(parameter)),
            )
            weights.append(exported)
        layers, notes = rewrite(onnx_model, weights, chain([example], calibration))
        finalize(onnx_model, names)
        notes += fixed_axes_notes(onnx_model.graph, fixed, checks)

        # 5. Write the file. It takes its name only if it agrees with the model.
        with atomic_path(path) as draft:
            draft.write_bytes(serialize(onnx_model))
            session, operators = runtime.load_and_list_operators(draft)
            checked = [
                CheckedBatch(
                    inputs=batch,
                    actual=_run_file(session, batch, model),
                    expected=tensors(outputs),
                    unrounded=without_rounding,
                )
                for batch, outputs, without_rounding in zip(
                    batches, expected, unrounded, strict=True
                )
                if takes(batch, fixed)
            ]
            runtime_rounds = is_16_bit or any(
                _ROUNDING_KERNELS.intersection(op) for op in operators.values()
            )
            error = check_outputs(
                checked[::-1], names, runtime_rounds=runtime_rounds, forward=forward_line(model)
            )
        return build_report(weights, layers, operators, notes, error)

    def open(self, path: Path, threads: int) -> Session:
        return partial(runtime.run, runtime.load(path, threads))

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


def _check_size(model: nn.Module) -> None:
    count = sum(parameter.numel() for parameter in model.parameters())
    if count > _MAX_PARAMETERS:
        raise UserError(
            f"The model has {count:,} parameters, and one ONNX file is limited to "
            f"{_MAX_PARAMETERS:,}. Deploy the packed file instead."
        )


def _on_cpu(batch: Inputs) -> Inputs:
    if isinstance(batch, Mapping):
        batch = dict(batch)
    moved: Inputs = map_tensors(lambda x: x.detach().cpu(), batch)
    return moved


def _run_file(session: ort.InferenceSession, batch: Inputs, model: nn.Module) -> list[Tensor]:
    try:
        return runtime.run(session, batch)
    except MemoryError:
        raise
    except Exception as error:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors(batch)[:4])
        cause = textwrap.shorten(str(error), 240).rstrip(".")
        raise UserError(
            f"{forward_line(model)}: the file fails on a batch that the model takes ({shapes}): "
            f"{cause}. Remove any Python branch or loop on a size, or deploy the packed file."
        ) from error


@torch.no_grad()
def _run_model(model: nn.Module, example: Inputs) -> object:
    """Run the model along the path that a trace takes."""
    # torch's fused encoder, which no trace takes, returns zeros at padded positions.
    fastpath_was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        # A forward may write into its inputs.
        return call(model, in_type_of(model, map_tensors(Tensor.clone, example)))
    finally:
        torch.backends.mha.set_fastpath_enabled(fastpath_was_enabled)
