"""Linear layers and convolutions on 8-bit inputs and weights, through torch's oneDNN."""

import math
from functools import cache
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from runner.plugin_api import (
    Kernel,
    KernelLayer,
    PackedWeight,
    UserError,
    from_matrix,
    input_grid,
    to_matrix,
)

from .checks import bias_of, check_images, check_rows, float32_refusal
from .layout import is_channels_last, pack_codes, unpack_codes

_FLOAT_OUTPUT: tuple[Any, ...] = 1.0, 0, torch.float32, "none", [], ""


@cache
def _probe(top: int, convolution: bool) -> bool:
    """Whether oneDNN's private ops exist, and are exact for inputs up to `top`.

    Without VNNI, x86 adds pairs of products in 16 bits, which saturates above 7-bit inputs.
    """
    ops, window = torch.ops.onednn, (1, 1) if convolution else ()
    weight = torch.full((64, 64, *window), 127, dtype=torch.int8)
    x = torch.full((4, 64, *window), top, dtype=torch.uint8)
    scales = torch.ones(64, dtype=torch.float32), torch.zeros(64, dtype=torch.int64), None
    try:
        if convolution:
            geometry = [1, 1], [0, 0], [1, 1], 1
            prepacked = ops.qconv_prepack(weight, scales[0], 1.0, 0, *geometry, None)
            y = ops.qconv_pointwise(x, 1.0, 0, prepacked, *scales, *geometry, *_FLOAT_OUTPUT)
        else:
            prepacked = ops.qlinear_prepack(weight, None)
            y = ops.qlinear_pointwise(x, 1.0, 0, prepacked, *scales, *_FLOAT_OUTPUT)
        prepacked.to_dense()
    except (AttributeError, RuntimeError):
        return False
    return bool((y == 64 * 127 * top).all())


def _levels(packed: PackedWeight) -> Tensor:
    assert packed.codes is not None
    levels = packed.codes.short() - (0 if packed.zero_point is None else packed.zero_point.short())
    return levels if packed.mask is None else levels * packed.mask


