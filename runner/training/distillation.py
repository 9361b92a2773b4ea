"""Fine-tune toward the float model's outputs (Hinton et al., 2015)."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from runner.compression.tensor.calls import Inputs, call, main_output
from runner.workload.answers import real_positions
from runner.workload.lightning.hooks import replaced
from runner.workload.objective import Objective


def with_distillation(
    step: Callable[..., Any],
    student: nn.Module,
    teacher: nn.Module,
    inputs_of: Callable[[Any], Inputs],
    objective: Objective,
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
        with torch.no_grad():
            teacher.to(main_output(outputs).device)
            teacher_outputs = teacher(*call_args, **call_kwargs)

        if not isinstance(result, dict):
            result = {"loss": result}
        counted = real_positions(call_kwargs)
        distance = objective.distance(outputs, teacher_outputs, counted, temperature)
        loss = (1 - weight) * result["loss"] + weight * distance
        return {**result, "loss": loss}

    return training_step
