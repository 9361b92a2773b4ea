"""Finding the nodes that apply each compressed weight."""

import ast
from collections.abc import Iterator, Sequence

import attrs
import onnx_ir as ir

from runner.plugin_api import PackedInput, PackedWeight

from .graph import Builder
from .storage import StoredWeight
from .trace import ROOT, SCOPES


@attrs.frozen(kw_only=True)
class Target:
    """A compressed weight of one module, and the initializer that holds it as floats."""

    module: str
    packed: PackedWeight
    input: PackedInput | None
    value: ir.Value | None


@attrs.frozen(kw_only=True, eq=False)
class Layer:
    """A node that multiplies by a weight, or looks up its rows.

    Attributes:
        by_rows: whether the weight's rows are this node's output channels.
        repeated: whether other nodes multiply by the same weight.
    """

    module: str
    node: ir.Node
    weight: StoredWeight
    input: PackedInput | None
    by_rows: bool
    repeated: bool


def find_layers(
    build: Builder, targets: Sequence[Target]
) -> tuple[list[Layer], dict[ir.Value, StoredWeight]]:
    layers, weights = list[Layer](), dict[ir.Value, StoredWeight]()
    for value in dict.fromkeys(target.value for target in targets if target.value is not None):
        tied = [target for target in targets if target.value is value]
        packed = tied[0].packed
        uses = list(_uses(value, packed.axis))
        name = (value.name or "").removeprefix(f"{ROOT}.")
        weights[value] = weight = StoredWeight(build, name, packed, shared=len(uses) > 1)
        for node, index, axis in uses:
            if (by_rows := _applies_rows(node, index, axis, len(packed.shape))) is None:
                continue
            owner = _owner(node, tied)
            # Code that reads another module's weight does not pass that module's input quantizer.
            layers.append(
                Layer(
                    module=(owner or tied[0]).module,
                    node=node,
                    weight=weight,
                    input=owner.input if owner and node.op_type != "Gather" else None,
                    by_rows=by_rows,
                    repeated=sum(index == 1 for _, index, _ in uses) > 1,
                )
            )
    return layers, weights


def _uses(value: ir.Value, axis: int) -> Iterator[tuple[ir.Node, int, int]]:
    """Readers behind transposes: the node, its input, and the axis on which it sees the rows."""
    for node, index in value.uses():
        if node.op_type == "Transpose" and list(node.attributes.get_ints("perm", [])) == [1, 0]:
            yield from _uses(node.outputs[0], 1 - axis)
        else:
            yield node, index, axis


def _applies_rows(node: ir.Node, index: int, axis: int, rank: int) -> bool | None:
    """`Layer.by_rows`, or None if the node is no layer."""
    get = node.attributes.get_int
    match node.op_type, index:
        case "Conv", 1:
            return axis == 0
        case "ConvTranspose", 1:
            return False
        case "MatMul", 1:
            return rank == 2 and axis == 1
        case "Gemm", 1:
            factors = {node.attributes.get_float(name, 1.0) for name in ("alpha", "beta")}
            return factors == {1.0} and not get("transA", 0) and axis == 1 - get("transB", 0)
        case "Gather", 0:
            return rank == 2 and axis == 0 and get("axis", 0) == 0
    return None


def _owner(node: ir.Node, tied: list[Target]) -> Target | None:
    """The innermost of the tied modules whose `forward` made the node."""
    by_scope = {f"{ROOT}.{target.module}".rstrip("."): target for target in tied}
    scopes = ast.literal_eval(node.metadata_props.get(SCOPES, "[]"))
    return next((by_scope[scope] for scope in reversed(scopes) if scope in by_scope), None)
