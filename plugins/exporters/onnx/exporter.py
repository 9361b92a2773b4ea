"""The steps of an export: trace, rewrite, write, check."""

import copy
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn

from runner.plugin_api import (
    Exporter,
    ExportReport,
    Inputs,
    Session,
    UserError,
    atomic_path,
    call,
    compressed_weights,
    detach,
    difference,
    map_tensors,
    reset,
    tensors,
    tolerance,
)

from . import runtime
from .graph import polish, serialize
from .layers import Target
from .report import describe
from .rewrite import rewrite
from .trace import bind, input_names, output_names, signature, trace

# A protocol buffer holds 2 GiB, and the calibration graph holds the weights as float32.
_MOST_WEIGHTS = 500_000_000


class OnnxExporter(Exporter):
    suffix = ".onnx"
    backend = "onnxruntime"

    def __init__(self) -> None:
        self._traced: tuple[object, bytes] | None = None

    def export(
        self, model: nn.Module, example: Inputs, calibration: Iterable[Inputs], path: Path
    ) -> ExportReport:
        if (count := sum(p.numel() for p in model.parameters())) > _MOST_WEIGHTS:
            raise UserError(
                f"The model has {count:,} parameters, and one ONNX file is limited to "
                f"{_MOST_WEIGHTS:,}. Deploy the packed file instead."
            )
        model = copy.deepcopy(model)
        reset(model)
        model.cpu().eval()
        example = dict(example) if isinstance(example, Mapping) else example
        example = map_tensors(lambda x: x.detach().cpu(), example)
        weights = list(compressed_weights(model))
        outputs = _outputs(model, example)
        expected = tensors(outputs)
        detach(model)
        unrounded = tensors(_outputs(model, example)) if any(w.input for w in weights) else None

        model.float()
        example = map_tensors(runtime.as_float32, example)
        key = signature(model, example)
        if self._traced is None or self._traced[0] != key:
            self._traced = key, trace(model, example)
        graph, values = bind(self._traced[1], model)
        targets = [
            Target(
                module=weight.name,
                packed=weight.packed,
                input=weight.input,
                value=values.get(id(getattr(model.get_submodule(weight.name), weight.parameter))),
            )
            for weight in weights
        ]
        for value, name in zip(graph.graph.inputs, input_names(model, example), strict=True):
            value.name = name
        layers, notes = rewrite(graph, targets, chain([example], calibration))
        polish(graph, output_names(outputs))

        with atomic_path(path) as draft:
            draft.write_bytes(serialize(graph))
            session, operators = runtime.inspect(draft)
            error = difference(runtime.run(session, example), expected)
            rounds = any("MatMulNBits" in made for made in operators.values())
            if error > (limit := tolerance(expected, unrounded, rounds)):
                raise RuntimeError(
                    f"The ONNX file's outputs differ from the model's by {error:.2%} on the "
                    f"example, and rounding explains at most {limit:.2%}. Is the model's forward "
                    "random, or does it behave differently under torch.export?"
                )
        return describe(targets, layers, operators, notes, error)

    def open(self, path: Path, threads: int) -> Session:
        return partial(runtime.run, runtime.load(path, threads))


@torch.no_grad()
def _outputs(model: nn.Module, example: Inputs) -> object:
    # The fused encoder, which no trace takes, returns zeros at padded positions.
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        # A forward may write into its inputs.
        return call(model, map_tensors(Tensor.clone, example))
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
