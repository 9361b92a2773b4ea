"""Keep int8 weights exact in the fastest kernels of x86 without VNNI.

Those add the products of each two neighbouring input channels in 16 bits. With inputs up to 255,
that is exact if the two weights add up to at most 128. Few pairs are large and of one sign, so
this costs half a bit at most, where 7-bit weights would cost a whole one.
"""

import torch
from torch import Tensor

from runner.plugin_api import Layer, round_to_fp16

ZERO_POINT = 128
_MAX_LEVEL = 127
_MAX_SUM = 128


def row_scales(matrix: Tensor, layer: Layer, *, is_paired: bool) -> Tensor:
    """Return the scales, [rows, 1], that fit each weight and, if `is_paired`, each pair's sum."""
    largest = matrix.abs().amax(dim=1)
    if is_paired:
        first, second = _pairs(matrix, layer)
        if first.numel():
            largest = torch.maximum(largest, (first + second).abs().amax(dim=(1, 2)))
    scale = largest[:, None] / _MAX_LEVEL
    is_empty = scale < torch.finfo(torch.float32).tiny
    return round_to_fp16(scale.masked_fill(is_empty, 2**-14))


def clamp_pairs(codes: Tensor, layer: Layer) -> None:
    """Shrink the second code of each pair that is too large, in place."""
    first, second = _pairs(codes, layer)
    first_level = first.short() - ZERO_POINT
    lowest = ZERO_POINT - _MAX_SUM - first_level
    highest = ZERO_POINT + _MAX_SUM - first_level
    second.copy_(second.short().clamp(lowest, highest))


def _pairs(matrix: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
    """View the even and the odd input channels, each as [rows, pairs, kernel positions]."""
    by_channel = matrix.unflatten(1, (-1, layer.kernel_size))
    paired = by_channel.shape[1] // 2 * 2
    return by_channel[:, 0:paired:2], by_channel[:, 1:paired:2]
