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


def _estimate(
    function: Function, x: Tensor, hard: Tensor, limit: float | None, at: float
) -> Tensor:
    """`hard` with the function's gradient, which is cancelled where `|x|` exceeds `limit`."""
    if limit is not None:
        x = torch.where(x.abs() <= limit, x, x.detach())
    if function == "approx_sign":  # Bi-Real Net (Liu et al., 2018)
        x = clip(x, -1, 1)
        x = 2 * x - x * x.abs()
    elif function == "swish_sign":  # BNN+ (Darabi et al., 2018)
        gate = torch.sigmoid(_SWISH_SLOPE * x)
        x = 2 * gate * (1 + _SWISH_SLOPE * x * (1 - gate)) - 1
    elif function == "progressive_sign" and at < _HARD_FROM:
        hard = torch.lerp(x.detach().clamp(-1, 1), hard, at / _HARD_FROM)
    return straight_through(x, hard)


class BinaryInput(InputTransform):
    def __init__(self, function: Function, limit: float | None, pad_value: float | None) -> None:
        step = function in ("heaviside", "dorefa")
        super().__init__(
            PackedInput(
                kind="step" if step else "sign",
                threshold=0.5 if function == "dorefa" else 0.0,
                pad_value=(0.0 if step else -1.0) if pad_value is None else pad_value,
            )
        )
        self._function, self._limit = function, limit
        self._varied: bool | None = None

    def observe(self, x: Tensor) -> None:
        low, high = apply_input(self.fixed, x).aminmax()
        self._varied = self._varied or bool(low < high)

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
        return _estimate(self._function, x, hard, self._limit, self.progress or 0.0)


@attrs.frozen(kw_only=True)
class Binarize(Codec):
    """Weights of -1 and +1 (0 and 1 for `heaviside`), and by default inputs too."""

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
        pad_value = None if self.pad_value is None else float(self.pad_value)
        return BinaryInput(self.inputs, self.cancel_gradient, pad_value) if self.inputs else None

    def side_bytes(self, layer: Layer) -> int:
        return 4 + 2 * layer.rows * self.channel_scale

    def encode(self, matrix: Tensor, state: State) -> PackedWeight:
        step = self.weights == "heaviside"
        high = matrix > 0 if step else matrix >= 0
        scale = None
        if self.channel_scale or self.weights == "dorefa":
            # The mean magnitude of what is not zeroed minimises the squared error (XNOR-Net).
            used = high if step else torch.ones_like(high) if state.mask is None else state.mask
            axes = 1 if self.channel_scale else (0, 1)
            total = (matrix.abs() * used).sum(dim=axes, keepdim=True)
            scale = round_to_fp16(total / used.sum(dim=axes, keepdim=True).clamp(min=1))
        return PackedWeight(
            shape=tuple(matrix.shape),
            bits=1,
            codes=high.to(torch.uint8, memory_format=torch.contiguous_format),
            table=matrix.new_tensor([[0.0 if step else -1.0, 1.0]]),
            scale=scale,
        )

    def simulate(self, matrix: Tensor, state: State) -> Tensor:
        hard = self.encode(matrix.detach(), state).matrix()
        return _estimate(self.weights, matrix, hard, self.cancel_gradient, state.progress)
