"""One-bit weights and inputs, and the estimators that let gradients through them."""

import logging
from typing import Annotated, Literal, Self

import attrs
import torch
from torch import Tensor

from runner.plugin_api import (
    Codec,
    InputTransform,
    Layer,
    PackedInput,
    PackedWeight,
    Range,
    State,
    apply_input,
    clip,
    round_to_fp16,
    straight_through,
)

Function = Literal["sign", "approx_sign", "swish_sign", "progressive_sign", "heaviside", "dorefa"]
log = logging.getLogger(__name__)
_SWISH_SLOPE = 5.0
# The progressive sign is a true sign from here on, so that batch norm can settle on it.
_HARD_FROM = 0.75


def _with_estimated_gradient(
    function: Function, x: Tensor, hard: Tensor, limit: float | None, progress: float
) -> Tensor:
    """Return `hard`, the binarized `x`, with the gradient that `function` estimates for it.

    The gradient is zero where `|x|` exceeds `limit`. Early in training, `progressive_sign`
    returns a blend of `hard` and `x`.
    """
    if limit is not None:
        x = torch.where(x.abs() <= limit, x, x.detach())
    if function == "approx_sign":  # Bi-Real Net (Liu et al., 2018)
        x = clip(x, -1, 1)
        x = 2 * x - x * x.abs()
    elif function == "swish_sign":  # BNN+ (Darabi et al., 2018)
        gate = torch.sigmoid(_SWISH_SLOPE * x)
        x = 2 * gate * (1 + _SWISH_SLOPE * x * (1 - gate)) - 1
    elif function == "progressive_sign" and progress < _HARD_FROM:
        clipped = x.detach().clamp(-1, 1)
        hard = torch.lerp(clipped, hard, progress / _HARD_FROM)
    return straight_through(x, hard)


def _packed_input(function: Function, pad_value: float | None) -> PackedInput:
    """Describe how `function` binarizes an input. Padding defaults to the lower of its values."""
    if function == "heaviside":
        packed = PackedInput(kind="step", threshold=0.0, pad_value=0.0)
    elif function == "dorefa":
        packed = PackedInput(kind="step", threshold=0.5, pad_value=0.0)
    else:
        packed = PackedInput(kind="sign", threshold=0.0, pad_value=-1.0)
    if pad_value is None:
        return packed
    return attrs.evolve(packed, pad_value=float(pad_value))


class BinaryInput(InputTransform):
    """Binarize a layer's input, and warn if calibration saw only one of the two values."""

    def __init__(self, function: Function, limit: float | None, pad_value: float | None) -> None:
        super().__init__(_packed_input(function, pad_value))
        self._function = function
        self._limit = limit
        # Whether any batch held both values. None until a batch has been observed.
        self._varied: bool | None = None

    def observe(self, x: Tensor) -> None:
        low, high = apply_input(self.fixed, x).aminmax()
        if not self._varied:
            self._varied = bool(low < high)

    def packed(self) -> PackedInput:
        if self._varied is False:
            log.warning(
                "A binarized input was one constant in all of calibration, as a sign is after a "
                "ReLU. Use inputs: heaviside or inputs: null there."
            )
        return self.fixed

    def forward(self, x: Tensor) -> Tensor:
        hard = apply_input(self.fixed, x.detach())
        if not self.training:
            return straight_through(clip(x, -1, 1), hard)
        if self._function == "dorefa":  # Zhou et al., 2016
            x = clip(x, 0, 1)
        progress = self.progress or 0.0
        return _with_estimated_gradient(self._function, x, hard, self._limit, progress)


@attrs.frozen(kw_only=True)
class Binarize(Codec):
    """Store weights as -1 and +1 (0 and 1 for `heaviside`). By default, binarize inputs too."""

    weights: Function = "sign"
    inputs: Function | None = "sign"
    channel_scale: bool = False
    cancel_gradient: Annotated[float, Range(above=0)] | None = 1.0
    pad_value: Literal[-1, 0, 1] | None = None
    bits: int = attrs.field(default=1, init=False)

    def objection(self, layer: Layer) -> str | None:
        if self.inputs and layer.hidden_input:
            return f"its input can't be binarized, since {layer.hidden_input}"
        return None

    def substitute(self, layer: Layer) -> Self:
        return attrs.evolve(self, inputs=None)

    def input_transform(self) -> InputTransform | None:
        if not self.inputs:
            return None
        return BinaryInput(self.inputs, self.cancel_gradient, self.pad_value)

    def side_bytes(self, layer: Layer) -> int:
        table_bytes = 4
        if self.channel_scale:
            return table_bytes + 2 * layer.rows
        return table_bytes

    def encode(self, matrix: Tensor, state: State) -> PackedWeight:
        if self.weights == "heaviside":
            is_high = matrix > 0
            low_value = 0.0
        else:
            is_high = matrix >= 0
            low_value = -1.0
        return PackedWeight(
            shape=tuple(matrix.shape),
            bits=1,
            codes=is_high.to(torch.uint8, memory_format=torch.contiguous_format),
            table=matrix.new_tensor([[low_value, 1.0]]),
            scale=self._scale(matrix, is_high, state.mask),
        )

    def simulate(self, matrix: Tensor, state: State) -> Tensor:
        hard = self.encode(matrix.detach(), state).matrix()
        return _with_estimated_gradient(
            self.weights, matrix, hard, self.cancel_gradient, state.progress
        )

    def _scale(self, matrix: Tensor, is_high: Tensor, mask: Tensor | None) -> Tensor | None:
        """Return the scale, [rows, 1] or [1, 1], or None if these settings have none.

        The mean magnitude of the weights that are not zeroed minimises the squared error
        (XNOR-Net).
        """
        if not self.channel_scale and self.weights != "dorefa":
            return None
        if self.weights == "heaviside":
            nonzero = is_high
        elif mask is not None:
            nonzero = mask
        else:
            nonzero = torch.ones_like(is_high)
        axes = 1 if self.channel_scale else (0, 1)
        total = (matrix.abs() * nonzero).sum(dim=axes, keepdim=True)
        count = nonzero.sum(dim=axes, keepdim=True).clamp(min=1)
        return round_to_fp16(total / count)
