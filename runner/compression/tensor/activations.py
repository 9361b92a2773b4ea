"""What a compressed layer does to its input."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from runner.compression.tensor.packed import PackedInput, clip, straight_through

_TOP = 255


def input_grid(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and zero point of 8-bit inputs in a range, as in ONNX's DynamicQuantizeLinear."""
    low, high = low.float().clamp(max=0), high.float().clamp(min=0)
    scale = (high - low) / _TOP
    scale = scale.masked_fill(scale < torch.finfo(torch.float32).tiny, 1.0)
    return scale, (-low / scale).round().clamp(0, _TOP)


def fake_quantize(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """Round to 8 bits and back. Gradients pass straight through, except where `x` is clipped."""
    levels = (x.detach().float() / scale).round_()
    clipped = levels.clamp(-zero_point, _TOP - zero_point)
    if x.requires_grad:
        x = torch.where(levels == clipped, x, x.detach())
    return straight_through(x, clipped.mul_(scale).to(x.dtype))


def apply_input(packed: PackedInput, x: Tensor) -> Tensor:
    """The reference for every kind of `PackedInput`."""
    if packed.kind == "static":
        # A tensor divisor: CUDA would multiply by the reciprocal of a Python number.
        scale = torch.full((), packed.scale, dtype=torch.float32, device=x.device)
        return fake_quantize(x, scale, torch.full_like(scale, packed.zero_point))
    if packed.kind == "dynamic":
        return fake_quantize(x, *input_grid(*x.detach().aminmax())) if x.numel() else x
    high = x >= 0 if packed.kind == "sign" else x > packed.threshold
    value = high.to(x.dtype) * 2 - 1 if packed.kind == "sign" else high.to(x.dtype)
    return straight_through(clip(x, -1, 1), value) if x.requires_grad else value


def on_values(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply an elementwise function, also to the nested tensors that TransformerEncoder makes."""
    if not x.is_nested:
        return function(x)
    parts = x.unbind()
    done = function(torch.cat(parts)).split([len(part) for part in parts])
    return torch.nested.as_nested_tensor(list(done), layout=x.layout)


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

    def observe(self, x: Tensor) -> None:
        """Look at one batch of the float model's inputs to this layer."""

    def packed(self) -> PackedInput | None:
        """The final form, or None if it depends on inputs and none were seen."""
        return self.fixed

    def forward(self, x: Tensor) -> Tensor:
        return apply_input(self.fixed, x)

    def extra_repr(self) -> str:
        return self.fixed.kind
