"""Check a layer and its input for a CPU kernel. The C code trusts whatever passes here."""

import torch
from torch import Tensor

from runner.plugin_api import KernelLayer, UserError

from . import native


def dtype_unsupported_reason(layer: KernelLayer) -> str | None:
    """Say that float32 can't hold the layer's numbers, or return None if it can."""
    dtype = layer.packed.dtype
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"the layer is {dtype}, not float32 or a 16-bit type"
    return None


def native_unsupported_reason(layer: KernelLayer) -> str | None:
    """Say why no C kernel can run this layer, or return None if one may."""
    reason = dtype_unsupported_reason(layer)
    if reason:
        return reason
    if native.library() is None:
        return native.MISSING
    return None


def bias_of(layer: KernelLayer) -> Tensor:
    """Return a float32 copy of the bias, [outputs], or zeros if there is none."""
    outputs = layer.packed.shape[layer.packed.axis]
    bias = getattr(layer.module, "bias", None)
    if bias is None:
        return torch.zeros(outputs, dtype=torch.float32)
    return torch.empty(outputs, dtype=torch.float32).copy_(bias.detach())


def check_rows(x: Tensor, columns: int) -> None:
    """Raise unless `x` is float32 [..., columns] on the CPU."""
    if x.dtype != torch.float32 or not x.is_cpu or not x.dim() or x.shape[-1] != columns:
        raise _input_error(x, f"[..., {columns}]")


def check_images(x: Tensor, channels: int, spatial_axes: int) -> None:
    """Raise unless `x` is float32 [batch, channels, ...] on the CPU. The batch axis is optional."""
    shape_fits = x.dim() - spatial_axes in (1, 2) and x.shape[-spatial_axes - 1] == channels
    if x.dtype != torch.float32 or not x.is_cpu or not shape_fits:
        raise _input_error(x, f"[batch, {channels}{', size' * spatial_axes}]")


def _input_error(x: Tensor, expected_shape: str) -> UserError:
    return UserError(
        f"This layer's CPU kernel takes float32 {expected_shape} on the CPU, "
        f"but got {x.dtype} {list(x.shape)} on {x.device}."
    )
