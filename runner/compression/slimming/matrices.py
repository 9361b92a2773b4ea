"""See a linear layer or a convolution as a matrix that multiplies rows of its input."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.compression.attached.shadow import latent, original_class
from runner.compression.tensor.layers import Layer, layers_of

_KINDS = ("linear", "convolution", "transposed convolution")
_STOCK_CODE = ("torch.nn.modules.", "transformers.pytorch_utils")


def is_plain_layer(module: nn.Module) -> bool:
    """Tell whether the module is a linear layer or a convolution that does nothing besides."""
    layer = layers_of(module).get("weight")
    if layer is None or layer.kind not in _KINDS or "forward" in vars(module):
        return False
    if layer.kind == "transposed convolution" and module.groups != 1:
        return False
    cls = original_class(module)
    methods = [cls.forward, getattr(cls, "_conv_forward", cls.forward)]
    has_plain_bias = "bias" in module._parameters
    return has_plain_bias and all(method.__module__.startswith(_STOCK_CODE) for method in methods)


class LayerMatrix:
    """A plain layer, as it is when this is made.

    Its matrix is [groups, outputs, columns], with `window` neighbouring columns for each input
    channel. A transposed convolution maps each input pixel to a patch, so there each output
    channel has `taps` neighbouring rows.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module: Any = module
        self._layer: Layer = layers_of(module)["weight"]
        self.shape = self._layer.shape
        self.is_transposed = self._layer.kind == "transposed convolution"
        self.is_convolution = self._layer.kind == "convolution"
        self.output_axis = self._layer.axis
        self.input_axis = 1 - self._layer.axis
        self.outputs = self._layer.shape[self.output_axis]
        self.groups: int = module.groups if self.is_convolution else 1  # type: ignore[assignment]
        self.window = self._layer.kernel_size if self.is_convolution else 1
        self.taps = self._layer.kernel_size if self.is_transposed else 1
        self.columns = self._layer.shape[self.input_axis] * self.window
        # Where the channels are in the layer's input and output, counted from the end.
        self.channel_axis = -1 - len(self._layer.kernel_shape)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self._layer.shape[self.input_axis] == 1

    def matrix(self) -> Tensor:
        weight = latent(self._module, "weight").detach().float()
        if self.output_axis == 1:
            weight = weight.flatten(1).T
        return weight.reshape(self.groups, -1, self.columns)

    def set_matrix(self, matrix: Tensor) -> None:
        weight = matrix.flatten(0, 1)
        if self.output_axis == 1:
            weight = weight.T
        latent(self._module, "weight").data.copy_(weight.reshape(self._layer.shape))

    def by_position(self, x: Tensor) -> Tensor:
        """Rearrange an input or an output of the layer as [positions, channels]."""
        return x.movedim(self.channel_axis, -1).reshape(-1, x.shape[self.channel_axis])

    def position_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of an input or an output without its channels."""
        axis = len(shape) + self.channel_axis
        return (*shape[:axis], *shape[axis + 1 :])

    def position_count(self, shape: tuple[int, ...]) -> int:
        return math.prod(self.position_shape(shape))

    def rows(self, x: Tensor, positions: Tensor) -> Tensor:
        """Return what the matrix multiplies at these positions: [groups, positions, columns]."""
        if not self.is_convolution:
            return self.by_position(x)[positions].float()[None]
        conv = self._module
        dims = len(conv.kernel_size)
        if x.dim() != dims + 2:  # One sample, without a batch axis.
            x = x[None]
        mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
        windows = functional.pad(x, conv._reversed_padding_repeated_twice, mode)
        geometry = zip(conv.kernel_size, conv.stride, conv.dilation, strict=True)
        for axis, (size, stride, dilation) in enumerate(geometry, start=2):
            windows = windows.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        windows = windows.movedim(1, dims + 1)
        patches = windows[torch.unravel_index(positions, windows.shape[: dims + 1])]
        return patches.reshape(len(positions), self.groups, self.columns).transpose(0, 1).float()
