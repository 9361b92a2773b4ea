"""What onnxruntime made of each compressed module."""

from collections.abc import Mapping, Sequence

from runner.plugin_api import ExportReport

from .layers import Layer, Target
from .lowering import block_obstacle, integer_obstacle

_PACKED_KERNELS = {
    "QLinearConv",
    "QGemm",
    "QLinearMatMul",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul",
    "MatMulNBits",
}


def describe(
    targets: Sequence[Target],
    layers: Sequence[Layer],
    operators: Mapping[int, list[str]],
    notes: list[str],
    error: float,
) -> ExportReport:
    """`operators` lists, by the index of a layer, what its nodes became in the optimized graph."""
    kernels: dict[str, dict[str, None]] = {}
    unfused: dict[str, str] = {}
    for mark, layer in enumerate(layers):
        made = operators.get(mark, [])
        kernel = next((name for name in made if name in _PACKED_KERNELS), None)
        if layer.node.op_type == "Gather" and "Gather" in made:
            kernel = "Gather"
        if kernel is None:
            unfused.setdefault(layer.module, _reason(layer))
        kernels.setdefault(layer.module, {})[kernel or layer.node.op_type] = None
    for target in targets:
        if target.module not in kernels:
            unfused[target.module] = (
                "no packed operator fits how the model uses its weight"
                if target.value is not None
                else "the model's forward does not use it, so it is not in the file"
            )
    if any("MatMulNBits" in found for found in kernels.values()):
        notes = [*notes, "MatMulNBits rounds its inputs to 8 bits, in blocks."]
    return ExportReport(
        kernels={name: "+".join(found) for name, found in kernels.items()},
        unfused=unfused,
        notes=notes,
        error=error,
    )


def _reason(layer: Layer) -> str:
    if layer.node.op_type == "Gather":
        return "its table is decoded when the file loads"
    reason = integer_obstacle(layer)
    if reason and layer.node.op_type in ("MatMul", "Gemm") and layer.by_rows:
        reason = block_obstacle(layer)
    return reason or "onnxruntime did not fuse it"
