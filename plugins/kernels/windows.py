"""The geometry of 2-D convolutions and pooling, and the bit images that they slide over."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.plugin_api import UserError

from . import native
from .layout import PANEL


class BitImage(NamedTuple):
    """One bit a value, as int16 [batch, height, width, ceil(channels / 16)]."""

    bits: Tensor
    channels: int


def empty_image(batch: int, channels: int, height: int, width: int) -> BitImage:
    shape = batch, height, width, math.ceil(channels / PANEL)
    return BitImage(torch.empty(shape, dtype=torch.int16, device="cpu"), channels)


def pack_image(x: Tensor, threshold: Tensor, strict: bool) -> BitImage:
    """float32 [batch, channels, height, width] as bits: set above the threshold, or from it on."""
    batch, channels, height, width = x.shape
    image = empty_image(batch, channels, height, width)
    if x.is_contiguous(memory_format=torch.channels_last):
        x, sizes = x.permute(0, 2, 3, 1), (batch * height * width, channels, 1)
    else:
        x, sizes = x.contiguous(), (batch, channels, height * width)
    native.run("pack", x, image.bits, *sizes, int(strict), threshold, work=4 * x.numel())
    return image


class Geometry(NamedTuple):
    """Pairs are (vertical, horizontal); `sides` is (left, right, top, bottom), as torch pads."""

    kernel: tuple[int, ...] = (1, 1)
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    sides: tuple[int, ...] = (0, 0, 0, 0)

    @classmethod
    def of(cls, module: Any) -> "Geometry":
        if isinstance(module, nn.Conv2d):
            sides = tuple(map(int, module._reversed_padding_repeated_twice))
        else:
            top, left = _pair(module.padding)
            sides = left, left, top, top
        return cls(_pair(module.kernel_size), _pair(module.stride), _pair(module.dilation), sides)

    def window(self, batch: int, channels: int, height: int, width: int) -> tuple[int, ...]:
        """The `Window` of csrc/jobs.h. Its fields 4 and 5 are the output's height and width."""
        left, right, top, bottom = self.sides
        (kernel_y, kernel_x), (dilation_y, dilation_x) = self.kernel, self.dilation
        spare_y = height + top + bottom - dilation_y * (kernel_y - 1) - 1
        spare_x = width + left + right - dilation_x * (kernel_x - 1) - 1
        if min(spare_y, spare_x) < 0 or min(height, width, *self.stride, *self.dilation) < 1:
            raise UserError(f"An input of {height} x {width} does not fit the window {self}.")
        out = spare_y // self.stride[0] + 1, spare_x // self.stride[1] + 1
        sizes = batch, channels, height, width, *out
        return *sizes, *self.kernel, *self.stride, *self.dilation, top, left

    def over(self, image: BitImage) -> tuple[int, ...]:
        batch, height, width, _ = image.bits.shape
        return self.window(batch, image.channels, height, width)


def _pair(value: Any) -> tuple[int, int]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    return int(values[0]), int(values[-1])
