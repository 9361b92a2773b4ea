"""Fuse a run of binary layers, so that only bits pass between them.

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
from .binary_layer import BinaryLayer, Epilogue, is_plain_convolution
from .checks import check_images
from .layout import PANEL, is_channels_last, pack_codes, pad_to, to_panels
from .windows import BITS, OUTPUT_SIZE, BitImage, Geometry, empty_image

# In eval mode these never change the order of two values, and treat all channels alike.
_MONOTONE = (nn.Identity, nn.Dropout, nn.Dropout2d, nn.Hardtanh, nn.ReLU, nn.ReLU6, nn.Tanh)
# A float convolution with more weights to an output than this is faster in torch.
_STEM_WEIGHTS = 256
# Stands for the far end of the number line, on either side of any threshold.
_FAR = 1e30


class Stem:
    """Run the small float convolution that starts a binary network, straight to bits.

    It adds in another order than torch, so a value within rounding error of a sign's threshold
    can land on the other side.
    """

    is_convolution = True

    def __init__(self, conv: nn.Conv2d) -> None:
        weight = conv.weight.detach()
        self.outputs, self.channels = weight.shape[:2]
        self.geometry = Geometry.of(conv)
        self.weights = to_panels(weight.flatten(1))
        bias = weight.new_zeros(self.outputs)
        if conv.bias is not None:
            bias = conv.bias.detach().float()
        scale = torch.ones_like(bias)
        self.epilogue = Epilogue(pad_to(scale, PANEL), pad_to(bias, PANEL))

    @staticmethod
    def supports(module: Any) -> bool:
        if not is_plain_convolution(module) or has_own_forward(module):
            return False
        weight: Tensor = module.weight
        is_small = 0 < weight[:1].numel() <= _STEM_WEIGHTS
        return is_small and weight.dtype == torch.float32 and weight.is_cpu

    def pack(self, x: Tensor) -> Tensor:
        """Check the input [batch, channels, height, width], and pad it. It stays float."""
        check_images(x, self.channels, 2)
        return functional.pad(x, self.geometry.sides).contiguous()

    def to_bits(self, x: Tensor, epilogue: Epilogue) -> BitImage:
        """Convolve the padded input, and binarize the output by the thresholds of `epilogue`."""
        without_padding = self.geometry._replace(sides=(0, 0, 0, 0))
        window = without_padding.window(*x.shape)
        batch = window[0]
        height, width = window[OUTPUT_SIZE]
        image = empty_image(batch, self.outputs, height, width)
        output = (image.bits, BITS, self.outputs, *epilogue)
        work = batch * height * width * self.weights.numel()
        native.run("stem", x, self.weights, *window, *output, work=work)
        return image


@attrs.frozen(eq=False)
class Link:
    """A layer and all that follows it, up to the input bits of the next binary layer.

    Attributes:
        layer: a `BinaryLayer` or a `Stem`.
        invert: a bit for each channel, set where pooling is an AND in place of an OR.
    """

    layer: Any
    epilogue: Epilogue
    pool: Geometry | None
    invert: Tensor
    flatten: bool

    def run(self, x: Tensor | BitImage) -> BitImage:
        image: BitImage = self.layer.to_bits(x, self.epilogue)
        if self.pool:
            bits, channels = image
            window = self.pool.over(image)
            batch = window[0]
            height, width = window[OUTPUT_SIZE]
            image = empty_image(batch, channels, height, width)
            native.run("pool", bits, image.bits, self.invert, *window, work=64 * bits.numel())
        if self.flatten:
            bits, channels = image
            batch, height, width, _ = bits.shape
            pixels = height * width
            image = empty_image(batch, channels * pixels, 1, 1)
            native.run("flatten", bits, image.bits, batch, channels, pixels, work=64 * bits.numel())
        return image


@attrs.frozen(eq=False)
class Chain:
    """Links that pass bits on, and a last layer that gives floats through `epilogue`."""

    links: list[Link]
    last: BinaryLayer
    epilogue: Epilogue

    def forward(self, x: Tensor) -> Tensor:
        first = self.links[0].layer if self.links else self.last
        image = first.pack(x)
        for link in self.links:
            image = link.run(image)
        return self.last.to_floats(image, self.epilogue, is_channels_last(x))


def fuse_chain(modules: Sequence[Any], kernels: Mapping[nn.Module, BinaryLayer]) -> Fusion | None:
    """Fuse the longest chain at the start of `modules`. Return None if that is under two."""
    first: BinaryLayer | Stem
    if modules[0] in kernels:
        first = kernels[modules[0]]
    elif Stem.supports(modules[0]):
        first = Stem(modules[0])
    else:
        return None

    # Link each layer to the next binary one, for as long as the modules between them allow it.
    links = []
    last = first
    length = 1
    for index, module in enumerate(modules[1:], start=1):
        if module not in kernels:
            continue
        link = _make_link(last, modules[length:index], kernels[module])
        if link is None:
            break
        links.append(link)
        last = kernels[module]
        length = index + 1
    if isinstance(last, Stem):
        return None

    epilogue = last.epilogue
    if length < len(modules) and _is_batch_norm(modules[length], last):
        epilogue = _fold_batch_norm(epilogue, modules[length])
        length += 1
    if length == 1:
        return None
    input_axes = 4 if first.is_convolution else 2
    return Fusion(length, input_axes, Chain(links, last, epilogue).forward)


def _is_batch_norm(module: Any, layer: BinaryLayer | Stem) -> bool:
    """Tell whether `module` is a float32 batch norm with running statistics for `layer`."""
    expected_type = nn.BatchNorm2d if layer.is_convolution else nn.BatchNorm1d
    if type(module) is not expected_type or has_own_forward(module):
        return False
    if module.num_features != layer.outputs or module.running_mean is None:
        return False
    return bool(module.running_mean.dtype == torch.float32)


def _fold_batch_norm(epilogue: Epilogue, norm: Any) -> Epilogue:
    """Return an epilogue whose scale and bias also apply `norm`."""
    with torch.no_grad():
        gain = (norm.running_var + norm.eps).rsqrt()
        if norm.weight is not None:
            gain = gain * norm.weight
        norm_bias = 0
        if norm.bias is not None:
            norm_bias = norm.bias
        shift = norm_bias - norm.running_mean * gain
    gain = pad_to(gain, PANEL)
    shift = pad_to(shift, PANEL)
    return Epilogue(epilogue.scale * gain, epilogue.bias * gain + shift)


@attrs.define
class _Between:
    """The modules between two binary layers, sorted by what they do.

    Attributes:
        pointwise: the batch norms and activations, in order.
        before_pool: how many of them come before the pooling.
    """

    pointwise: list[nn.Module] = attrs.field(factory=list)
    pool: Geometry | None = None
    before_pool: int = 0
    flatten: bool = False


def _sort_between(layer: BinaryLayer | Stem, modules: Sequence[Any]) -> _Between | None:
    """Sort the `modules` that follow `layer`. Return None if one of them can't work on bits."""
    between = _Between()
    for module in modules:
        if has_own_forward(module):
            return None
        is_image = layer.is_convolution and not between.flatten
        is_norm = _is_batch_norm(module, layer) and not between.flatten
        if type(module) in _MONOTONE or is_norm:
            between.pointwise.append(module)
        elif type(module) is nn.MaxPool2d and is_image and between.pool is None:
            if module.ceil_mode or module.return_indices:
                return None
            between.pool = Geometry.of(module)
            between.before_pool = len(between.pointwise)
        elif type(module) is nn.Flatten and is_image:
            if (module.start_dim, module.end_dim) != (1, -1):
                return None
            between.flatten = True
        else:
            return None
    return between


