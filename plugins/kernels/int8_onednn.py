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
    token_scales,
)

from .checks import bias_of, check_images, check_rows
from .layout import is_channels_last, pack_mask, unpack_mask

# The last arguments of oneDNN's ops: an output scale of 1 and zero point of 0, float32, and no
# fused activation.
_FLOAT_OUTPUT: tuple[Any, ...] = (1.0, 0, torch.float32, "none", [], "")


@cache
def _onednn_is_exact(largest_input: int, convolution: bool) -> bool:
    """Tell whether oneDNN's private ops exist, and are exact for codes up to `largest_input`.

    Without VNNI, x86 adds pairs of products in 16 bits, which saturates above 7-bit inputs.
    """
    ops = torch.ops.onednn
    weight = torch.full((64, 64), 127, dtype=torch.int8)
    x = torch.full((4, 64), largest_input, dtype=torch.uint8)
    scale = torch.ones(64, dtype=torch.float32)
    zero_point = torch.zeros(64, dtype=torch.int64)
    try:
        if convolution:
            weight = weight.view(64, 64, 1, 1)
            x = x.view(4, 64, 1, 1)
            geometry = ([1, 1], [0, 0], [1, 1], 1)  # stride, padding, dilation, groups
            prepacked = ops.qconv_prepack(weight, scale, 1.0, 0, *geometry, None)
            operands = (x, 1.0, 0, prepacked, scale, zero_point, None)
            y = ops.qconv_pointwise(*operands, *geometry, *_FLOAT_OUTPUT)
        else:
            prepacked = ops.qlinear_prepack(weight, None)
            operands = (x, 1.0, 0, prepacked, scale, zero_point, None)
            y = ops.qlinear_pointwise(*operands, *_FLOAT_OUTPUT)
        prepacked.to_dense()
    except (AttributeError, RuntimeError):
        return False
    return bool((y == 64 * 127 * largest_input).all())


def _weight_levels(packed: PackedWeight) -> Tensor:
    """Return `code - zero_point` as int16 [rows, columns], with 0 for pruned weights."""
    assert packed.codes is not None
    levels = packed.codes.short()
    if packed.zero_point is not None:
        levels = levels - packed.zero_point.short()
    if packed.mask is not None:
        levels = levels * packed.mask
    return levels


def _can_saturate(levels: Tensor) -> bool:
    """Tell whether two products of 255 and these int8 weights can overflow 16 bits."""
    if levels.dim() == 2 and levels.shape[1] % 2 == 0:
        # A linear layer adds the products of neighbouring columns.
        sums = levels[:, ::2].short() + levels[:, 1::2]
        return bool((sums.abs() > 128).any())
    return bool(((levels < -64) | (levels > 64)).any())


