"""Report what onnxruntime made of each compressed module."""

from collections.abc import Container, Mapping, Sequence

from runner.plugin_api import ExportReport

from .float_lowering import blockwise_unsupported_reason
from .layers import ExportedWeight, GraphLayer
from .lowering import integer_unsupported_reason
from .recurrent import INTEGER_LSTM, INTEGER_LSTM_NOTE

_PACKED_KERNELS = {
    "QLinearConv",
    "QGemm",
    "QLinearMatMul",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul",
    "MatMulNBits",
    INTEGER_LSTM,
}


def build_report(
    weights: Sequence[ExportedWeight],
    layers: Sequence[GraphLayer],
    operators: Mapping[int, list[str]],
    notes: list[str],
    error: float,
) -> ExportReport:
    """Name each module's kernels, and say why a module computes in float.

    Args:
        operators: by the index of a layer, what its nodes became in the optimized graph.
    """
    kernels: dict[str, list[str]] = {}
    unfused: dict[str, str] = {}
    for index, layer in enumerate(layers):
        kernel = _packed_kernel(layer, operators.get(index, []))
        if kernel is None:
            kernel = layer.node.op_type
            unfused.setdefault(layer.module, _unfused_reason(layer))
        if layer.float_reason:
            unfused[layer.module] = layer.float_reason
        module_kernels = kernels.setdefault(layer.module, [])
        if kernel not in module_kernels:
            module_kernels.append(kernel)
    unfused |= reasons_without_layer(weights, kernels)

    if any("MatMulNBits" in names for names in kernels.values()):
        notes = [*notes, "MatMulNBits rounds its inputs to 8 bits, in blocks."]
    if any(INTEGER_LSTM in names for names in kernels.values()):
        notes = [*notes, INTEGER_LSTM_NOTE]
    if any(layer.rounds_input and layer.node.op_type != "LSTM" for layer in layers):
        notes = [*notes, "Recurrent layers round each input and state to 7 bits."]
    return ExportReport(
        kernels={module: "+".join(names) for module, names in kernels.items()},
        unfused=unfused,
        notes=notes,
        error=error,
    )


def reasons_without_layer(
    weights: Sequence[ExportedWeight], layer_modules: Container[str]
) -> dict[str, str]:
    """Say why a module has no layer in the graph, for each that is not in `layer_modules`."""
    reasons = {}
    for weight in weights:
        if weight.module in layer_modules:
            continue
        if weight.initializer is None:
            reasons[weight.module] = "the model's forward does not use it, so it is not in the file"
        else:
            reasons[weight.module] = "no packed operator fits how the model uses its weight"
    return reasons


def _packed_kernel(layer: GraphLayer, op_types: list[str]) -> str | None:
    """Pick the layer's operator that reads packed weights, if there is one."""
    if layer.node.op_type == "Gather" and "Gather" in op_types:
        return "Gather"
    for op_type in op_types:
        if op_type in _PACKED_KERNELS:
            return op_type
    return None


def _unfused_reason(layer: GraphLayer) -> str:
    if layer.node.op_type == "Gather":
        return "its table is decoded when the file loads"
    if layer.weight.packed.codes is None and layer.weight.mask is None:
        return "its weights are floats"
    reason = integer_unsupported_reason(layer)
    if layer.input is None and layer.weight.packed.column_scale is not None:
        return "its inputs are float"
    if reason is not None and layer.node.op_type in ("MatMul", "Gemm") and layer.rows_are_outputs:
        reason = blockwise_unsupported_reason(layer)
    return reason or "onnxruntime did not fuse it"
