"""8-bit weights and inputs, in the form that suits each layer. `tuned_trial` finds that form."""

from typing import Annotated, Any, Literal

import attrs
import torch
from torch import Tensor

from runner.plugin_api import (
    Allowance,
    CalibrationStats,
    Codec,
    InputTransform,
    Layer,
    Need,
    PackedWeight,
    Range,
    State,
    Trial,
    round_to_fp16,
)

from . import pairs
from .tuned_input import TunedInput
from .tuned_trial import LayerTrial

# However much it costs, layers are widened until the model is this close.
_MAX_DIVERGENCE = 0.03


@attrs.frozen(kw_only=True)
class Int8Tuned(Codec):
    """Choose each layer's smoothing, input ranges and width by their effect on the outputs.

    Attributes:
        divergence: the squared error of the outputs, as a share of their variance, to aim for.
        max_cost: the share of the float model's time that may be spent to get there.
    """

    bits: Literal[8] = 8
    divergence: Annotated[float, Range(0, 1)] = 0.0005
    max_cost: Annotated[float, Range(0, 10)] = 0.05

    def needs(self) -> set[Need]:
        return {"inputs", "trial"}

    def shared(self) -> dict[str, Any]:
        return {"divergence": self.divergence, "max_cost": self.max_cost}

    def input_transform(self) -> InputTransform:
        return TunedInput()

    def side_bytes(self, layer: Layer) -> int:
        if layer.kind == "linear":
            return 2 * (layer.rows + layer.columns)
        return 2 * layer.rows

    def allocate(self, layer: Layer) -> dict[str, Tensor]:
        return {
            "scale": torch.ones(layer.rows, 1),
            "column_scale": torch.ones(layer.columns),
            "smoothing": torch.tensor(0.0),
            "range_percent": torch.tensor(100),
            "is_measured": torch.tensor(False),
            "is_wide": torch.tensor(False),
            **TunedInput.allocate(),
        }

    def trial(self, matrix: Tensor, state: State) -> Trial:
        allowance = Allowance(
            divergence=self.divergence,
            cost=self.max_cost,
            max_divergence=max(self.divergence, _MAX_DIVERGENCE),
        )
        return LayerTrial(matrix, state, allowance)

    def choice(self, state: State) -> str:
        if state["is_wide"]:
            return "float weights and input"
        packed = TunedInput.stored(state)
        if packed is None:
            parts = ["8-bit weights only"]
        elif packed.kind == "token":
            parts = ["a scale for each token"]
        else:
            parts = [f"static input on {int(state['range_percent'])}% of its range"]
        if state["smoothing"]:
            parts.append(f"smoothing {float(state['smoothing'])}")
        if not state["is_measured"]:
            parts.append("unmeasured: no gradient reaches it")
        return ", ".join(parts)

    def fit(self, matrix: Tensor, state: State, evidence: CalibrationStats) -> Tensor:
        self.update(matrix, state)
        return matrix

    def update(self, matrix: Tensor, state: State) -> None:
        smoothed = matrix / state["column_scale"].float()
        is_paired = TunedInput.is_quantized(state)
        state["scale"].copy_(pairs.row_scales(smoothed, state.layer, is_paired=is_paired))

    def encode(self, matrix: Tensor, state: State) -> PackedWeight:
        shape = tuple(matrix.shape)
        if state["is_wide"]:
            values = round_to_fp16(matrix, floor=matrix.abs().mean())
            fits_16_bits = torch.equal(values.half().float(), values)
            return PackedWeight(shape=shape, bits=16 if fits_16_bits else 32, values=values)

        column_scale = None
        if state["smoothing"]:
            column_scale = state["column_scale"].float().clone()
        grid = PackedWeight(
            shape=shape,
            bits=8,
            scale=state["scale"].float().clone(),
            zero_point=matrix.new_full((1, 1), pairs.ZERO_POINT, dtype=torch.uint8),
            column_scale=column_scale,
        )
        packed = grid.nearest(matrix)
        if TunedInput.is_quantized(state):
            assert packed.codes is not None
            pairs.clamp_pairs(packed.codes, state.layer)
        return packed
