"""Round activations to 8 bits, with the operators that XNNPACK's partitioner recognizes."""

from typing import Any, Self

import attrs
import torch
from torch import Tensor
from torch.ao.quantization.fx._decomposed import quantized_decomposed_lib  # noqa: F401

from runner.plugin_api import PackedInput, input_grid

# The import above registers these.
OPS = torch.ops.quantized_decomposed
INT8 = (-128, 127, torch.int8)


@attrs.frozen
class Grid:
    """The values `scale * (code - zero_point)` of the codes 0 to 255."""

    scale: float
    zero_point: int

    @classmethod
    def of(cls, packed_input: PackedInput) -> Self:
        return cls(packed_input.scale, packed_input.zero_point)

    @classmethod
    def spanning(cls, low: Tensor, high: Tensor) -> Self:
        scale, zero_point = input_grid(low, high)
        return cls(float(scale), int(zero_point))

    @property
    def low(self) -> float:
        return -self.zero_point * self.scale

    @property
    def high(self) -> float:
        return (255 - self.zero_point) * self.scale

    @property
    def arguments(self) -> tuple[Any, ...]:
        """What the operators take after the tensor. XNNPACK's codes are signed."""
        return (self.scale, self.zero_point - 128, *INT8)


def round_to_grid(x: Tensor, grid: Grid) -> Tensor:
    codes = OPS.quantize_per_tensor.default(x, *grid.arguments)
    rounded: Tensor = OPS.dequantize_per_tensor.default(codes, *grid.arguments)
    return rounded


def round_each_token(x: Tensor) -> Tensor:
    """Mark the input of a linear layer. XNNPACK then takes a range for each vector, not for all."""
    eps = torch.finfo(torch.float32).eps
    scale, zero_point = OPS.choose_qparams.tensor(x, -128, 127, eps, torch.int8)
    codes = OPS.quantize_per_tensor.tensor(x, scale, zero_point, *INT8)
    rounded: Tensor = OPS.dequantize_per_tensor.tensor(codes, scale, zero_point, *INT8)
    return rounded