class OneDnnInt8(Kernel):
    """Quantize the input to 8 bits, and multiply it by an int8 weight.

    Attributes:
        spatial: the number of spatial axes: 1 to 3 for a convolution, and 0 for a linear layer.
        split: whether one pass could saturate on this CPU, so that each call takes two.
        reach: how many input positions a convolution's kernel spans along each spatial axis.
        geometry: a convolution's stride, padding, dilation and groups, as oneDNN takes them.
        pad_mode: how to pad a convolution's input before oneDNN gets it, or None if oneDNN pads.
    """

    @classmethod
    def refusal(cls, layer: KernelLayer) -> str | None:
        packed = layer.packed
        if packed.codes is None or packed.table is not None or packed.scale is None:
            return "the weight is not quantized"
        if packed.scale.shape[1] > 1:
            return "the weight has group scales"
        if layer.kind == "linear" and packed.bits <= 4:
            return "it would widen the codes to 8 bits"
        low, high = _weight_levels(packed).aminmax()
        if low < -128 or high > 127:
            return "the asymmetric weight does not fit int8"
        if not _onednn_is_exact(128, layer.kind == "convolution"):
            return "this torch has no working oneDNN int8 ops"
        return None

    def __init__(self, layer: KernelLayer) -> None:
        packed = layer.packed
        assert layer.input is not None and packed.scale is not None
        self.input = layer.input
        self.bias = bias_of(layer)
        outputs = len(self.bias)
        self.scale = packed.scale.float().flatten().expand(outputs).contiguous()
        self.mask = pack_mask(packed.mask)
        self._rest = attrs.evolve(packed, codes=None, mask=None)
        self.spatial = len(packed.shape) - 2
        levels = _weight_levels(packed).to(torch.int8)
        if self.spatial:
            levels = from_matrix(levels, packed.shape, 0)
            self._read_geometry(layer.module)
        self._prepack(levels)

    def _read_geometry(self, conv: Any) -> None:
        """Copy a convolution's settings, and decide who pads its input."""
        self.channels = conv.in_channels
        # Before and after each axis, from the last axis to the first.
        self.sides = list(conv._reversed_padding_repeated_twice)
        self.reach = [
            dilation * (size - 1) + 1
            for dilation, size in zip(conv.dilation, conv.kernel_size, strict=True)
        ]
        # oneDNN pads with zeros, and equally on both sides. Anything else is done before it.
        is_symmetric = self.sides[::2] == self.sides[1::2]
        if conv.padding_mode == "zeros" and is_symmetric:
            self.pad_mode = None
            padding = self.sides[::-2]
        else:
            self.pad_mode = conv.padding_mode.replace("zeros", "constant")
            padding = [0] * self.spatial
        self.geometry = (list(conv.stride), padding, list(conv.dilation), conv.groups)

    def _prepack(self, levels: Tensor) -> None:
        """Put the int8 weight in oneDNN's layout, and keep a plain copy only if one is needed."""
        ops = torch.ops.onednn
        self.shape = levels.shape
        self.split = _can_saturate(levels) and not _onednn_is_exact(255, bool(self.spatial))
        self.zeros = torch.zeros(len(levels), dtype=torch.int64)  # the weight's zero points
        if self.spatial:
            input_params = (self.input.scale, self.input.zero_point)
            self.weight = ops.qconv_prepack(
                levels.contiguous(), self.scale, *input_params, *self.geometry, None
            )
        else:
            self.weight = ops.qlinear_prepack(levels.contiguous(), None)
        self._levels: Tensor | None = None
        if not self._can_read_back(levels):
            self._levels = levels

    def _can_read_back(self, levels: Tensor) -> bool:
        """Tell whether oneDNN's layout, which differs by CPU, can be the weight's only copy."""
        if self.spatial:
            *_, groups = self.geometry
            if self.spatial == 3 or groups > 1:
                return False  # for a grouped 3-D weight, trying overruns the heap in torch 2.13
        try:
            return torch.equal(self._read_back(), levels)
        except RuntimeError:
            return False

    def _plain_weight(self) -> Tensor:
        """Return the int8 weight in torch's layout: [outputs, inputs, *kernel size]."""
        if self._levels is None:
            return self._read_back()
        return self._levels

    def _read_back(self) -> Tensor:
        dense: Tensor = self.weight.to_dense()
        if self.spatial:
            return dense.reshape(self.shape)
        return dense.t()

    # oneDNN's layout can't be copied or pickled, and depends on the CPU.
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"weight": self._plain_weight()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepack(state["weight"])

    def packed(self) -> PackedWeight:
        codes = to_matrix(self._plain_weight(), 0).short()
        if self._rest.zero_point is not None:
            codes = codes + self._rest.zero_point.short()
        mask = unpack_mask(self.mask, codes.shape[1])
        return attrs.evolve(self._rest, codes=codes.to(torch.uint8).contiguous(), mask=mask)

    def forward(self, x: Tensor) -> Tensor:
        if not self.spatial:
            outputs, columns = self.shape
            check_rows(x, columns)
            y = self._quantize_and_multiply(x.reshape(-1, columns).contiguous())
            return y.view(*x.shape[:-1], outputs)

        check_images(x, self.channels, self.spatial)
        if x.dim() == self.spatial + 1:  # no batch axis
            return self.forward(x[None])[0].contiguous()
        if self.pad_mode:
            x = functional.pad(x, self.sides, self.pad_mode)
        _, padding, _, _ = self.geometry
        padded = [size + 2 * side for size, side in zip(x.shape[2:], padding, strict=True)]
        if any(size < reach for size, reach in zip(padded, self.reach, strict=True)):
            raise UserError(f"The padded input {padded} is smaller than the window {self.reach}.")
        y = self._quantize_and_multiply(x)
        if is_channels_last(x):
            return y
        # oneDNN's output is channels last, on which the `view` of a user's model would fail.
        return y.contiguous()

    def _quantize_and_multiply(self, x: Tensor) -> Tensor:
        if not len(x):
            # An empty batch takes the shape of its output from one sample of zeros.
            sample = x.new_zeros(1, *x.shape[1:], dtype=torch.uint8)
            return self._multiply(sample, 1.0, 0, None)[:0]

        if self._rest.column_scale is not None:
            x = x * self._rest.column_scale
        scale = self.input.scale
        zero_point = self.input.zero_point
        if self.input.kind == "token":
            scales = token_scales(x, zero_point)
            y = self._round_and_multiply(x / scales, 1.0, zero_point, None)
            return y.mul_(scales).add_(self.bias)
        if self.input.kind == "dynamic":
            low, high = x.aminmax()
            batch_scale, batch_zero_point = input_grid(low, high)
            scale = float(batch_scale)
            if not math.isfinite(scale):
                raise UserError("The input of a dynamic int8 layer holds NaN or infinity.")
            zero_point = int(batch_zero_point)
        return self._round_and_multiply(x / scale, scale, zero_point, self.bias)

    def _round_and_multiply(
        self, levels: Tensor, scale: float, zero_point: int, bias: Tensor | None
    ) -> Tensor:
        """Round the input's `levels` to codes, in place, and multiply them by the weight."""
        rounded = levels.round_().add_(zero_point).clamp_(0, 255)
        if math.isnan(rounded.sum()):  # as a byte it would pass for a number
            raise UserError("The input of an int8 layer holds NaN.")
        codes = rounded.to(torch.uint8)

        if not self.split:
            return self._multiply(codes, scale, zero_point, bias)
        # The low seven bits, and then the high bit: inputs of at most 128 can't saturate.
        y = self._multiply(codes & 127, scale, zero_point & 127, bias)
        return y.add_(self._multiply(codes & 128, scale, zero_point & 128, None))

    def _multiply(
        self, codes: Tensor, scale: float, zero_point: int, bias: Tensor | None
    ) -> Tensor:
        """Run oneDNN once on uint8 input codes, and return float32."""
        ops = torch.ops.onednn
        operands = (codes, scale, zero_point, self.weight, self.scale, self.zeros, bias)
        if self.spatial:
            y: Tensor = ops.qconv_pointwise(*operands, *self.geometry, *_FLOAT_OUTPUT)
        else:
            y = ops.qlinear_pointwise(*operands, *_FLOAT_OUTPUT)
        return y
