"""8-bit inputs on a range that is observed in calibration and in fine-tuning."""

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
    def __init__(self, active: Callable[[float], bool]) -> None:
        super().__init__(PackedInput(kind="dynamic"))
        self._active = active

    def forward(self, x: Tensor) -> Tensor:
        return apply_input(self.fixed, x) if self._active(self.progress or 0.0) else x


class StaticInput(InputTransform):
    bounds: Tensor
    batches: Tensor

    def __init__(
        self, rule: RangeRule, observing: Callable[[float], bool], active: Callable[[float], bool]
    ) -> None:
        super().__init__(PackedInput(kind="static"))
        self._rule, self._observing, self._active = rule, observing, active
        self.register_buffer("bounds", torch.zeros(2))
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    @torch.no_grad()
    def observe(self, x: Tensor) -> None:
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
            self.bounds.copy_(torch.where(seen.abs() > self.bounds.abs(), seen, self.bounds))
        else:
            # A plain mean at first, so that the first batch has no special weight.
            self.bounds += (seen - self.bounds) * self.batches.reciprocal().clamp(min=MOMENTUM)

    def forward(self, x: Tensor) -> Tensor:
        progress = self.progress or 0.0
        if self.training and self._observing(progress):
            self.observe(x.detach())
        if not self._active(progress):
            return x
        rounded = fake_quantize(x, *input_grid(self.bounds[0], self.bounds[1]))
        return torch.where(self.batches > 0, rounded, x)

    def packed(self) -> PackedInput | None:
        if self.batches == 0:
            return None
        scale, zero_point = input_grid(self.bounds[0], self.bounds[1])
        return attrs.evolve(self.fixed, scale=scale.item(), zero_point=int(zero_point))


def _least_error_bounds(x: Tensor, bounds: Tensor) -> Tensor:
    """The shrunken range with the least squared error on a histogram of `x`."""
    low, high = bounds.tolist()
    if not 0 < high - low < float("inf"):
        return bounds
    counts = torch.histc(x.float().cpu(), _BINS, low, high).to(x.device)
    centres = low + (torch.arange(_BINS, device=x.device) + 0.5) * ((high - low) / _BINS)
    candidates = torch.linspace(1, 0.05, 39, device=x.device)[:, None] * bounds
    clipping = (centres - centres.clamp(candidates[:, :1], candidates[:, 1:])).square()
    rounding = (candidates.diff(dim=1) / 255).square() / 12
    return candidates[((clipping + rounding) * counts).sum(dim=1).argmin()]
