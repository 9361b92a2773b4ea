"""Compute one binary linear layer or 2-D convolution, by XOR and popcount.

The sums are exact. Only applying the scale and the bias rounds, once.
"""

import math
from typing import NamedTuple

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.plugin_api import Kernel, KernelLayer, PackedWeight, UserError

from . import native
from .checks import bias_of, check_images, check_rows
from .layout import PANEL, from_words, is_channels_last, pad_to, to_words
from .windows import (
    BITS,
    INPUT_SIZE,
    OUTPUT_SIZE,
    PLANES,
    ROWS,
    BitImage,
    Geometry,
    empty_image,
    pack_image,
)


class Epilogue(NamedTuple):
    """What is done to a layer's sums (`Output` in csrc/jobs.h). All are padded to whole panels.

    A float output is `sum * scale + bias`. A bit output is `(that >= threshold) ^ flip`.
    """

    scale: Tensor
    bias: Tensor
    threshold: Tensor | None = None
    flip: Tensor | None = None


class BinaryLayer(Kernel):
    """Hold a binary weight as words of bits, and multiply bit images by it.

    A linear layer runs as a 1 x 1 convolution on images of one pixel.

    Attributes:
        step: true if the inputs are 0 and 1, false if they are -1 and +1.
        base: [padded outputs], each output's sum if no bit of input and weight differs.
        border: [outputs, 1, kernel height, kernel width], what a padded pixel adds to the sum at
            each place of the kernel. None if zero bits already stand for the padding.
    """

    transforms_input = True

    def __init__(self, layer: KernelLayer) -> None:
        packed = layer.packed
        transform = layer.input
        assert packed.codes is not None and transform is not None
        self.is_convolution = layer.kind == "convolution"
        self.geometry = Geometry.of(layer.module) if self.is_convolution else Geometry()
        self.outputs, columns = packed.codes.shape
        self.channels = columns // math.prod(self.geometry.kernel)

        # Order each row's bits like a window of a bit image: by pixel, then by channel.
        codes = packed.codes.reshape(self.outputs, self.channels, -1)
        codes_by_pixel = pad_to(codes.transpose(1, 2), PANEL)
        self.words = to_words(codes_by_pixel.flatten(1), 1)
        self._rest = attrs.evolve(packed, codes=None)

        scale = torch.ones(1)
        if packed.scale is not None:
            scale = packed.scale.flatten()
        scale = scale.float().expand(self.outputs)
        self.epilogue = Epilogue(pad_to(scale, PANEL), pad_to(bias_of(layer), PANEL))

        self.step = transform.kind == "step"
        if self.step:
            # With d differing bits, the sum is the number of +1 weights minus d.
            base = packed.codes.sum(1)
            threshold = transform.threshold
            zero_bit_value = 0
        else:
            # With d differing bits, the sum is columns - 2d.
            base = torch.full((self.outputs,), columns)
            threshold = 0
            zero_bit_value = -1
        self.threshold = torch.tensor(threshold, dtype=torch.float32)
        self.base = pad_to(base.float(), PANEL)

        # C pads with zero bits. Another value adds its excess times the weights that it meets.
        excess = transform.pad_value - zero_bit_value
        self.border: Tensor | None = None
        if excess and any(self.geometry.sides):
            weight_sums = (2 * codes.sum(1) - self.channels).float()
            self.border = (weight_sums * excess).view(self.outputs, 1, *self.geometry.kernel)
        # The last image size, and `_base_with_border` for it.
        self._border_base: tuple[tuple[int, ...], Tensor] = ((), self.base)

    def packed(self) -> PackedWeight:
        pixels = math.prod(self.geometry.kernel)
        padded_channels = math.ceil(self.channels / PANEL) * PANEL
        codes = from_words(self.words, 1, self.outputs, pixels * padded_channels)
        codes = codes.view(self.outputs, pixels, padded_channels)[..., : self.channels]
        codes = codes.transpose(1, 2).flatten(1).contiguous()
        return attrs.evolve(self._rest, codes=codes)

    def forward(self, x: Tensor) -> Tensor:
        if self.is_convolution and x.dim() == 3:
            return self.forward(x[None].contiguous())[0]
        image = self.pack(x)
        y = self.to_floats(image, self.epilogue, is_channels_last(x))
        if self.is_convolution:
            return y
        return y.view(*x.shape[:-1], self.outputs)

    def pack(self, x: Tensor) -> BitImage:
        """Check the layer's float input, and binarize it."""
        if self.is_convolution:
            check_images(x, self.channels, 2)
        else:
            check_rows(x, self.channels)
            x = x.reshape(-1, self.channels, 1, 1)
        return pack_image(x, self.threshold, self.step)

    def to_floats(self, image: BitImage, epilogue: Epilogue, channels_last: bool) -> Tensor:
        """Run the layer to floats: [batch, outputs], and for a convolution [..., height, width]."""
        window = self.geometry.over(image)
        batch = window[0]
        if not self.is_convolution:
            y = self.base.new_empty((batch, self.outputs))
            self._run(image, window, y, ROWS, epilogue)
            return y
        height, width = window[OUTPUT_SIZE]
        if channels_last:
            y = self.base.new_empty((batch, height, width, self.outputs))
            self._run(image, window, y, ROWS, epilogue)
            return y.permute(0, 3, 1, 2)
        y = self.base.new_empty((batch, self.outputs, height, width))
        self._run(image, window, y, PLANES, epilogue)
        return y

    def to_bits(self, image: BitImage, epilogue: Epilogue) -> BitImage:
        """Run the layer, and binarize its output by the thresholds of `epilogue`."""
        window = self.geometry.over(image)
        batch = window[0]
        height, width = window[OUTPUT_SIZE]
        result = empty_image(batch, self.outputs, height, width)
        self._run(image, window, result.bits, BITS, epilogue)
        return result

    def _run(
        self, image: BitImage, window: tuple[int, ...], out: Tensor, layout: int, epilogue: Epilogue
    ) -> None:
        """Run the `BinaryJob` of csrc/jobs.h, which fills `out`."""
        if image.channels != self.channels:
            raise UserError(f"A binary layer of {self.channels} inputs got {image.channels}.")
        if self.border is None:
            base = self.base
            base_stride = 0
        else:
            base = self._base_with_border(window[INPUT_SIZE])
            base_stride = len(self.base)
        slope = -1 if self.step else -2
        batch = window[0]
        height, width = window[OUTPUT_SIZE]
        work = batch * height * width * self.words.numel()
        output = (out, layout, self.outputs, *epilogue)
        native.run(
            "binary", image.bits, self.words, base, base_stride, slope, *window, *output, work=work
        )

    def _base_with_border(self, image_size: tuple[int, ...]) -> Tensor:
        """Return [pixels, padded outputs]: the base plus what the padding adds at each pixel."""
        assert self.border is not None
        cached_size, cached_base = self._border_base
        if cached_size == image_size:
            return cached_base
        geometry = self.geometry
        inside = self.base.new_zeros(1, 1, *image_size)
        is_padding = functional.pad(inside, geometry.sides, value=1)
        windows = functional.unfold(
            is_padding, geometry.kernel, geometry.dilation, 0, geometry.stride
        )
        # In float64, which autocast leaves alone.
        added = windows[0].t().double() @ self.border.flatten(1).t().double()
        base = pad_to(added.float(), PANEL) + self.base
        self._border_base = (image_size, base)
        return base


def is_plain_convolution(module: nn.Module) -> bool:
    """Tell whether `module` is a `Conv2d` with one group and constant padding."""
    return isinstance(module, nn.Conv2d) and module.groups == 1 and module.padding_mode == "zeros"
