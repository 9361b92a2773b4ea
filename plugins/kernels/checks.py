"""What CPU kernels ask of a layer and of its input. C code trusts whatever passes here."""

import torch
from torch import Tensor

from runner.plugin_api import KernelLayer, UserError

from . import native


def float32_refusal(layer: KernelLayer) -> str | None:
    dtype = layer.packed.dtype
    return None if dtype == torch.float32 else f"the layer is {dtype}, not float32"


def native_refusal(layer: KernelLayer) -> str | None:
    return float32_refusal(layer) or (None if native.library() else native.MISSING)


def bias_of(layer: KernelLayer) -> Tensor:
    """A float32 copy of the bias, with one value for each output; zeros if there is none."""
    outputs = layer.packed.shape[layer.packed.axis]
    bias = getattr(layer.module, "bias", None)
    if bias is None:
        return torch.zeros(outputs, dtype=torch.float32)
    return torch.empty(outputs, dtype=torch.float32).copy_(bias.detach())


def check_rows(x: Tensor, columns: int) -> None:
    """Raise unless `x` is float32 [..., columns] on the CPU."""
    if x.dtype != torch.float32 or not x.is_cpu or not x.dim() or x.shape[-1] != columns:
        raise _misfit(x, f"[..., {columns}]")


def check_images(x: Tensor, channels: int, spatial: int) -> None:
    """Raise unless `x` is float32 [batch, channels, ...] on the CPU. The batch axis is optional."""
    fits = x.dim() - spatial in (1, 2) and x.shape[-spatial - 1] == channels
    if x.dtype != torch.float32 or not x.is_cpu or not fits:
        raise _misfit(x, f"[batch, {channels}{', size' * spatial}]")


def _misfit(x: Tensor, shape: str) -> UserError:
    return UserError(
        f"This layer's CPU kernel takes float32 {shape} on the CPU, "
        f"but got {x.dtype} {list(x.shape)} on {x.device}."
    )
