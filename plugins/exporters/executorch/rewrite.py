"""Put the packed weights and the rounded inputs into a traced float graph."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, fx, nn

from runner.plugin_api import CompressedWeight

from . import convolutions
from .grids import Grid
from .layers import TracedLayer, argument, aten, call_new_module, constant, find_layers
from .levels import Levels, rounding_reason
from .modules import FloatInput, IntegerEmbedding, IntegerLinear
from .region import IntegerRegion

# A last convolution stays float up to this share of the compressed weights.
_SMALL_HEAD = 0.02
_HEAD_REASON = "it is small, and an integer convolution would round the model's outputs to 8 bits"


@attrs.define
class Outcome:
    """By module name: its kernel, why it computes in float, and what else XNNPACK rounds."""

    kernels: dict[str, str] = attrs.field(factory=dict)
    unfused: dict[str, str] = attrs.field(factory=dict)
    rounded: dict[str, str] = attrs.field(factory=dict)


def rewrite(
    traced: fx.GraphModule,
    model: nn.Module,
    weights: Sequence[CompressedWeight],
    samples: Iterable[Sequence[Tensor]],
) -> Outcome:
    """Change `traced` in place. `samples` are its inputs, for calibration."""
    _drop_copies(traced)
    layers = find_layers(traced, model, weights)
    heads = _small_heads(layers)
    reasons = dict.fromkeys(heads, _HEAD_REASON)
    for layer in layers:
        reason = layer.float_reason()
        if reason:
            reasons[layer] = reason

    # 1. Convolutions come first, as they are calibrated on a graph that still runs in float.
    integer = [layer for layer in layers if "convolution" in layer.kind and layer not in reasons]
    others = [layer for layer in layers if layer not in integer]
    folded = [convolutions.fold(traced, layer) for layer in integer]
    grids = {convolution.layer.node: convolution.grid for convolution in folded}
    IntegerRegion(traced, grids, _static_inputs(others)).round_activations(samples)
    outcome = Outcome()
    for convolution in folded:
        convolutions.make_integer(traced, convolution)
        outcome.kernels[convolution.layer.weight.name] = "qs8_qc8w_convolution"

    # 2. Replace the other layers one by one.
    for layer in others:
        name = layer.weight.name
        if layer in reasons:
            _keep_float(traced, layer)
            outcome.unfused[name] = reasons[layer]
            continue
        outcome.kernels[name] = _replace(traced, layer)
        rounding = rounding_reason(layer.weight.packed, layer.weight.input)
        if layer.kind == "linear" and rounding is not None:
            outcome.rounded[name] = rounding

    for weight in weights:
        if weight.name not in outcome.kernels:
            reason = "the model's forward does not pass its weight to an operator that takes codes"
            outcome.unfused.setdefault(weight.name, reason)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return outcome


def _drop_copies(traced: fx.GraphModule) -> None:
    """Remove copies that change no layout, which dropout leaves. No node writes into a tensor."""
    for node in traced.graph.find_nodes(op="call_function", target=aten.clone.default):
        source = node.args[0]
        is_output = any(reader.op == "output" for reader in node.users)
        if source.meta["val"].is_contiguous() and not is_output:
            node.replace_all_uses_with(source)
            traced.graph.erase_node(node)


def _small_heads(layers: list[TracedLayer]) -> list[TracedLayer]:
    """List the small convolutions whose results no other layer reads."""
    sizes = {layer: torch.Size(layer.weight.packed.shape).numel() for layer in layers}
    largest = _SMALL_HEAD * sum(sizes.values())
    feeding: set[fx.Node] = set()
    waiting = [layer.input for layer in layers]
    while waiting:
        node = waiting.pop()
        if node not in feeding:
            feeding.add(node)
            waiting += node.all_input_nodes
    last = [layer for layer in layers if layer.node not in feeding]
    return [layer for layer in last if "convolution" in layer.kind and sizes[layer] <= largest]


def _static_inputs(layers: list[TracedLayer]) -> dict[fx.Node, Grid]:
    grids = {}
    for layer in layers:
        packed_input = layer.weight.input
        is_smoothed = layer.weight.packed.column_scale is not None
        if packed_input is not None and packed_input.kind == "static" and not is_smoothed:
            grids[layer.input] = Grid.of(packed_input)
    return grids


def _replace(traced: fx.GraphModule, layer: TracedLayer) -> str:
    """Put an integer module in place of a linear layer or an embedding. Name its kernel."""
    packed = layer.weight.packed
    levels = Levels.of(packed)
    module: nn.Module
    if layer.kind == "embedding":
        module = IntegerEmbedding(levels, packed.column_scale)
        kernel = "int8_embedding"
    else:
        bias = constant(traced, layer.bias)
        module = IntegerLinear(levels, bias, layer.weight.input, packed.column_scale)
        inputs = "qd8" if module.rounds_input else "f32"
        weights = "qb4w" if levels.group_size else f"qc{levels.bits}w"
        kernel = f"{inputs}_{weights}_linear"
    layer.node.replace_all_uses_with(
        call_new_module(traced, module, layer.input, before=layer.node)
    )
    traced.graph.erase_node(layer.node)
    return kernel


def _keep_float(traced: fx.GraphModule, layer: TracedLayer) -> None:
    packed_input = layer.weight.input
    if packed_input is None:
        return
    node = layer.node
    module = FloatInput(packed_input, layer.weight.packed.column_scale)
    layer.replace_input(call_new_module(traced, module, layer.input, before=node))

    # A binary convolution may pad with another value than zero.
    owner: Any = layer.weight.module
    pads_itself = layer.kind == "convolution" and getattr(owner, "padding_mode", "") == "zeros"
    if packed_input.pad_value != 0 and pads_itself and argument(node, 4) is not None:
        amounts = list(owner._reversed_padding_repeated_twice)
        with traced.graph.inserting_before(node):
            arguments = (layer.input, amounts, packed_input.pad_value)
            layer.replace_input(traced.graph.call_function(aten.constant_pad_nd.default, arguments))
        node.update_arg(4, "valid" if isinstance(node.args[4], str) else [0] * (len(amounts) // 2))
