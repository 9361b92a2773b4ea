"""Fine-tuning toward the float model's outputs (Hinton et al., 2015)."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runner.compression.tensor.calls import Inputs, call, main_output
from runner.workload.lightning.hooks import replaced
from runner.workload.logits import OutputFormat


def distilled(
    step: Callable[..., Any],
    student: nn.Module,
    teacher: nn.Module,
    inputs: Callable[[Any], Inputs],
    form: OutputFormat,
    *,
    weight: float,
    temperature: float,
) -> Callable[..., Any]:
    """Wrap a training step, so that `weight` of its loss is the distance to the teacher."""
    teacher.eval().requires_grad_(False)
    forward = student.forward

    @functools.wraps(step)
    def training_step(batch: Any, *args: Any, **kwargs: Any) -> Any:
        calls: list[tuple[Any, ...]] = []
        with student.register_forward_hook(lambda _, *seen: calls.append(seen), with_kwargs=True):
            result = step(batch, *args, **kwargs)
            if not calls:
                with replaced(student, "forward", forward):
                    call(student, inputs(batch))
        call_args, call_kwargs, outputs = calls[0]
        ours = main_output(outputs)
        with torch.no_grad():
            theirs = main_output(teacher.to(ours.device)(*call_args, **call_kwargs))
        result = dict(result) if isinstance(result, dict) else {"loss": result}
        gap = _gap(ours.float(), theirs.float(), form, temperature)
        return {**result, "loss": (1 - weight) * result["loss"] + weight * gap}

    return training_step


def _gap(ours: Tensor, theirs: Tensor, form: OutputFormat, temperature: float) -> Tensor:
    if form.kind == "values" or ours.ndim == 1 or ours.shape[form.axis] == 1:
        return F.mse_loss(ours, theirs)
    axis = form.axis
    ours, theirs = (F.log_softmax(x / temperature, axis) for x in (ours, theirs))
    divergence = F.kl_div(ours, theirs, reduction="none", log_target=True)
    return divergence.sum(axis).mean() * temperature**2
