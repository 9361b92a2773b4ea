"""Turn 8-bit pixels into a model's inputs."""

from typing import Any

import attrs
import torch
from torch import Tensor


@attrs.frozen
class Pixels:
    """`(pixel / 255 - mean) / std`, with one value for all channels or one for each."""

    mean: tuple[float, ...] = attrs.field(default=(0.0,), converter=tuple[float, ...])
    std: tuple[float, ...] = attrs.field(default=(1.0,), converter=tuple[float, ...])

    def __call__(self, pixels: Tensor) -> Tensor:
        mean = torch.tensor(self.mean).view(-1, 1, 1)
        std = torch.tensor(self.std).view(-1, 1, 1)
        return pixels.div(255).sub_(mean).div_(std)

    def as_dict(self) -> dict[str, Any]:
        """Return the value of `DataInfo.preprocessing`."""
        return {"pixels": {"mean": list(self.mean), "std": list(self.std)}}
