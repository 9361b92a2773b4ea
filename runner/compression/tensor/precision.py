"""Let a model that computes in 16 bits take float32 data."""

from typing import Any

import torch
from torch import Tensor, nn

from runner.compression.tensor.calls import map_tensors

HALF_TYPES = (torch.bfloat16, torch.float16)


def half_type(model: nn.Module) -> torch.dtype | None:
    """Return the type of the model's first float parameter if that has 16 bits, and else None."""
    for parameter in model.parameters():
        if parameter.dtype in HALF_TYPES:
            return parameter.dtype
        if parameter.is_floating_point():
            return None
    return None


def in_type_of(model: nn.Module, inputs: Any) -> Any:
    """Convert the float32 tensors in `inputs` to the type of a 16-bit model."""
    dtype = half_type(model)
    if dtype is None:
        return inputs

    def narrowed(tensor: Tensor) -> Tensor:
        if tensor.dtype == torch.float32:
            return tensor.to(dtype)
        return tensor

    return map_tensors(narrowed, inputs)


def take_float32(model: nn.Module) -> None:
    """Hook a 16-bit model, so that it takes and returns float32. Any other model stays as it is.

    Losses and scores then keep their digits. The children take float32 too, because the step of a
    LightningModule may call them itself.
    """
    if half_type(model) is None:
        return
    model.register_forward_pre_hook(_narrow_inputs, with_kwargs=True)
    model.register_forward_hook(_widen_outputs)
    if hasattr(model, "training_step"):
        for child in filter(half_type, model.children()):
            child.register_forward_pre_hook(_narrow_inputs, with_kwargs=True)


# Pickled models name these two functions.
def _narrow_inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return in_type_of(module, (args, kwargs))


def _widen_outputs(module: nn.Module, args: tuple[Any, ...], outputs: Any) -> Any:
    def widened(tensor: Tensor) -> Tensor:
        if tensor.dtype in HALF_TYPES:
            return tensor.float()
        return tensor

    return map_tensors(widened, outputs)