def _make_link(
    layer: BinaryLayer | Stem, modules: Sequence[Any], next_layer: BinaryLayer
) -> Link | None:
    """Link `layer` to `next_layer` through `modules`. Return None if bits can't pass that way."""
    between = _sort_between(layer, modules)
    if between is None:
        return None
    gives_images = layer.is_convolution and not between.flatten
    if next_layer.is_convolution != gives_images:
        return None

    def next_bits(values: Tensor, start: int = 0) -> Tensor:
        """Pass a value per channel through the pointwise modules from `start` on, and binarize."""
        x = values.clone().view(1, -1)
        if layer.is_convolution:
            x = x.view(1, -1, 1, 1)
        with torch.no_grad():
            for module in between.pointwise[start:]:
                x = module.forward(x)
        if next_layer.step:
            return (x > next_layer.threshold).flatten()
        return (x >= 0).flatten()

    far = torch.full((layer.outputs,), _FAR, dtype=torch.float32)
    threshold = pad_to(_find_thresholds(next_bits, far), PANEL, math.nan)
    flip = _pack_flags(next_bits(-far))
    epilogue = layer.epilogue._replace(threshold=threshold, flip=flip)
    # Where what follows the pooling is falling, the largest value has the smallest bit.
    is_falling = next_bits(-far, between.before_pool) & ~next_bits(far, between.before_pool)
    return Link(layer, epilogue, between.pool, _pack_flags(is_falling), between.flatten)


def _pack_flags(flags: Tensor) -> Tensor:
    """Pack bool [channels] into bits, padded to whole panels."""
    return pack_codes(pad_to(flags.to(torch.uint8), PANEL), 1)


def _find_thresholds(next_bits: Callable[[Tensor], Tensor], far: Tensor) -> Tensor:
    """Find for each channel the least float32 whose bit is not that of `-far`, or else NaN.

    Bisecting the modules themselves, where algebra would round differently, keeps ties exact.
    The search runs over ranks: the bits of a float's magnitude as an integer, with its sign.
    """

    def to_float(rank: Tensor) -> Tensor:
        return rank.abs().int().view(torch.float32) * rank.sign()

    lowest_bits = next_bits(-far)
    high = far.view(torch.int32).long()
    low = -high
    for _ in range(32):
        middle = (low + high) // 2
        switched = next_bits(to_float(middle)) != lowest_bits
        low = torch.where(switched, low, middle)
        high = torch.where(switched, middle, high)
    never_switches = next_bits(far) == lowest_bits
    return to_float(high).masked_fill(never_switches, math.nan)
