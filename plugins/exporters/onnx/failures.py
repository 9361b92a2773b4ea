"""Say where in the model a trace failed, why, and what to change."""

import textwrap
import traceback

from torch import nn

from runner.plugin_api import failing_line


def explain_failure(error: BaseException, model: nn.Module) -> str:
    """Name the line, quote the first error without torch's pages of advice, and give a fix."""
    first_error = error
    while first_error.__cause__ is not None:
        first_error = first_error.__cause__
    first_paragraph = str(first_error).split("\n\n")[0]

    place = failing_line(error, model)
    cause = textwrap.shorten(first_paragraph, 240).rstrip(".")
    fix = "Write that step with other operators"
    if "data-dependent" in first_paragraph:
        fix = "In place of Python's branch on a tensor's values, use torch.where or torch.cond"
    elif "static shape" in first_paragraph or "specialized" in first_paragraph:
        place = failing_line(RuntimeError(_stack_that_fixed_a_size(first_error)), model)
        cause = "it turns the size of a free axis into a constant"
        fix = "Use x.shape as it is, with no int() or Python loop over that axis"
    return f"{place}: torch can't export this to ONNX: {cause}. {fix}, or deploy the packed file."


def _stack_that_fixed_a_size(error: BaseException) -> str:
    """Return the calls that first equated a size with a number, as a traceback prints them.

    torch raises only after the trace, so they are in its records and not in the error.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        shapes = getattr(frame.f_locals.get("fake_mode"), "shape_env", None)
        for records in getattr(shapes, "deferred_runtime_asserts", {}).values():
            for record in records:
                if record.expr.is_Equality and any(side.is_number for side in record.expr.args):
                    return "".join(record.stack.format())
    return str(error)
