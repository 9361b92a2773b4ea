"""Linear layers and 2-D convolutions on one bit a weight and input, by XOR and popcount."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.plugin_api import Fusion, Kernel, KernelLayer, PackedWeight, UserError

from . import native
from .checks import bias_of, check_images, check_rows, native_refusal
from .layout import PANEL, from_words, is_channels_last, pad_to, to_words
from .windows import BitImage, Geometry, empty_image, pack_image

ROWS, PLANES, BITS = range(3)


class Epilogue(NamedTuple):
    """What becomes of a layer's sums (`Output` in csrc/jobs.h). All are padded to whole panels."""

    scale: Tensor
    bias: Tensor
    threshold: Tensor | None = None
    flip: Tensor | None = None


class Binary(Kernel):
    priority = -10
    transforms_input = True

    @classmethod
    def refusal(cls, layer: KernelLayer) -> str | None:
        packed, module = layer.packed, layer.module
        if layer.input is None or layer.input.kind not in ("sign", "step"):
            return "the input is not binary"
        if packed.table is None or packed.table.tolist() != [[-1, 1]] or packed.mask is not None:
            return "the weight is not all -1 and +1"
        if packed.scale is not None and packed.scale.shape[1] > 1:
            return "the weight has group scales"
        if layer.kind == "convolution" and not is_plain_convolution(module):
            return "only for 2-D convolutions with one group and constant padding"
        return native_refusal(layer)

    def __init__(self, layer: KernelLayer) -> None:
        packed, transform = layer.packed, layer.input
        assert packed.codes is not None and transform is not None
        self.is_convolution = layer.kind == "convolution"
        self.geometry = Geometry.of(layer.module) if self.is_convolution else Geometry()
        self.outputs, columns = packed.codes.shape
        self.channels = columns // math.prod(self.geometry.kernel)
        codes = packed.codes.reshape(self.outputs, self.channels, -1)
        self.words = to_words(pad_to(codes.transpose(1, 2), PANEL).flatten(1), 1)
        self._rest = attrs.evolve(packed, codes=None)
        scale = torch.ones(1) if packed.scale is None else packed.scale.flatten()
        scale = scale.float().expand(self.outputs)
        self.epilogue = Epilogue(pad_to(scale, PANEL), pad_to(bias_of(layer), PANEL))

        # With d differing bits, a sum over signs is columns - 2d, and over steps (+1 weights) - d.
        self.step = transform.kind == "step"
        self.threshold = torch.tensor(transform.threshold if self.step else 0, dtype=torch.float32)
        base = packed.codes.sum(1) if self.step else torch.full((self.outputs,), columns)
        self.base = pad_to(base.float(), PANEL)
        # C pads with zero bits. Another value adds its excess times the weights that it meets.
        excess = transform.pad_value - (0 if self.step else -1)
        self.border: Tensor | None = None
        if excess and any(self.geometry.sides):
            taps = (2 * codes.sum(1) - self.channels).float() * excess
            self.border = taps.view(self.outputs, 1, *self.geometry.kernel)
        self._border_base: tuple[tuple[int, ...], Tensor] = (), self.base

    def packed(self) -> PackedWeight:
        taps, padded = math.prod(self.geometry.kernel), self.channels + -self.channels % PANEL
        codes = from_words(self.words, 1, self.outputs, taps * padded)
        codes = codes.view(self.outputs, taps, padded)[..., : self.channels]
        return attrs.evolve(self._rest, codes=codes.transpose(1, 2).flatten(1).contiguous())

    @classmethod
    def fuse(
        cls, modules: Sequence[nn.Module], kernels: Mapping[nn.Module, Kernel]
    ) -> Fusion | None:
        from .binary_chain import fuse_chain  # it imports this module

        return fuse_chain(modules, {m: k for m, k in kernels.items() if isinstance(k, Binary)})

    def forward(self, x: Tensor) -> Tensor:
        if self.is_convolution and x.dim() == 3:
            return self.forward(x[None].contiguous())[0]
        y = self.to_floats(self.pack(x), self.epilogue, is_channels_last(x))
        return y if self.is_convolution else y.view(*x.shape[:-1], self.outputs)

    def pack(self, x: Tensor) -> BitImage:
        if self.is_convolution:
            check_images(x, self.channels, 2)
        else:
            check_rows(x, self.channels)
            x = x.reshape(-1, self.channels, 1, 1)
        return pack_image(x, self.threshold, self.step)

    def to_floats(self, image: BitImage, epilogue: Epilogue, channels_last: bool) -> Tensor:
        window = self.geometry.over(image)
        batch, size, layout = window[0], window[4:6], ROWS
        if not self.is_convolution:
            shape: tuple[int, ...] = batch, self.outputs
        elif channels_last:
            shape = batch, *size, self.outputs
        else:
            shape, layout = (batch, self.outputs, *size), PLANES
        y = self.base.new_empty(shape)
        self._run(image, window, y, layout, epilogue)
        return y.permute(0, 3, 1, 2) if self.is_convolution and channels_last else y

    def to_bits(self, image: BitImage, epilogue: Epilogue) -> BitImage:
        window = self.geometry.over(image)
        result = empty_image(window[0], self.outputs, *window[4:6])
        self._run(image, window, result.bits, BITS, epilogue)
        return result

    def _run(
        self, image: BitImage, window: tuple[int, ...], out: Tensor, layout: int, epilogue: Epilogue
    ) -> None:
        if image.channels != self.channels:
            raise UserError(f"A binary layer of {self.channels} inputs got {image.channels}.")
        base = (self.base, 0) if self.border is None else (self._base(window), len(self.base))
        output = out, layout, self.outputs, *epilogue
        work = window[0] * window[4] * window[5] * self.words.numel()
        slope = -1 if self.step else -2
        native.run("binary", image.bits, self.words, *base, slope, *window, *output, work=work)

    def _base(self, window: tuple[int, ...]) -> Tensor:
        """[pixels, outputs]: the base with what the padding adds, kept for the last image size."""
        assert self.border is not None
        size, base = self._border_base
        if size != window[2:4]:
            size, geometry = window[2:4], self.geometry
            outside = functional.pad(self.base.new_zeros(1, 1, *size), geometry.sides, value=1)
            taps = functional.unfold(
                outside, geometry.kernel, geometry.dilation, 0, geometry.stride
            )
            # In float64, which autocast leaves alone.
            added = (taps[0].t().double() @ self.border.flatten(1).t().double()).float()
            base = pad_to(added, PANEL) + self.base
            self._border_base = size, base
        return base


def is_plain_convolution(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv2d) and module.groups == 1 and module.padding_mode == "zeros"
