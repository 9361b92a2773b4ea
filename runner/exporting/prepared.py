"""The first and the last step of an export: copy the model, and hold the file against it."""

import copy
import textwrap
from collections.abc import Callable

import attrs
import torch
from torch import Tensor, nn

from runner.compression.attached.weights import CompressedWeight, compressed_weights
from runner.compression.lifecycle import detach
from runner.compression.runtime.convert import reset_runtime
from runner.compression.tensor.batches import evaluating
from runner.compression.tensor.calls import (
    Inputs,
    call,
    describe_shapes,
    map_tensors,
    plain_batch,
    tensors,
)
from runner.compression.tensor.precision import half_type, in_type_of
from runner.errors import UserError
from runner.exporting.check import CheckedBatch, check_outputs
from runner.exporting.contract import Session, Signature
from runner.exporting.names import output_names
from runner.exporting.source_lines import forward_line


@attrs.frozen(kw_only=True, eq=False)
class PreparedModel:
    """A copy of a model that an exporter may change, and the outputs that its file must give.

    Attributes:
        model: float32, on the CPU and in eval mode. Its plain modules hold the decoded weights.
        example: on the CPU, with floats as float32.
        weights: the compression that was taken off `model`.
    """

    model: nn.Module
    example: Inputs
    signature: Signature
    weights: list[CompressedWeight]
    output_names: list[str]
    _was_16_bit: bool
    # The example comes first. Their `actual` outputs are still to be filled in.
    _batches: list[CheckedBatch]

    def check(
        self,
        session: Session,
        *,
        runtime_rounds: bool = False,
        takes: Callable[[Inputs], bool] = lambda batch: True,
    ) -> float:
        """Raise if the loaded file disagrees with the model. Return its largest relative error.

        Args:
            runtime_rounds: whether the runtime rounds activations on its own.
            takes: whether the file is meant to take a batch's sizes.
        """
        checked = [
            attrs.evolve(batch, actual=self._run_file(session, batch.inputs))
            for batch in self._batches
            if takes(batch.inputs)
        ]
        return check_outputs(
            checked,
            self.output_names,
            runtime_rounds=runtime_rounds or self._was_16_bit,
            forward=forward_line(self.model),
        )

    def _run_file(self, session: Session, batch: Inputs) -> list[Tensor]:
        try:
            return session(map_tensors(as_float32, batch))
        except MemoryError:
            raise
        except Exception as error:
            shapes = describe_shapes(batch)
            cause = textwrap.shorten(str(error), 240).rstrip(".")
            raise UserError(
                f"{forward_line(self.model)}: the file fails on a batch that the model takes "
                f"({shapes}): {cause}. Remove any Python branch or loop on a size, or deploy the "
                "packed file."
            ) from error


def prepare_export(
    model: nn.Module, example: Inputs, signature: Signature | None = None
) -> PreparedModel:
    """Copy a float or compressed model, record its outputs, and take the compression off it."""
    model = copy.deepcopy(model)
    reset_runtime(model)
    model.cpu().eval()
    example = _on_cpu(example)
    if signature is None:
        signature = Signature.batch_first(example)
    checks = tuple(_on_cpu(batch) for batch in signature.checks)

    weights = list(compressed_weights(model))
    # The example runs last, because a model may keep what it has computed for a size.
    batches = [*checks, example]
    expected = [run_model(model, batch) for batch in batches]
    detach(model)
    unrounded: list[list[Tensor] | None] = [None] * len(batches)
    if any(weight.input is not None for weight in weights):
        unrounded = [tensors(run_model(model, batch)) for batch in batches]
    recorded = [
        CheckedBatch(inputs=batch, actual=[], expected=tensors(outputs), unrounded=without_rounding)
        for batch, outputs, without_rounding in zip(batches, expected, unrounded, strict=True)
    ]

    was_16_bit = half_type(model) is not None
    return PreparedModel(
        model=model.float(),
        example=map_tensors(as_float32, example),
        signature=attrs.evolve(signature, checks=checks),
        weights=weights,
        output_names=output_names(expected[-1]),
        was_16_bit=was_16_bit,
        batches=recorded[::-1],
    )


def as_float32(x: Tensor) -> Tensor:
    """Convert floats to float32, and leave other tensors as they are."""
    if x.is_floating_point():
        return x.float()
    return x


def _on_cpu(batch: Inputs) -> Inputs:
    moved: Inputs = map_tensors(lambda x: x.detach().cpu(), plain_batch(batch))
    return moved


@torch.no_grad()
def run_model(model: nn.Module, example: Inputs) -> object:
    """Run the model in eval mode, along the path that a trace takes."""
    # torch's fused encoder, which no trace takes, returns zeros at padded positions.
    fastpath_was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    device = next((parameter.device for parameter in model.parameters()), None)
    # A forward may write into its inputs.
    inputs = map_tensors(lambda x: x.to(device, copy=True), example)
    try:
        with evaluating(model):
            return call(model, in_type_of(model, inputs))
    finally:
        torch.backends.mha.set_fastpath_enabled(fastpath_was_enabled)