class Int8(Kernel):
    priority = -20
    transforms_input = True

    @classmethod
    def refusal(cls, layer: KernelLayer) -> str | None:
        packed = layer.packed
        if layer.input is None or layer.input.kind not in ("static", "dynamic"):
            return "the input is not 8-bit"
        if packed.codes is None or packed.table is not None or packed.scale is None:
            return "the weight is not quantized"
        if packed.scale.shape[1] > 1:
            return "the weight has group scales"
        if layer.kind == "linear" and packed.bits <= 4:
            return "it would widen the codes to 8 bits"
        low, high = _levels(packed).aminmax()
        if low < -128 or high > 127:
            return "the asymmetric weight does not fit int8"
        if not _probe(128, layer.kind == "convolution"):
            return "this torch has no working oneDNN int8 ops"
        return float32_refusal(layer)

    def __init__(self, layer: KernelLayer) -> None:
        packed, module = layer.packed, layer.module
        assert layer.input is not None and packed.scale is not None
        self.input, self.bias = layer.input, bias_of(layer)
        self.scale = packed.scale.float().flatten().expand(len(self.bias)).contiguous()
        self.mask = None if packed.mask is None else pack_codes(packed.mask, 1)
        self._rest = attrs.evolve(packed, codes=None, mask=None)
        self.spatial = len(packed.shape) - 2
        levels = _levels(packed).to(torch.int8)
        if self.spatial:
            conv: Any = module
            levels = from_matrix(levels, packed.shape, 0)
            self.channels = conv.in_channels
            self.sides = list(conv._reversed_padding_repeated_twice)
            self.reach = [
                d * (k - 1) + 1 for d, k in zip(conv.dilation, conv.kernel_size, strict=True)
            ]
            # oneDNN pads with zeros, and equally on both sides. Anything else is done before it.
            plain = conv.padding_mode == "zeros" and self.sides[::2] == self.sides[1::2]
            self.pad_mode = None if plain else conv.padding_mode.replace("zeros", "constant")
            padding = self.sides[::-2] if plain else [0] * self.spatial
            self.geometry = list(conv.stride), padding, list(conv.dilation), conv.groups
        self._prepack(levels)

    def _prepack(self, levels: Tensor) -> None:
        ops, self.shape = torch.ops.onednn, levels.shape
        small = bool(((levels >= -64) & (levels <= 64)).all())
        self.split = not small and not _probe(255, bool(self.spatial))
        self.zeros = torch.zeros(len(levels), dtype=torch.int64)
        if self.spatial:
            grid = self.input.scale, self.input.zero_point
            self.weight = ops.qconv_prepack(
                levels.contiguous(), self.scale, *grid, *self.geometry, None
            )
        else:
            self.weight = ops.qlinear_prepack(levels.contiguous(), None)
        self._levels = None if self._reads_back(levels) else levels

    def _reads_back(self, levels: Tensor) -> bool:
        """Whether oneDNN's layout, which differs by CPU, can be the only copy of the weight."""
        if self.spatial == 3 or (self.spatial and self.geometry[3] > 1):
            return False  # for a grouped 3-D weight, trying overruns the heap in torch 2.13
        try:
            return torch.equal(self._read_back(), levels)
        except RuntimeError:
            return False

    def _dense(self) -> Tensor:
        return self._read_back() if self._levels is None else self._levels

    def _read_back(self) -> Tensor:
        dense: Tensor = self.weight.to_dense()
        return dense.reshape(self.shape) if self.spatial else dense.t()

    # oneDNN's layout can't be copied or pickled, and depends on the CPU.
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"weight": self._dense()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepack(state["weight"])

    def packed(self) -> PackedWeight:
        zero = self._rest.zero_point
        codes = to_matrix(self._dense(), 0).short() + (0 if zero is None else zero.short())
        mask = None if self.mask is None else unpack_codes(self.mask, 1, codes.shape[1]).bool()
        return attrs.evolve(self._rest, codes=codes.to(torch.uint8).contiguous(), mask=mask)

    def forward(self, x: Tensor) -> Tensor:
        if not self.spatial:
            check_rows(x, self.shape[1])
            y = self._multiply(x.reshape(-1, self.shape[1]).contiguous())
            return y.view(*x.shape[:-1], self.shape[0])
        check_images(x, self.channels, self.spatial)
        if x.dim() == self.spatial + 1:
            return self.forward(x[None])[0].contiguous()
        padded = [size + 2 * side for size, side in zip(x.shape[2:], self.geometry[1], strict=True)]
        if self.pad_mode:
            x = functional.pad(x, self.sides, self.pad_mode)
            padded = list(x.shape[2:])
        if any(size < reach for size, reach in zip(padded, self.reach, strict=True)):
            raise UserError(f"The padded input {padded} is smaller than the window {self.reach}.")
        y = self._multiply(x)
        # oneDNN answers channels last, on which the `view` of a user's model would fail.
        return y if is_channels_last(x) else y.contiguous()

    def _multiply(self, x: Tensor) -> Tensor:
        if not len(x):
            return self._product(x.new_zeros(1, *x.shape[1:], dtype=torch.uint8), 1.0, 0, None)[:0]
        scale, zero = self.input.scale, self.input.zero_point
        if self.input.kind == "dynamic":
            scale, zero_point = map(float, input_grid(*x.aminmax()))
            if not math.isfinite(scale):
                raise UserError("The input of a dynamic int8 layer holds NaN or infinity.")
            zero = int(zero_point)
        levels = (x / scale).round_().add_(zero).clamp_(0, 255)
        if math.isnan(levels.sum()):  # as a byte it would pass for a number
            raise UserError("The input of an int8 layer holds NaN.")
        codes = levels.to(torch.uint8)
        if not self.split:
            return self._product(codes, scale, zero, self.bias)
        # Two passes on inputs of at most 128 can't saturate.
        y = self._product(codes & 127, scale, zero & 127, self.bias)
        return y.add_(self._product(codes & 128, scale, zero & 128, None))

    def _product(self, codes: Tensor, scale: float, zero: int, bias: Tensor | None) -> Tensor:
        ops = torch.ops.onednn
        operands = codes, scale, zero, self.weight, self.scale, self.zeros, bias
        y: Tensor = (
            ops.qconv_pointwise(*operands, *self.geometry, *_FLOAT_OUTPUT)
            if self.spatial
            else ops.qlinear_pointwise(*operands, *_FLOAT_OUTPUT)
        )
        return y
