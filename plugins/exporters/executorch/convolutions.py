"""Give a convolution its integer weight, with the batch norm after it folded into the scales."""

import attrs
import torch
from torch import Tensor, fx, nn

from runner.plugin_api import from_matrix

from .grids import Grid
from .layers import TracedLayer, argument, aten, call_new_module, constant, operand
from .levels import Levels
from .modules import ChannelWeight

# XNNPACK counts a bias in units of the input's scale times the weight's, in 32 bits.
_LARGEST_BIAS = 2**30
_LEAST_SCALE = 1e-20


@attrs.frozen(kw_only=True, eq=False)
class FoldedConvolution:
    """A convolution as `values * scale` and `bias`, which hold the batch norm after it.

    Attributes:
        values: float [rows, columns] of whole numbers.
        scale, bias: [rows]. A scale may be negative.
    """

    layer: TracedLayer
    values: Tensor
    scale: Tensor
    bias: Tensor

    @property
    def grid(self) -> Grid:
        assert self.layer.weight.input is not None
        return Grid.of(self.layer.weight.input)


def fold(traced: fx.GraphModule, layer: TracedLayer) -> FoldedConvolution:
    """Take the batch norm after a convolution out of the graph, which still computes the same."""
    levels = Levels.of(layer.weight.packed)
    values = levels.values.float()
    if levels.shift is not None:
        values += levels.shift
    scale = levels.scale.flatten()
    bias = constant(traced, layer.bias)
    if bias is None:
        bias = torch.zeros_like(scale)

    norm = _norm_after(layer.node)
    if norm is not None:
        gamma, beta, mean, variance = (constant(traced, argument(norm, i)) for i in range(1, 5))
        assert mean is not None and variance is not None
        gain = (variance + argument(norm, 6)).rsqrt()
        if gamma is not None:
            gain = gain * gamma
        scale = scale * gain
        bias = (bias - mean) * gain
        if beta is not None:
            bias = bias + beta
        for result in list(norm.users):
            result.replace_all_uses_with(layer.node)
            traced.graph.erase_node(result)
        traced.graph.erase_node(norm)

    packed = layer.weight.packed
    decoded = from_matrix(values * scale[:, None], packed.shape, packed.axis)
    _set_weight_and_bias(traced, layer, _Constant(decoded), bias)
    return FoldedConvolution(layer=layer, values=values, scale=scale, bias=bias)


def make_integer(traced: fx.GraphModule, folded: FoldedConvolution) -> None:
    """Replace the decoded weight by integers with positive scales."""
    least = folded.bias.abs() / (_LARGEST_BIAS * folded.grid.scale)
    scale = torch.maximum(folded.scale.abs(), least).clamp(min=_LEAST_SCALE)
    # The factor is 1 or -1, except in a channel whose weights are as nothing beside its bias.
    values = (folded.values * (folded.scale / scale)[:, None]).round().clamp(-128, 127)
    packed = folded.layer.weight.packed
    values = from_matrix(values.to(torch.int8), packed.shape, packed.axis)
    weight = ChannelWeight(values, scale, axis=packed.axis)
    _set_weight_and_bias(traced, folded.layer, weight, folded.bias)


def _norm_after(node: fx.Node) -> fx.Node | None:
    if len(node.users) != 1:
        return None
    (reader,) = node.users
    if reader.target != aten._native_batch_norm_legit_no_training.default:
        return None
    has_constants = all(other.op == "get_attr" for other in reader.all_input_nodes[1:])
    if operand(reader) is node and has_constants:
        return reader
    return None


class _Constant(nn.Module):
    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.value = nn.Buffer(value.clone(memory_format=torch.contiguous_format))

    def forward(self) -> Tensor:
        return self.value


def _set_weight_and_bias(
    traced: fx.GraphModule, layer: TracedLayer, weight: nn.Module, bias: Tensor
) -> None:
    node = layer.node
    weight_node = call_new_module(traced, weight, before=node)
    bias_node = call_new_module(traced, _Constant(bias), before=node)
    node.args = (node.args[0], weight_node, bias_node, *node.args[3:])
