"""Export a model step by step: trace, rewrite, lower, check."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, islice
from pathlib import Path

import torch
from torch import Tensor, fx, nn

from runner.plugin_api import (
    Exporter,
    ExportReport,
    Inputs,
    Layer,
    PackedInput,
    PackedWeight,
    PreparedModel,
    Session,
    Signature,
    UserError,
    atomic_path,
    call,
    failing_line,
    input_names,
    prepare_export,
    replace_tensors,
    require_extra,
    silence_libraries,
    tensors,
)

from . import levels
from .batches import ProgramLayout, grown_axes
from .rewrite import Outcome, rewrite
from .trace import axis_bounds, axis_ranges, trace, trace_float

# The graph runs one sample at a time, and more would widen few of its ranges.
_CALIBRATION_SAMPLES = 256
_SNIPPET = """\
import torch
from executorch.runtime import Runtime

program = Runtime.get().load_program({file!r})
forward = program.load_method("forward")
arguments = [torch.from_numpy(array.copy()) for array in inputs.values()]
outputs = [output.numpy() for output in forward.execute(arguments)]
"""

Ranges = Mapping[tuple[int, int], range]


class ExecuTorchExporter(Exporter):
    """Writes one `.pte` file for XNNPACK. Its method `forward` takes a batch of 1."""

    suffix = ".pte"
    backend = "executorch"
    name = "executorch"
    packages = ("executorch>=1.5,<1.6", "torch")

    def __init__(self) -> None:
        require_extra("executorch", extra="executorch")

    def export(
        self,
        model: nn.Module,
        example: Inputs,
        calibration: Iterable[Inputs],
        path: Path,
        signature: Signature | None = None,
    ) -> ExportReport:
        with silence_libraries():
            from .runtime import ProgramSession

        prepared = prepare_export(model, example, signature)
        try:
            layout = _layout(prepared)
            with silence_libraries():
                content, outcome, ranges = _build(prepared, layout, calibration)
        except (UserError, MemoryError, OSError):
            raise
        except Exception as error:
            raise UserError(_explain(error, prepared.model)) from error

        def takes(batch: Inputs) -> bool:
            inputs = tensors(batch)
            return all(inputs[i].shape[axis] in sizes for (i, axis), sizes in ranges.items())

        # The file takes its name only if it agrees with the model.
        with atomic_path(path) as draft:
            draft.write_bytes(content)
            rounds = bool(outcome.rounded)
            distance = prepared.check(ProgramSession(draft), runtime_rounds=rounds, takes=takes)
        notes = _notes(outcome, list(layout.inputs), ranges)
        return ExportReport(
            kernels=outcome.kernels, unfused=outcome.unfused, notes=notes, error=distance
        )

    def open(self, path: Path, threads: int) -> Session:
        with silence_libraries():
            from .runtime import ProgramSession, set_threads

        set_threads(threads)
        return ProgramSession(path)

    def bind(self, session: Session, inputs: Inputs) -> Callable[[], object]:
        from .runtime import ProgramSession

        assert isinstance(session, ProgramSession)
        return session.bind(inputs)

    def inexact_reason(
        self, layer: Layer, weight: PackedWeight, packed_input: PackedInput | None
    ) -> str | None:
        return levels.inexact_reason(layer, weight, packed_input)

    def snippet(self, file: str) -> str:
        return _SNIPPET.format(file=file)


@torch.no_grad()
def _layout(prepared: PreparedModel) -> ProgramLayout:
    """Name the tensors, and find the batch axes of the outputs by running the model."""
    names = input_names(prepared.model, prepared.example)
    inputs = dict(zip(names, prepared.signature.batch, strict=True))
    sample = ProgramLayout(inputs=inputs, outputs={}).split(prepared.example)[0]
    pair = [
        x.clone() if axis is None else torch.cat([x, x], axis)
        for x, axis in zip(sample, inputs.values(), strict=True)
    ]

    def answer(batch: list[Tensor]) -> list[Tensor]:
        return tensors(call(prepared.model, replace_tensors(prepared.example, batch)))

    axes = grown_axes(answer(sample), answer(pair))
    return ProgramLayout(inputs=inputs, outputs=dict(zip(prepared.output_names, axes, strict=True)))


def _build(
    prepared: PreparedModel, layout: ProgramLayout, calibration: Iterable[Inputs]
) -> tuple[bytes, Outcome, Ranges]:
    """Return the file's content, what became of each layer, and the sizes of the free axes."""
    from .lowering import serialize

    sample = layout.split(prepared.example)[0]
    bounds = axis_bounds(prepared.example, prepared.signature)
    traced = trace_float(prepared.model, prepared.example, sample, bounds)

    samples = chain.from_iterable(map(layout.split, chain([prepared.example], calibration)))
    outcome = rewrite(
        traced, prepared.model, prepared.weights, islice(samples, _CALIBRATION_SAMPLES)
    )
    # A new module holds only the weights that the graph still reads.
    program = trace(fx.GraphModule(traced, traced.graph), sample, bounds)
    ranges = axis_ranges(program, bounds)
    return serialize(program, layout), outcome, ranges


def _explain(error: BaseException, model: nn.Module) -> str:
    first_error = error
    while first_error.__cause__ is not None:
        first_error = first_error.__cause__
    cause = textwrap.shorten(str(first_error).split("\n\n")[0], 240).rstrip(".")
    return (
        f"{failing_line(error, model)}: ExecuTorch can't take this: "
        f"{cause or type(first_error).__name__}. Write that step with other operators, or choose "
        "another exporter."
    )


def _notes(outcome: Outcome, names: list[str], ranges: Ranges) -> list[str]:
    notes = [
        f'Axis {axis} of "{names[index]}" takes sizes from {sizes[0]} to {sizes[-1]}.'
        for (index, axis), sizes in ranges.items()
    ]
    for reason, count in Counter(outcome.rounded.values()).items():
        notes.append(f"In {count} of the linear layers, {reason}.")
    return notes
