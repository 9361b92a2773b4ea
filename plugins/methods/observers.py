"""Quantize a layer's input to 8 bits, on the range of each batch or on an observed range."""

from collections.abc import Callable
from typing import Literal

import attrs
import torch
from torch import Tensor

from runner.plugin_api import InputTransform, PackedInput, apply_input, fake_quantize, input_grid

RangeRule = Literal["minmax", "moving_average", "mse"]
MOMENTUM = 0.01
_BINS = 2048


class DynamicInput(InputTransform):
    """Quantize each batch, or each token, on its own range, whenever `active(progress)` is true."""

    def __init__(self, active: Callable[[float], bool], per_token: bool = False) -> None:
        if per_token:
            super().__init__(PackedInput(kind="token", zero_point=128))
        else:
            super().__init__(PackedInput(kind="dynamic"))
        self._active = active

    def forward(self, x: Tensor) -> Tensor:
        progress = self.progress or 0.0
        if not self._active(progress):
            return x
        return apply_input(self.fixed, x)


class StaticInput(InputTransform):
    """Quantize all batches on one range, which is observed in calibration and in fine-tuning.

    Attributes:
        bounds: the range as [low, high]. It always includes zero.
        batches: how many batches have been observed. Before the first, inputs pass unchanged.
    """

    bounds: Tensor
    batches: Tensor

    def __init__(
        self, rule: RangeRule, observing: Callable[[float], bool], active: Callable[[float], bool]
    ) -> None:
        super().__init__(PackedInput(kind="static"))
        self._rule = rule
        self._observing = observing
        self._active = active
        self.register_buffer("bounds", torch.zeros(2))
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    @torch.no_grad()
    def observe(self, x: Tensor) -> None:
        """Update the range with one batch."""
        if not x.numel():
            return
        low, high = x.aminmax()
        seen = torch.stack([low.clamp(max=0), high.clamp(min=0)]).float()
        if self._rule == "mse":
            seen = _least_error_bounds(x, seen)
        # An overflow under mixed precision must not ruin the range for good.
        seen = torch.where(seen.isfinite(), seen, self.bounds)
        self.batches += 1
        if self._rule == "minmax":
            is_wider = seen.abs() > self.bounds.abs()
            self.bounds.copy_(torch.where(is_wider, seen, self.bounds))
        else:
            # A plain mean at first, so that the first batch has no special weight.
            momentum = self.batches.reciprocal().clamp(min=MOMENTUM)
            self.bounds += (seen - self.bounds) * momentum

    def forward(self, x: Tensor) -> Tensor:
        progress = self.progress or 0.0
        if self.training and self._observing(progress):
            self.observe(x.detach())
        if not self._active(progress):
            return x
        scale, zero_point = input_grid(self.bounds[0], self.bounds[1])
        rounded = fake_quantize(x, scale, zero_point)
        return torch.where(self.batches > 0, rounded, x)

    def packed(self) -> PackedInput | None:
        if self.batches == 0:
            return None
        scale, zero_point = input_grid(self.bounds[0], self.bounds[1])
        return attrs.evolve(self.fixed, scale=scale.item(), zero_point=int(zero_point))


def _least_error_bounds(x: Tensor, bounds: Tensor) -> Tensor:
    """Shrink `bounds`, [low, high], to the least squared error on a histogram of `x`."""
    low, high = bounds.tolist()
    if not 0 < high - low < float("inf"):
        return bounds
    counts = torch.histc(x.float().cpu(), _BINS, low, high).to(x.device)
    bin_width = (high - low) / _BINS
    centres = low + (torch.arange(_BINS, device=x.device) + 0.5) * bin_width

    factors = torch.linspace(1, 0.05, 39, device=x.device)
    candidates = factors[:, None] * bounds
    clipped = centres.clamp(candidates[:, :1], candidates[:, 1:])
    clipping_error = (centres - clipped).square()
    # Rounding to a step of `scale` has a mean squared error of scale**2 / 12.
    scale = candidates.diff(dim=1) / 255
    rounding_error = scale.square() / 12
    total_error = ((clipping_error + rounding_error) * counts).sum(dim=1)
    return candidates[total_error.argmin()]
