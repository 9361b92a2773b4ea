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
        place = failing_line(RuntimeError(_line_that_fixed_a_size(first_error)), model)
        cause = "it turns the size of a free axis into a constant"
        fix = "Use x.shape as it is, with no int() or Python loop over that axis"
    return f"{place}: torch can't export this to ONNX: {cause}. {fix}, or deploy the packed file."


def _line_that_fixed_a_size(error: BaseException) -> str:
    """Return the line that narrowed an axis to one size, as a traceback prints it.

    torch raises only after the trace, so that line is in its records and not in the error.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        shapes = getattr(frame.f_locals.get("fake_mode"), "shape_env", None)
        if shapes is None:
            continue
        for symbol, places in shapes.var_to_range_sloc.items():
            place = places.upper.framework_loc
            is_fixed = shapes.var_to_range[symbol].is_singleton()
            if is_fixed and isinstance(place, traceback.FrameSummary):
                return "".join(traceback.format_list([place]))
    return str(error)
