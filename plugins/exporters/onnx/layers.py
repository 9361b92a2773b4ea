"""Find the nodes that apply each compressed weight."""

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs
import onnx_ir as ir

from runner.plugin_api import PackedInput, PackedWeight

from .graph import Builder
from .storage import StoredWeight
from .trace import ROOT_NAME, SCOPES_KEY

# The operators that can be layers, each with the input at which it takes its weight.
_WEIGHT_INPUTS = {"Conv": 1, "ConvTranspose": 1, "MatMul": 1, "Gemm": 1, "Gather": 0}


@attrs.frozen(kw_only=True)
class ExportedWeight:
    """A compressed weight of one module.

    Attributes:
        initializer: holds the weight as floats in the traced graph. None if `forward` never uses
            the weight.
    """

    module: str
    packed: PackedWeight
    input: PackedInput | None
    initializer: ir.Value | None


@attrs.frozen(kw_only=True, eq=False)
class GraphLayer:
    """A node that multiplies by a weight, or looks up its rows.

    Attributes:
        rows_are_outputs: whether the weight's rows are this node's output channels.
        repeated: whether other nodes multiply by the same weight.
        rounds_input: whether the file rounds the input where the torch model does not.
        float_reason: why a recurrent layer stays float.
    """

    module: str
    node: ir.Node
    weight: StoredWeight
    input: PackedInput | None
    rows_are_outputs: bool
    repeated: bool
    rounds_input: bool = False
    float_reason: str | None = None


class _Use(NamedTuple):
    """A node that reads a weight: at which input, and on which axis it sees the weight's rows."""

    node: ir.Node
    input_index: int
    row_axis: int


def find_layers(
    build: Builder, weights: Sequence[ExportedWeight]
) -> tuple[list[GraphLayer], dict[ir.Value, StoredWeight]]:
    """List the layers, and map each float initializer to the packed weight that replaces it."""
    tied_weights: dict[ir.Value, list[ExportedWeight]] = {}
    for weight in weights:
        if weight.initializer is not None:
            tied_weights.setdefault(weight.initializer, []).append(weight)

    layers = []
    stored_weights = {}
    for initializer, tied in tied_weights.items():
        packed = tied[0].packed
        uses = list(_find_uses(initializer, packed.axis))
        name = (initializer.name or "").removeprefix(f"{ROOT_NAME}.")
        stored = StoredWeight(build, name, packed, shared=len(uses) > 1)
        stored_weights[initializer] = stored
        products = sum(use.input_index == 1 for use in uses)
        for use in uses:
            if _WEIGHT_INPUTS.get(use.node.op_type) != use.input_index:
                continue
            module, input_quantizer = _module_and_input(use.node, tied)
            layer = GraphLayer(
                module=module,
                node=use.node,
                weight=stored,
                input=input_quantizer,
                rows_are_outputs=_rows_are_outputs(use, rank=len(packed.shape)),
                repeated=products > 1,
            )
            layers.append(layer)
    return layers, stored_weights


def _find_uses(value: ir.Value, row_axis: int) -> Iterator[_Use]:
    """Yield the readers of a weight, looking through matrix transposes."""
    for node, index in value.uses():
        if node.op_type == "Transpose" and list(node.attributes.get_ints("perm", [])) == [1, 0]:
            yield from _find_uses(node.outputs[0], 1 - row_axis)
        else:
            yield _Use(node, index, row_axis)


def _rows_are_outputs(use: _Use, rank: int) -> bool:
    attributes = use.node.attributes
    match use.node.op_type:
        case "Conv":
            return use.row_axis == 0
        case "MatMul":
            return rank == 2 and use.row_axis == 1
        case "Gemm":
            factors = {attributes.get_float(name, 1.0) for name in ("alpha", "beta")}
            is_plain_product = factors == {1.0} and not attributes.get_int("transA", 0)
            output_axis = 1 - attributes.get_int("transB", 0)
            return is_plain_product and use.row_axis == output_axis
        case "Gather":
            return rank == 2 and use.row_axis == 0 and attributes.get_int("axis", 0) == 0
    return False  # ConvTranspose


def _module_and_input(node: ir.Node, tied: list[ExportedWeight]) -> tuple[str, PackedInput | None]:
    """Name the innermost of the tied modules whose `forward` made the node, with its quantizer."""
    by_scope = {f"{ROOT_NAME}.{weight.module}".rstrip("."): weight for weight in tied}
    scopes = ast.literal_eval(node.metadata_props.get(SCOPES_KEY, "[]"))
    for scope in reversed(scopes):
        if scope not in by_scope:
            continue
        owner = by_scope[scope]
        if node.op_type == "Gather":
            return owner.module, None
        return owner.module, owner.input
    # Code that reads another module's weight does not pass that module's input quantizer.
    return tied[0].module, None
