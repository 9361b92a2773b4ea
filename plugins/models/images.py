"""What the convolutional models share: the layout of their input, and when to pool."""

import torch
from torch import Tensor

from runner.plugin_api import UserError

# Small images keep a map of this side at least, and large ones are averaged down to about it,
# so the first linear layer has a similar size whatever the image.
_SMALLEST_SIDE = 3
_LARGEST_SIDE = 4


def image_batch(x: Tensor, training: bool) -> Tensor:
    """[batch, channels, height, width], from that or from [batch, height, width]."""
    if not x.is_floating_point():
        x = x.float()
    if x.dim() == 3:
        x = x.unsqueeze(1)
    # Pooling and batch norm train far faster on channels-last maps. Only the input is converted,
    # which leaves the weights contiguous and an exported graph free of copies.
    return x.to(memory_format=torch.channels_last) if training else x


def plan_pooling(height: int, width: int, depth: int) -> tuple[list[int], tuple[int, int], int]:
    """The pooling window after each convolution, a last averaging window, and the pixels left."""
    if not depth:
        raise UserError(
            "model.channels: is empty. Give a width for each convolution, as in [16,32]."
        )
    windows = []
    for _ in range(depth):
        window = 2 if min(height, width) // 2 >= _SMALLEST_SIDE else 1
        height, width = height // window, width // window
        windows.append(window)
    rows, columns = max(height // _LARGEST_SIDE, 1), max(width // _LARGEST_SIDE, 1)
    return windows, (rows, columns), (height // rows) * (width // columns)
