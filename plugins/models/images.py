"""What the convolutional models share: the layout of their input, and when to pool."""

import torch
from torch import Tensor

from runner.plugin_api import UserError

# Small images keep a map of this side at least, and large ones are averaged down to about it,
# so the first linear layer has a similar size whatever the image.
_SMALLEST_SIDE = 3
_LARGEST_SIDE = 4


def image_batch(x: Tensor, training: bool) -> Tensor:
    """Return floats of [batch, channels, height, width], also for [batch, height, width]."""
    if not x.is_floating_point():
        x = x.float()
    if x.dim() == 3:
        x = x.unsqueeze(1)
    # Pooling and batch norm train far faster on channels-last maps. Only the input is converted,
    # which leaves the weights contiguous and an exported graph free of copies.
    if training:
        x = x.to(memory_format=torch.channels_last)
    return x


def plan_pooling(height: int, width: int, depth: int) -> tuple[list[int], tuple[int, int], int]:
    """Choose the pooling for `depth` convolutions.

    Returns:
        The max-pooling window after each convolution (1 for none), the window of a last average,
        and the number of pixels that are left.
    """
    if not depth:
        raise UserError(
            "model.channels: is empty. Give a width for each convolution, as in [16,32]."
        )
    windows = []
    for _ in range(depth):
        can_halve = min(height, width) // 2 >= _SMALLEST_SIDE
        window = 2 if can_halve else 1
        windows.append(window)
        height //= window
        width //= window

    window_height = max(height // _LARGEST_SIDE, 1)
    window_width = max(width // _LARGEST_SIDE, 1)
    pixels = (height // window_height) * (width // window_width)
    return windows, (window_height, window_width), pixels
