"""Fusing a run of binary layers, so that only bits pass between them.

Between two binary layers, batch norm, an activation and the next layer's sign together are one
comparison for each channel, and max pooling is an OR or an AND of its results.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.plugin_api import Fusion, has_own_forward

from . import native
from .binary import BITS, Binary, Epilogue, is_plain_convolution
from .checks import check_images
from .layout import PANEL, is_channels_last, pack_codes, pad_to, to_panels
from .windows import BitImage, Geometry, empty_image

# In eval mode these never change the order of two values, and treat all channels alike.
_MONOTONE = (nn.Identity, nn.Dropout, nn.Dropout2d, nn.Hardtanh, nn.ReLU, nn.ReLU6, nn.Tanh)
# A float convolution with more weights to an output than this is faster in torch.
_STEM_WEIGHTS = 256
_FAR = 1e30


class Stem:
    """The small float convolution that starts a binary network. It only ever emits bits."""

    is_convolution = True

    def __init__(self, conv: nn.Conv2d) -> None:
        weight = conv.weight.detach()
        self.outputs, self.channels = weight.shape[:2]
        self.geometry, self.weights = Geometry.of(conv), to_panels(weight.flatten(1))
        bias = weight.new_zeros(self.outputs) if conv.bias is None else conv.bias.detach().float()
        self.epilogue = Epilogue(pad_to(torch.ones_like(bias), PANEL), pad_to(bias, PANEL))

    @staticmethod
    def takes(module: Any) -> bool:
        if not is_plain_convolution(module) or has_own_forward(module):
            return False
        weight: Tensor = module.weight
        small = 0 < weight[:1].numel() <= _STEM_WEIGHTS
        return small and weight.dtype == torch.float32 and weight.is_cpu

    def pack(self, x: Tensor) -> Tensor:
        check_images(x, self.channels, 2)
        return functional.pad(x, self.geometry.sides).contiguous()

    def to_bits(self, x: Tensor, epilogue: Epilogue) -> BitImage:
        window = self.geometry._replace(sides=(0, 0, 0, 0)).window(*x.shape)
        image = empty_image(len(x), self.outputs, *window[4:6])
        output = image.bits, BITS, self.outputs, *epilogue
        work = len(x) * window[4] * window[5] * self.weights.numel()
        native.run("stem", x, self.weights, *window, *output, work=work)
        return image


@attrs.frozen(eq=False)
class Link:
    """A layer and all that follows it, up to the input bits of the next."""

    layer: Any
    epilogue: Epilogue
    pool: Geometry | None
    invert: Tensor
    flatten: bool

    def run(self, x: Tensor | BitImage) -> BitImage:
        image: BitImage = self.layer.to_bits(x, self.epilogue)
        if self.pool:
            window = self.pool.over(image)
            bits, image = image.bits, empty_image(*window[:2], *window[4:6])
            native.run("pool", bits, image.bits, self.invert, *window, work=64 * bits.numel())
        if self.flatten:
            bits, channels = image
            batch, pixels = len(bits), bits.shape[1] * bits.shape[2]
            image = empty_image(batch, channels * pixels, 1, 1)
            native.run("flatten", bits, image.bits, batch, channels, pixels, work=64 * bits.numel())
        return image


@attrs.frozen(eq=False)
class Chain:
    links: list[Link]
    last: Binary
    epilogue: Epilogue

    def forward(self, x: Tensor) -> Tensor:
        passed = (self.links[0].layer if self.links else self.last).pack(x)
        for link in self.links:
            passed = link.run(passed)
        return self.last.to_floats(passed, self.epilogue, is_channels_last(x))


def fuse_chain(modules: Sequence[Any], kernels: Mapping[nn.Module, Binary]) -> Fusion | None:
    """The longest chain at the start of `modules`, if it holds more than one of them."""
    if modules[0] not in kernels and not Stem.takes(modules[0]):
        return None
    first = layer = kernels.get(modules[0]) or Stem(modules[0])
    links, length = [], 1
    for index, module in enumerate(modules[1:], start=1):
        if module in kernels:
            if (link := _link(layer, modules[length:index], kernels[module])) is None:
                break
            links.append(link)
            layer, length = kernels[module], index + 1
    if isinstance(layer, Stem):
        return None
    epilogue = layer.epilogue
    if length < len(modules) and _is_batch_norm(modules[length], layer):
        epilogue, length = _fold(epilogue, modules[length]), length + 1
    chain = Chain(links, layer, epilogue)
    return Fusion(length, 4 if first.is_convolution else 2, chain.forward) if length > 1 else None


def _is_batch_norm(module: Any, layer: Binary | Stem) -> bool:
    return (
        type(module) is (nn.BatchNorm2d if layer.is_convolution else nn.BatchNorm1d)
        and not has_own_forward(module)
        and module.num_features == layer.outputs
        and getattr(module.running_mean, "dtype", None) == torch.float32
    )


def _fold(epilogue: Epilogue, norm: Any) -> Epilogue:
    with torch.no_grad():
        gain = (norm.running_var + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
        shift = (0 if norm.bias is None else norm.bias) - norm.running_mean * gain
    gain, shift = pad_to(gain, PANEL), pad_to(shift, PANEL)
    return Epilogue(epilogue.scale * gain, epilogue.bias * gain + shift)


def _link(layer: Binary | Stem, between: Sequence[Any], consumer: Binary) -> Link | None:
    pointwise: list[nn.Module] = []
    pool, before_pool, flatten = None, 0, False
    for module in between:
        is_image = layer.is_convolution and not flatten
        if has_own_forward(module):
            return None
        if type(module) in _MONOTONE or (_is_batch_norm(module, layer) and not flatten):
            pointwise.append(module)
        elif type(module) is nn.MaxPool2d and is_image and not pool:
            if module.ceil_mode or module.return_indices:
                return None
            pool, before_pool = Geometry.of(module), len(pointwise)
        elif (
            type(module) is nn.Flatten
            and is_image
            and (module.start_dim, module.end_dim) == (1, -1)
        ):
            flatten = True
        else:
            return None
    if consumer.is_convolution != (layer.is_convolution and not flatten):
        return None

    def bit(values: Tensor, start: int = 0) -> Tensor:
        x = values.clone().view(1, -1, *[1, 1] * layer.is_convolution)
        with torch.no_grad():
            for module in pointwise[start:]:
                x = module.forward(x)
        return (x > consumer.threshold if consumer.step else x >= 0).flatten()

    far = torch.full((layer.outputs,), _FAR, dtype=torch.float32)
    threshold = pad_to(_switching_point(bit, far), PANEL, math.nan)
    epilogue = layer.epilogue._replace(threshold=threshold, flip=_bits(bit(-far)))
    # Where what follows the pooling is falling, the largest value has the smallest bit.
    invert = _bits(bit(-far, before_pool) & ~bit(far, before_pool))
    return Link(layer, epilogue, pool, invert, flatten)


def _bits(flags: Tensor) -> Tensor:
    return pack_codes(pad_to(flags.to(torch.uint8), PANEL), 1)


def _switching_point(bit: Callable[[Tensor], Tensor], far: Tensor) -> Tensor:
    """Per channel, the least float32 whose bit is not that of `-far`; NaN if there is none.

    Bisecting the modules themselves, where algebra would round differently, keeps ties exact.
    """

    def value(rank: Tensor) -> Tensor:
        return rank.abs().int().view(torch.float32) * rank.sign()

    start, high = bit(-far), far.view(torch.int32).long()
    low = -high
    for _ in range(32):
        middle = (low + high) // 2
        switched = bit(value(middle)) != start
        low, high = torch.where(switched, low, middle), torch.where(switched, middle, high)
    return value(high).masked_fill(bit(far) == start, math.nan)
