"""The geometry of 2-D convolutions and pooling, and the bit images that they slide over."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.plugin_api import UserError

from . import native
from .layout import PANEL

# Where the tuple from `Geometry.window` holds (height, width). Its first field is the batch size.
# It is a plain tuple because one is made on every call of a layer.
INPUT_SIZE = slice(2, 4)
OUTPUT_SIZE = slice(4, 6)
# Layouts in csrc/jobs.h: floats with channels last or first, or a bit image.
ROWS, PLANES, BITS = range(3)


class BitImage(NamedTuple):
    """One bit a value, as int16 [batch, height, width, ceil(channels / 16)]."""

    bits: Tensor
    channels: int


def empty_image(batch: int, channels: int, height: int, width: int) -> BitImage:
    """Allocate a bit image for C to fill."""
    shape = (batch, height, width, math.ceil(channels / PANEL))
    return BitImage(torch.empty(shape, dtype=torch.int16, device="cpu"), channels)


def pack_image(x: Tensor, threshold: Tensor, strict: bool) -> BitImage:
    """Binarize float32 [batch, channels, height, width].

    A bit is set where `x > threshold` if `strict`, and otherwise where `x >= threshold`.
    """
    batch, channels, height, width = x.shape
    image = empty_image(batch, channels, height, width)
    if x.is_contiguous(memory_format=torch.channels_last):
        # In memory, each pixel is then like a sample of its own.
        x = x.permute(0, 2, 3, 1)
        sizes = (batch * height * width, channels, 1)
    else:
        x = x.contiguous()
        sizes = (batch, channels, height * width)
    native.run("pack", x, image.bits, *sizes, int(strict), threshold, work=4 * x.numel())
    return image


class Geometry(NamedTuple):
    """How a convolution or a pooling slides over an image.

    Pairs are (vertical, horizontal). `sides` is the padding, in the order in which torch pads:
    (left, right, top, bottom).
    """

    kernel: tuple[int, ...] = (1, 1)
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    sides: tuple[int, ...] = (0, 0, 0, 0)

    @classmethod
    def of(cls, module: Any) -> "Geometry":
        """Read the geometry of a `Conv2d`, a `MaxPool2d`, or a `Conv1d` on an image of one line."""
        if isinstance(module, nn.Conv1d):
            left, right = map(int, module._reversed_padding_repeated_twice)
            steps = [(1, *size) for size in (module.kernel_size, module.stride, module.dilation)]
            return cls(steps[0], steps[1], steps[2], (left, right, 0, 0))
        if isinstance(module, nn.Conv2d):
            sides = tuple(map(int, module._reversed_padding_repeated_twice))
        else:
            top, left = _pair(module.padding)
            sides = (left, left, top, top)
        return cls(_pair(module.kernel_size), _pair(module.stride), _pair(module.dilation), sides)

    def window(self, batch: int, channels: int, height: int, width: int) -> tuple[int, ...]:
        """Return the fields of `Window` in csrc/jobs.h. Raise if the input is too small."""
        left, right, top, bottom = self.sides
        kernel_y, kernel_x = self.kernel
        stride_y, stride_x = self.stride
        dilation_y, dilation_x = self.dilation
        # How far the kernel can move within the padded image.
        travel_y = height + top + bottom - dilation_y * (kernel_y - 1) - 1
        travel_x = width + left + right - dilation_x * (kernel_x - 1) - 1
        smallest_size = min(height, width, stride_y, stride_x, dilation_y, dilation_x)
        if travel_y < 0 or travel_x < 0 or smallest_size < 1:
            raise UserError(f"An input of {height} x {width} is smaller than the window {self}.")
        out_height = travel_y // stride_y + 1
        out_width = travel_x // stride_x + 1
        sizes = (batch, channels, height, width, out_height, out_width)
        return (*sizes, *self.kernel, *self.stride, *self.dilation, top, left)

    def over(self, image: BitImage) -> tuple[int, ...]:
        """Return the `window` for a bit image."""
        batch, height, width, _ = image.bits.shape
        return self.window(batch, image.channels, height, width)


def _pair(value: Any) -> tuple[int, int]:
    """Read a size that torch takes as one number, or as a sequence of one or two."""
    if isinstance(value, tuple | list):
        return int(value[0]), int(value[-1])
    return int(value), int(value)
