"""Keep activations in 8 bits from one integer convolution to the next.

The packed model rounds only the inputs of layers. XNNPACK's integer convolution rounds its output
too. Where a later layer's input is that very value, its grid serves, and no error is added.
"""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, fx

from runner.plugin_api import track

from .grids import OPS, Grid
from .layers import aten, operand

# XNNPACK fuses one of these into the convolution or addition before it.
_ACTIVATIONS = {aten.relu.default, aten.relu6.default, aten.hardtanh.default}
# Each value of their result is one of their inputs', so rounding may come before or after.
_SELECTING = {
    *_ACTIVATIONS,
    *(aten.max_pool2d.default, aten.cat.default, aten.slice.Tensor),
    *(aten.view.default, aten._unsafe_view.default, aten.permute.default, aten.transpose.int),
    *(aten.squeeze.dim, aten.unsqueeze.default, aten.clone.default),
}


class IntegerRegion:
    """The integer convolutions, and the pooling and additions between them."""

    def __init__(
        self,
        traced: fx.GraphModule,
        convolutions: Mapping[fx.Node, Grid],
        read_on: Mapping[fx.Node, Grid],
    ) -> None:
        """Take the input grid of each integer convolution, and of each tensor that others round."""
        self._traced = traced
        self._convolutions = convolutions
        self._read_on = {**read_on, **{operand(n): grid for n, grid in convolutions.items()}}
        # The grid of each node that decodes 8-bit codes.
        self._decoded: dict[fx.Node, Grid] = {}

    def round_activations(self, samples: Iterable[Sequence[Tensor]]) -> None:
        """Insert the rounding. `samples` are read only if some result has no grid to take."""
        nodes = list(self._traced.graph.nodes)
        later_grids = {node: self._later_grid(node) for node in nodes}
        results = {node: _after_activation(node) for node in nodes}
        unknown = [results[node] for node in self._convolutions if later_grids[node] is None]
        measured = _measure(self._traced, unknown, samples)

        fused = set()
        for node in nodes:
            grid = later_grids[node]
            inputs = node.all_input_nodes
            reads_codes = bool(inputs) and all(value in self._decoded for value in inputs)
            if node in self._convolutions:
                node.update_arg(0, self._rounded(operand(node), self._convolutions[node], node))
                self._round_result(results[node], grid or measured[results[node]])
                fused.add(results[node])
            elif node in fused or not reads_codes:
                continue
            elif node.target == aten.add.Tensor and len(inputs) == 2 and grid is not None:
                self._round_result(results[node], grid)
                fused.add(results[node])
            elif node.target == aten.max_pool2d.default or (node.target in _SELECTING and grid):
                # XNNPACK copies the codes here, so inputs and result need the same grid.
                grid = grid or self._decoded[inputs[0]]
                for value in inputs:
                    node.replace_input_with(value, self._rounded(value, grid, node))
                self._round_result(node, grid)
        self._decode_for_each_reader()

    def _later_grid(self, node: fx.Node) -> Grid | None:
        """Find the grid that all of this value is rounded to further on, or that a layer reads."""
        while node not in self._read_on:
            reader = _only_reader(node)
            if reader is None or reader.target not in _SELECTING:
                return None
            node = reader
        return self._read_on[node]

    def _rounded(self, value: fx.Node, grid: Grid, before: fx.Node) -> fx.Node:
        if self._decoded.get(value) == grid:
            return value
        graph = self._traced.graph
        with graph.inserting_before(before):
            codes = graph.call_function(OPS.quantize_per_tensor.default, (value, *grid.arguments))
            decoded = graph.call_function(
                OPS.dequantize_per_tensor.default, (codes, *grid.arguments)
            )
        self._decoded[decoded] = grid
        return decoded

    def _round_result(self, node: fx.Node, grid: Grid) -> None:
        readers = list(node.users)
        decoded = self._rounded(node, grid, before=node.next)
        for reader in readers:
            reader.replace_input_with(node, decoded)

    def _decode_for_each_reader(self) -> None:
        """The partitioner takes a decoding node for a part of the one operator that reads it."""
        graph = self._traced.graph
        for decoded in self._decoded:
            for reader in list(decoded.users)[1:]:
                with graph.inserting_before(reader):
                    reader.replace_input_with(decoded, graph.node_copy(decoded))


def _only_reader(node: fx.Node) -> fx.Node | None:
    if len(node.users) != 1:
        return None
    return next(iter(node.users))


def _after_activation(node: fx.Node) -> fx.Node:
    reader = _only_reader(node)
    if reader is None or reader.target not in _ACTIVATIONS:
        return node
    if node.target == aten.add.Tensor and reader.target != aten.relu.default:
        return node
    return reader


@torch.no_grad()
def _measure(
    traced: fx.GraphModule, nodes: list[fx.Node], samples: Iterable[Sequence[Tensor]]
) -> dict[fx.Node, Grid]:
    """Run the graph as far as the last of `nodes`, and return the grid that spans each."""
    if not nodes:
        return {}
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    bounds = {}
    last = max(nodes)
    for node in traced.graph.nodes:
        if node <= last or node.op == "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
        if node in nodes:
            bounds[node] = graph.call_function(torch.aminmax, (copies[node],))
    graph.output([bounds[node] for node in nodes])
    observe = fx.GraphModule(traced, graph)

    # [samples, nodes, 2]
    seen = torch.tensor(
        [observe(*sample) for sample in track(samples, "Calibrating the ExecuTorch graph")]
    )
    lows = seen[:, :, 0].amin(dim=0)
    highs = seen[:, :, 1].amax(dim=0)
    return dict(zip(nodes, map(Grid.spanning, lows, highs), strict=True))
