"""Find the nodes of a traced graph that read compressed weights."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, fx, nn

from runner.plugin_api import CompressedWeight

from .levels import float_reason
from .trace import ROOT_NAME

aten = torch.ops.aten

# The `Layer.kind` of each operator, and the places of its input, weight and bias.
_OPERATORS: dict[Any, tuple[str, int, int, int | None]] = {
    aten.linear.default: ("linear", 0, 1, 2),
    aten.addmm.default: ("linear", 1, 2, 0),
    aten.embedding.default: ("embedding", 1, 0, None),
    aten.conv1d.default: ("convolution", 0, 1, 2),
    aten.conv1d.padding: ("convolution", 0, 1, 2),
    aten.conv2d.default: ("convolution", 0, 1, 2),
    aten.conv2d.padding: ("convolution", 0, 1, 2),
    aten.conv_transpose1d.default: ("transposed convolution", 0, 1, 2),
    aten.conv_transpose2d.input: ("transposed convolution", 0, 1, 2),
}


@attrs.frozen(eq=False)
class TracedLayer:
    """One call of an operator on a compressed weight."""

    node: fx.Node
    weight: CompressedWeight

    @property
    def kind(self) -> str:
        return _OPERATORS[self.node.target][0]

    @property
    def input(self) -> fx.Node:
        return operand(self.node, _OPERATORS[self.node.target][1])

    def replace_input(self, new: fx.Node) -> None:
        self.node.update_arg(_OPERATORS[self.node.target][1], new)

    @property
    def bias(self) -> Any:
        """The bias's node, or None."""
        return argument(self.node, _OPERATORS[self.node.target][3])

    def float_reason(self) -> str | None:
        """Say why the layer keeps its decoded float weight, or return None."""
        packed = self.weight.packed
        reason = float_reason(self.kind, packed, self.weight.input)
        if reason is not None:
            return reason
        is_transposed = self.kind == "transposed convolution"
        outputs_axis = int(is_transposed or self.node.target == aten.addmm.default)
        if packed.axis != outputs_axis or self.node.kwargs:
            return "the model uses its weight in a way that no integer kernel fits"
        if self.bias is not None and self.bias.op != "get_attr":
            return "its bias is computed, and XNNPACK needs a constant one"
        if is_transposed and argument(self.node, 6, default=1) > 1:
            return "XNNPACK has no integer kernel for a transposed convolution with groups"
        return None


def find_layers(
    traced: fx.GraphModule, model: nn.Module, weights: Sequence[CompressedWeight]
) -> list[TracedLayer]:
    """List the layers in the order in which they run. `model` is the one that was traced."""
    uses = defaultdict(list)
    for weight in weights:
        uses[id(getattr(weight.module, weight.parameter))].append(weight)
    parameters = dict(model.named_parameters(ROOT_NAME, remove_duplicate=False))

    layers = []
    for node in traced.graph.nodes:
        if node.target not in _OPERATORS:
            continue
        source = operand(node, _OPERATORS[node.target][2])
        if source.op == "get_attr" and id(parameters.get(str(source.target))) in uses:
            tied = uses[id(parameters[str(source.target)])]
            layers.append(TracedLayer(node, _use_at(node, tied, model)))
    return layers


def _use_at(node: fx.Node, tied: list[CompressedWeight], model: nn.Module) -> CompressedWeight:
    """Pick the use whose module made the node. Any other module reads the weight as it is."""
    *_, (path, _) = node.meta["nn_module_stack"].values()
    caller = model.get_submodule(path.removeprefix(ROOT_NAME).removeprefix("."))
    for use in tied:
        if use.module is caller:
            return use
    return attrs.evolve(tied[0], input=None)


def operand(node: fx.Node, index: int = 0) -> fx.Node:
    value = node.args[index]
    assert isinstance(value, fx.Node)
    return value


def argument(node: fx.Node, index: int | None, default: Any = None) -> Any:
    """Return a positional argument. The trace leaves out those at the end that are at default."""
    if index is None or index >= len(node.args):
        return default
    return node.args[index]


def constant(traced: fx.GraphModule, node: fx.Node | None) -> Tensor | None:
    """Return the parameter or buffer that a `get_attr` node reads."""
    if node is None:
        return None
    owner, _, name = str(node.target).rpartition(".")
    tensor: Tensor = getattr(traced.get_submodule(owner), name)
    return tensor.detach()


def call_new_module(
    traced: fx.GraphModule, module: nn.Module, *inputs: fx.Node, before: fx.Node
) -> fx.Node:
    name = f"inserted_{len(list(traced.children()))}"
    traced.add_submodule(name, module)
    with traced.graph.inserting_before(before):
        return traced.graph.call_module(name, inputs)
