"""Adding nodes to an ONNX graph, and reading its structure."""

import re
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import (
    ClearMetadataAndDocStringPass,
    DeduplicateInitializersPass,
    RemoveUnusedNodesPass,
)

from .quiet import quiet

Array = NDArray[Any]
Operand = ir.Value | Array | np.generic | None

_MARK = re.compile(r"#(\d+)#")


class Builder:
    """Appends nodes in any order; `serialize` sorts them.

    Attributes:
        mark: goes into the names of new nodes. onnxruntime builds a fused node's name from those
            that it replaces, so `marks` can tell which layer a kernel serves.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.mark: int | None = None
        self._numbers = count()

    def name(self) -> str:
        return ("" if self.mark is None else f"#{self.mark}#") + f"_{next(self._numbers)}"

    def constant(self, array: Array | np.generic, name: str = "") -> ir.Value:
        tensor = ir.Tensor(np.asarray(array, order="C"))
        value = ir.val(f"{name}_{next(self._numbers)}", const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def node(
        self, op_type: str, *operands: Operand, outputs: int = 1, **attributes: Any
    ) -> ir.Node:
        inputs = [o if o is None or isinstance(o, ir.Value) else self.constant(o) for o in operands]
        values = [ir.Value(name=self.name()) for _ in range(outputs)]
        node = ir.node(op_type, inputs, attributes, outputs=values, name=self.name())
        self.graph.append(node)
        return node

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        return self.node(op_type, *operands, **attributes).outputs[0]

    def cast(self, value: ir.Value, dtype: Any) -> ir.Value:
        return self.op("Cast", value, to=ir.DataType.from_numpy(np.dtype(dtype)).value)

    def reshape(self, value: ir.Value, *shape: int) -> ir.Value:
        return self.op("Reshape", value, int64(*shape))

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Let everything that reads `old` read `new`."""
        if new.shape is None:
            new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)


def int64(*numbers: int) -> Array:
    return np.array(numbers, np.int64)


def marks(name: str) -> set[int]:
    return {int(number) for number in _MARK.findall(name)}


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def array_of(value: ir.Value | None) -> Array | None:
    """The content of a constant, else None."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def only_reader(value: ir.Value) -> ir.Node | None:
    """The node that reads a value's elements, if nothing else does."""
    readers = [use.node for use in value.uses() if use.node.op_type != "Shape"]
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def tidy(model: ir.Model) -> None:
    model.graph.sort()
    RemoveUnusedNodesPass()(model)


def polish(model: ir.Model, output_names: list[str]) -> None:
    """Name the outputs, shorten inner names, and drop metadata such as source paths."""
    graph = model.graph
    # Only shapes and scalars: onnxruntime makes no MatMulNBits of scales that layers share.
    with quiet():
        DeduplicateInitializersPass(size_limit=4)(model)
    ClearMetadataAndDocStringPass()(model)
    model.metadata_props.clear()
    graph.metadata_props.clear()
    model.producer_name, model.producer_version = "shrink-runner", None
    for value in [*graph.inputs, *graph.initializers.values()]:
        value.metadata_props.clear()
    for number, node in enumerate(graph.all_nodes()):
        node.name = "".join(f"#{mark}#{number}" for mark in marks(node.name or "")) or None
        for index, value in enumerate(node.outputs):
            value.metadata_props.clear()
            if value.name:
                value.name = f"v{number}" + (f"_{index}" if index else "")
    taken = {value.name for value in graph.inputs}
    for value, name in zip(graph.outputs, output_names, strict=True):
        value.name = f"output_{name}" if name in taken else name


def serialize(model: ir.Model) -> bytes:
    data: bytes = ir.to_proto(model).SerializeToString(deterministic=True)
    return data
