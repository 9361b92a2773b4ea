"""The modules that take the place of compressed layers. They are only ever traced."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.plugin_api import PackedInput, apply_input

from .grids import OPS, Grid, round_each_token, round_to_grid
from .levels import Levels

# XNNPACK refuses a scale of zero. Such a scale belongs to weights that are zero.
_LEAST_SCALE = 2.0**-100


class ChannelWeight(nn.Module):
    """Gives a weight with a scale for each output channel, in the form that XNNPACK keeps whole."""

    def __init__(self, values: Tensor, scale: Tensor, axis: int = 0, bits: int = 8) -> None:
        super().__init__()
        self.values = nn.Buffer(values.contiguous())
        # XNNPACK's serializer writes a tensor's whole storage, so this must be no view.
        self.scale = nn.Buffer(scale.flatten().clamp(min=_LEAST_SCALE))
        self.zero_point = nn.Buffer(torch.zeros(len(self.scale), dtype=torch.int64))
        self.arguments = (axis, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, torch.int8)

    def forward(self) -> Tensor:
        weight: Tensor = OPS.dequantize_per_channel.default(
            self.values, self.scale, self.zero_point, *self.arguments
        )
        return weight


class BlockWeight(nn.Module):
    """Gives a matrix of 4-bit values, with a scale for each `group_size` columns of a row."""

    def __init__(self, values: Tensor, scale: Tensor, group_size: int) -> None:
        super().__init__()
        self.values = nn.Buffer(values.contiguous())
        self.scale = nn.Buffer(scale.clamp(min=_LEAST_SCALE))
        self.zero_point = nn.Buffer(torch.zeros_like(scale))
        self.arguments = (-8, 7, torch.int8, group_size, torch.float32)

    def forward(self) -> Tensor:
        weight: Tensor = OPS.dequantize_per_channel_group.default(
            self.values, self.scale, self.zero_point, *self.arguments
        )
        return weight


class IntegerLinear(nn.Module):
    """A linear layer on integer weights, whose result is float.

    XNNPACK gives a float result only where it chooses the 8-bit range of each token itself. To get
    a static range, two columns with that range's ends are appended to the input, and meet zeros.
    """

    def __init__(
        self,
        levels: Levels,
        bias: Tensor | None,
        packed_input: PackedInput | None,
        column_scale: Tensor | None,
    ) -> None:
        super().__init__()
        self.input = packed_input
        self.bias = None if bias is None else nn.Buffer(bias.detach().clone())
        self.column_scale = None if column_scale is None else nn.Buffer(column_scale.float())
        kind = packed_input.kind if packed_input else None
        self.rounds_input = levels.group_size is not None or kind in ("static", "token", "dynamic")

        # The value of each column that is appended to the input.
        self.appended: list[float] = []
        columns = levels.values.shape[1]
        scale = levels.scale
        self.weight: nn.Module
        if levels.group_size is None:
            if packed_input is not None and kind == "static" and levels.shift is None:
                grid = Grid.of(packed_input)
                self.appended = [end for end in (grid.low, grid.high) if end != 0]
            # Two 4-bit values share a byte.
            self.zeros = (columns + len(self.appended)) % 2 if levels.bits == 4 else 0
            values = functional.pad(levels.values, (0, len(self.appended) + self.zeros))
            self.weight = ChannelWeight(values, scale, bits=levels.bits)
        else:
            self.zeros = -columns % levels.group_size
            scale = scale.bfloat16().float()
            values = functional.pad(levels.values, (0, self.zeros))
            self.weight = BlockWeight(values, scale, levels.group_size)

        # XNNPACK's weights have no zero points. Their part is a product with each group's sum.
        self.offsets = None if levels.shift is None else nn.Buffer(levels.shift * scale)
        if levels.shift is not None:
            self.ones = nn.Buffer(torch.ones(1, levels.group_size or values.shape[1]))

    def forward(self, x: Tensor) -> Tensor:
        if self.column_scale is not None:
            x = x * self.column_scale
        if self.appended:
            assert self.input is not None
            grid = Grid.of(self.input)
            x = x.clamp(grid.low, grid.high)
            for value in self.appended:
                x = functional.pad(x, (0, 1), value=value)
        elif self.input is not None:
            x = float_input(x, self.input)
        if self.zeros:
            x = functional.pad(x, (0, self.zeros))

        if self.rounds_input:
            y = functional.linear(round_each_token(x), self.weight(), self.bias)
        else:
            # ExecuTorch's serializer takes no bias beside float inputs and integer weights.
            y = functional.linear(x, self.weight())
            if self.bias is not None:
                y = y + self.bias
        if self.offsets is None:
            return y
        sums = functional.linear(x.reshape(-1, self.ones.shape[1]), self.ones)
        return y + functional.linear(sums.view(-1, self.offsets.shape[1]), self.offsets).view_as(y)


class IntegerEmbedding(nn.Module):
    """Looks up rows of bytes and decodes those. It needs only the operators of any runtime."""

    def __init__(self, levels: Levels, column_scale: Tensor | None) -> None:
        super().__init__()
        self.columns = levels.values.shape[1]
        self.group_size = levels.group_size or self.columns
        self.values = nn.Buffer(functional.pad(levels.values, (0, -self.columns % self.group_size)))
        self.scale = nn.Buffer(levels.scale)
        self.shift = None if levels.shift is None else nn.Buffer(levels.shift.to(torch.int16))
        self.column_scale = None if column_scale is None else nn.Buffer(column_scale.float())

    def forward(self, indices: Tensor) -> Tensor:
        rows: Tensor = functional.embedding(indices, self.values).float()
        groups = rows.unflatten(-1, (-1, self.group_size))
        if self.shift is not None:
            groups = groups + functional.embedding(indices, self.shift).float().unsqueeze(-1)
        groups = groups * functional.embedding(indices, self.scale).unsqueeze(-1)
        rows = groups.flatten(-2)[..., : self.columns]
        if self.column_scale is not None:
            rows = rows * self.column_scale
        return rows


class FloatInput(nn.Module):
    """Does to the input of a layer with decoded weights what the packed model does."""

    def __init__(self, packed_input: PackedInput, column_scale: Tensor | None) -> None:
        super().__init__()
        self.input = packed_input
        self.column_scale = None if column_scale is None else nn.Buffer(column_scale.float())

    def forward(self, x: Tensor) -> Tensor:
        if self.column_scale is None:
            return float_input(x, self.input)
        return float_input(x * self.column_scale, self.input) / self.column_scale


def float_input(x: Tensor, packed_input: PackedInput) -> Tensor:
    """Apply a static or binary input. One whose range follows the data is only clipped."""
    if packed_input.kind == "static":
        return round_to_grid(x, Grid.of(packed_input))
    if packed_input.kind in ("sign", "step"):
        return apply_input(packed_input, x)
    if packed_input.kind == "token" and packed_input.zero_point == 0:
        return x.relu()
    return x
