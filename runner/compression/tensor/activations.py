"""What a compressed layer does to its input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from runner.compression.tensor.packed import PackedInput, clip, straight_through

_MAX_CODE = 255
# The scale of a token that is all zeros.
MIN_TOKEN_SCALE = 2.0**-100


def input_grid(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale and zero point for 8-bit inputs, as ONNX's DynamicQuantizeLinear does."""
    low = low.float().clamp(max=0)
    high = high.float().clamp(min=0)
    scale = (high - low) / _MAX_CODE
    scale = scale.masked_fill(scale < torch.finfo(torch.float32).tiny, 1.0)
    zero_point = (-low / scale).round().clamp(0, _MAX_CODE)
    return scale, zero_point


def token_scales(x: Tensor, zero_point: int) -> Tensor:
    """Return float32 [..., 1]: the least scale that fits each vector around `zero_point`."""
    x = x.detach().float()
    # Products, not quotients, which some devices and runtimes would turn into products.
    scales = x.amax(dim=-1, keepdim=True) * (1 / (_MAX_CODE - zero_point))
    if zero_point:
        scales = torch.maximum(scales, x.amin(dim=-1, keepdim=True) * (-1 / zero_point))
    return scales.clamp(min=MIN_TOKEN_SCALE)


def fake_quantize(x: Tensor, scale: Tensor, zero_point: Tensor | int) -> Tensor:
    """Round to 8 bits and back. Gradients pass straight through, except where `x` is clipped."""
    levels = (x.detach().float() / scale).round_()
    bounds: Any = (-zero_point, _MAX_CODE - zero_point)
    if x.requires_grad:
        x = torch.where(levels == levels.clamp(*bounds), x, x.detach())
    rounded = levels.clamp_(*bounds).mul_(scale).to(x.dtype)
    return straight_through(x, rounded)


def apply_input(packed: PackedInput, x: Tensor, column_scale: Tensor | None = None) -> Tensor:
    """Quantize or binarize `x` as `packed` says. Kernels and exporters have to match this.

    `column_scale` is that of the layer's weight, if it has one.
    """
    if column_scale is not None:
        factors = column_scale.float()
        return (apply_input(packed, x.float() * factors) / factors).to(x.dtype)

    if packed.kind == "token":
        scales = token_scales(x, packed.zero_point)
        return fake_quantize(x, scales, packed.zero_point)

    if packed.kind == "static":
        # A tensor divisor: CUDA would multiply by the reciprocal of a Python number.
        scale = torch.full((), packed.scale, dtype=torch.float32, device=x.device)
        return fake_quantize(x, scale, packed.zero_point)

    if packed.kind == "dynamic":
        if x.numel() == 0:
            return x
        low, high = x.detach().aminmax()
        scale, zero_point = input_grid(low, high)
        return fake_quantize(x, scale, zero_point)

    if packed.kind == "sign":
        binary = (x >= 0).to(x.dtype) * 2 - 1
    else:
        binary = (x > packed.threshold).to(x.dtype)
    if not x.requires_grad:
        return binary
    return straight_through(clip(x, -1, 1), binary)


def on_values(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply an elementwise function, also to the nested tensors that TransformerEncoder makes."""
    if not x.is_nested:
        return function(x)
    parts = x.unbind()
    lengths = [len(part) for part in parts]
    results = function(torch.cat(parts)).split(lengths)
    return torch.nested.as_nested_tensor(list(results), layout=x.layout)


class InputTransform(nn.Module):
    """Applies a fixed `PackedInput`. Codecs subclass it to calibrate or train one.

    Attributes:
        progress: the fraction of fine-tuning that has passed; None until calibration is over,
            and the layer sees its float input.
        bypassed: a kernel does this step itself.
    """

    def __init__(self, fixed: PackedInput) -> None:
        super().__init__()
        self.fixed = fixed
        self.progress: float | None = None
        self.bypassed = False

    def bind(self, state: Any) -> None:
        """Take note of the `State` of the layer's weight, if the transform depends on it."""

    def observe(self, x: Tensor) -> None:
        """Look at one batch of the float model's inputs to this layer."""

    def stays_float(self) -> bool:
        """Tell whether the codec chose to leave this input as it is."""
        return False

    def packed(self) -> PackedInput | None:
        """Return the final form, or None if that depends on inputs and none were seen."""
        return self.fixed

    def forward(self, x: Tensor) -> Tensor:
        return apply_input(self.fixed, x)

    def extra_repr(self) -> str:
        return self.fixed.kind


class SmoothedInput(InputTransform):
    """Applies a fixed `PackedInput` in front of a weight that has a `column_scale`."""

    column_scale: Tensor

    def __init__(self, fixed: PackedInput, column_scale: Tensor) -> None:
        super().__init__(fixed)
        self.register_buffer("column_scale", column_scale, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return apply_input(self.fixed, x, self.column_scale)
