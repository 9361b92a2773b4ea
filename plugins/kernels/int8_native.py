"""Run layers with 8-bit inputs in C, which rounds, multiplies, scales and adds the bias in one go.

csrc/int8_product.h says which steps are exact, and where float32 rounds.
"""

import math
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from runner.plugin_api import Kernel, KernelLayer, PackedWeight

from . import native
from .checks import bias_of, check_images, check_rows, native_unsupported_reason
from .layout import PANEL, is_channels_last, pad_to
from .weight_only import PanelCodes
from .windows import OUTPUT_SIZE, PLANES, ROWS, Geometry

_INPUT_KINDS = ("static", "dynamic", "token")  # in the order of csrc/jobs.h
_GROUP_MULTIPLE = 16
_ROWS_AT_ONCE = 1024


def _has_groups(packed: PackedWeight) -> bool:
    return packed.scale is not None and packed.scale.shape[1] > 1


def _weight_unsupported_reason(packed: PackedWeight) -> str | None:
    """Say why the weight is no `Int8Weight` of csrc/jobs.h, or return None if it is one."""
    if packed.table is not None:
        index_bits = packed.bits + (packed.mask is not None)
        if packed.mask is not None and packed.bits == 4:
            return "pruning adds a 17th entry to the table"
        if packed.table.dtype != torch.int8 or len(packed.table) > 1 or index_bits not in (3, 4):
            return "the palette is not one table of 8 or 16 integers"
    elif packed.bits <= 2:
        return "it would widen the codes"
    if _has_groups(packed) and (packed.group_size or 0) % _GROUP_MULTIPLE:
        return f"the group size is no multiple of {_GROUP_MULTIPLE}"
    return None


def _weight_sums(packed: PackedWeight) -> Tensor:
    """Return the sum of each output's weights before smoothing, as float32 [outputs]."""
    assert packed.codes is not None
    outputs = len(packed.codes)
    unsmoothed = attrs.evolve(packed, column_scale=None)
    sums = []
    # In blocks, because a language model's head may be a fifth of the model.
    for start in range(0, outputs, _ROWS_AT_ONCE):
        block = {}
        for name in ("codes", "scale", "zero_point", "mask"):
            part = getattr(packed, name)
            if part is not None and len(part) == outputs:
                block[name] = part[start : start + _ROWS_AT_ONCE]
        matrix = attrs.evolve(unsmoothed, **block).matrix()
        sums.append(matrix.sum(dim=1, dtype=torch.float64))
    return torch.cat(sums).float()


def _job_fields(layer: KernelLayer, codes: PanelCodes) -> native.FixedFields:
    """Return the fields of `Rounding` and of `Int8Weight` in csrc/jobs.h, in order."""
    assert layer.input is not None
    column_scale = layer.packed.column_scale
    if column_scale is not None:
        column_scale = column_scale.float().contiguous()
    return native.FixedFields(
        _INPUT_KINDS.index(layer.input.kind),
        int(layer.input.zero_point),
        torch.tensor([layer.input.scale], dtype=torch.float32, device="cpu"),
        column_scale,
        pad_to(bias_of(layer), PANEL),
        pad_to(_weight_sums(layer.packed), PANEL),
        *codes.fields(),
    )


class NativeLinear(Kernel):
    """A linear layer. It shares its codes with an embedding that is tied to it."""

    @classmethod
    def refusal(cls, layer: KernelLayer) -> str | None:
        return _weight_unsupported_reason(layer.packed) or native_unsupported_reason(layer)

    def __init__(self, layer: KernelLayer) -> None:
        self.codes = PanelCodes.of(layer)
        self.fields = _job_fields(layer, self.codes)

    def packed(self) -> PackedWeight:
        return self.codes.packed()

    def forward(self, x: Tensor) -> Tensor:
        codes = self.codes
        check_rows(x, codes.columns)
        y = x.new_empty((*x.shape[:-1], codes.outputs))
        count = x.numel()
        rows = count // codes.columns
        work = count * codes.outputs
        native.run("int8_linear", x.contiguous(), y, rows, fixed=self.fields, work=work)
        return y


def _swap_column_axes(packed: PackedWeight, outer: int) -> PackedWeight:
    """Reorder each row's columns from [outer, inner] to [inner, outer]."""
    swapped: dict[str, Any] = {}
    for name in ("codes", "mask"):
        part = getattr(packed, name)
        if part is not None:
            swapped[name] = part.unflatten(1, (outer, -1)).transpose(1, 2).flatten(1).contiguous()
    return attrs.evolve(packed, **swapped)


class NativeConvolution(Kernel):
    """A `Conv2d` with one group, or such a `Conv1d`, which runs on an image of one line.

    Attributes:
        spatial: the number of spatial axes.
        pad_mode, sides: how to pad the input before C gets it. None if C pads, with zeros.
        taps: the positions in a window if the codes hold each one's channels together, which
            copies fastest. 1 if they keep torch's order, as groups of scales need.
    """

    @classmethod
    def refusal(cls, layer: KernelLayer) -> str | None:
        if len(layer.packed.shape) > 4 or layer.module.groups != 1:
            return "the C code has no grouped or 3-D convolution"
        return _weight_unsupported_reason(layer.packed) or native_unsupported_reason(layer)

    def __init__(self, layer: KernelLayer) -> None:
        packed = layer.packed
        conv: Any = layer.module
        self.channels = packed.shape[1]
        self.spatial = len(packed.shape) - 2
        self.geometry = Geometry.of(conv)
        self.sides = list(conv._reversed_padding_repeated_twice)
        self.pad_mode: str | None = None
        if conv.padding_mode != "zeros":
            self.pad_mode = conv.padding_mode
            self.geometry = self.geometry._replace(sides=(0, 0, 0, 0))
        self.taps = 1
        if not _has_groups(packed):
            self.taps = math.prod(packed.shape[2:])
            packed = _swap_column_axes(packed, self.channels)
        self.codes = PanelCodes(packed)
        self.fields = _job_fields(layer, self.codes)

    def packed(self) -> PackedWeight:
        return _swap_column_axes(self.codes.packed(), self.taps)

    def forward(self, x: Tensor) -> Tensor:
        check_images(x, self.channels, self.spatial)
        if x.dim() == self.spatial + 1:  # no batch axis
            return self.forward(x[None])[0].contiguous()
        if self.pad_mode:
            x = functional.pad(x, self.sides, self.pad_mode)
        if self.spatial == 1:
            return self._convolve(x.contiguous()[:, :, None])[:, :, 0]
        return self._convolve(x)

    def _convolve(self, x: Tensor) -> Tensor:
        """Run on [batch, channels, height, width]. The output is laid out as torch's would be."""
        window = self.geometry.window(*x.shape)
        outputs = self.codes.outputs
        if is_channels_last(x):
            layout = ROWS
            y = x.new_empty(len(x), *window[OUTPUT_SIZE], outputs)
            source = x.permute(0, 2, 3, 1)
        else:
            layout = PLANES
            y = x.new_empty(len(x), outputs, *window[OUTPUT_SIZE])
            source = x.contiguous()
        work = y.numel() * self.codes.columns
        native.run("int8_convolution", source, y, layout, *window, fixed=self.fields, work=work)
        if layout == ROWS:
            return y.permute(0, 3, 1, 2)
        return y
