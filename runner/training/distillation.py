"""Fine-tune toward the float model's outputs (Hinton et al., 2015)."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runner.compression.tensor.calls import Inputs, call, main_output
from runner.workload.lightning.hooks import replaced
from runner.workload.logits import OutputFormat


def with_distillation(
    step: Callable[..., Any],
    student: nn.Module,
    teacher: nn.Module,
    inputs_of: Callable[[Any], Inputs],
    output_format: OutputFormat,
    *,
    weight: float,
    temperature: float,
) -> Callable[..., Any]:
    """Wrap a training step, so that `weight` of its loss is the distance to the teacher.

    This freezes the teacher and puts it in eval mode.
    """
    teacher.eval().requires_grad_(False)
    forward = student.forward

    @functools.wraps(step)
    def training_step(batch: Any, *args: Any, **kwargs: Any) -> Any:
        student_calls: list[tuple[Any, Any, Any]] = []

        def record(_: nn.Module, call_args: Any, call_kwargs: Any, outputs: Any) -> None:
            student_calls.append((call_args, call_kwargs, outputs))

        with student.register_forward_hook(record, with_kwargs=True):
            result = step(batch, *args, **kwargs)
            if not student_calls:
                # The step calls the layers itself, so the outputs take a pass of their own.
                with replaced(student, "forward", forward):
                    call(student, inputs_of(batch))

        call_args, call_kwargs, outputs = student_calls[0]
        student_outputs = main_output(outputs)
        with torch.no_grad():
            teacher.to(student_outputs.device)
            teacher_outputs = main_output(teacher(*call_args, **call_kwargs))

        if not isinstance(result, dict):
            result = {"loss": result}
        distance = _distance(
            student_outputs.float(), teacher_outputs.float(), output_format, temperature
        )
        loss = (1 - weight) * result["loss"] + weight * distance
        return {**result, "loss": loss}

    return training_step


def _distance(
    student: Tensor, teacher: Tensor, output_format: OutputFormat, temperature: float
) -> Tensor:
    """Return the KL divergence between class distributions, else the mean squared error."""
    axis = output_format.axis
    if output_format.kind == "values" or student.ndim == 1 or student.shape[axis] == 1:
        return F.mse_loss(student, teacher)

    student_log_probs = F.log_softmax(student / temperature, axis)
    teacher_log_probs = F.log_softmax(teacher / temperature, axis)
    divergence = F.kl_div(student_log_probs, teacher_log_probs, reduction="none", log_target=True)
    return divergence.sum(axis).mean() * temperature**2
