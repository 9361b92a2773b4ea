"""Turning 8-bit pixels into a model's inputs."""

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
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return pixels.div(255).sub_(mean).div_(std)

    def as_dict(self) -> dict[str, Any]:
        """The value of `DataInfo.preprocessing`."""
        return {"pixels": {"mean": list(self.mean), "std": list(self.std)}}
