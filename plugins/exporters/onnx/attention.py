"""Remove the steps of torch's attention graph that change nothing.

They pass over every score, and take up to a tenth of an integer transformer's time.
"""

import numpy as np
import onnx_ir as ir

from .graph import constant_array, operand, sort_and_prune


def simplify_attention(model: ir.Model) -> None:
    """Change the traced model in place."""
    for softmax in [node for node in model.graph if node.op_type == "Softmax"]:
        masking = _producer(operand(softmax), "Add")
        mask = None if masking is None else _producer(operand(masking, 1), "Where")
        if masking is None or mask is None or not _has_finite_choices(mask):
            continue
        guard = _nan_guard(softmax.outputs[0])
        if guard is None:
            continue
        # A row of -inf would give NaN, but the mask holds the lowest finite number.
        guard.outputs[0].replace_all_uses_with(softmax.outputs[0])
        if _adds_only_zeros(mask):
            softmax.replace_input_with(0, operand(masking))
    sort_and_prune(model)


def _nan_guard(probabilities: ir.Value) -> ir.Node | None:
    """Find the node that replaces NaN among the probabilities."""
    for use in probabilities.uses():
        guard = use.node
        if guard.op_type != "Where" or use.idx != 2 or guard.outputs[0].is_graph_output():
            continue
        test = _producer(operand(guard), "IsNaN")
        if test is not None and operand(test) is probabilities:
            return guard
    return None


def _has_finite_choices(where: ir.Node) -> bool:
    choices = [constant_array(operand(where, index)) for index in (1, 2)]
    return all(choice is not None and np.isfinite(choice).all() for choice in choices)


def _adds_only_zeros(where: ir.Node) -> bool:
    """Tell whether the mask hides nothing, as the one that transformers makes for an image."""
    condition = operand(where)
    expanded = _producer(condition, "Expand")
    if expanded is not None:
        condition = operand(expanded)
    is_kept = constant_array(condition)
    added = constant_array(operand(where, 1))
    return is_kept is not None and added is not None and bool(is_kept.all()) and not added.any()


def _producer(value: ir.Value, op_type: str) -> ir.Node | None:
    node = value.producer()
    if node is None or node.op_type != op_type:
        return None
    return node
