"""A compressed weight after training, whose packed form decides its values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from runner.compression.tensor.packed import (
    PackedWeight,
    codes_or_values,
    straight_through,
    to_matrix,
)


class FrozenWeight(nn.Module):
    """Holds a packed weight. The parameter holds its dequantized values, so reading is free.

    If the parameter is trained or overwritten later, it is rounded to the same scales, tables
    and mask: what runs is always what `save` would write.

    Attributes:
        _source: the packed weight or, after `release`, a function that rebuilds it.
        _moved: whether the parameter differed from the packed weight when they were last compared.
        _stamp: the parameter's identity and change count at that time; None to compare again.
    """

    def __init__(
        self, packed: PackedWeight | Callable[[], PackedWeight], parameter: nn.Parameter
    ) -> None:
        """Given a function that makes the packed weight, it starts as `release` leaves it."""
        super().__init__()
        self._source = packed
        self._stamp: tuple[int, int] | None = None
        self._moved = False
        if callable(packed):
            self.release(parameter, packed)
        else:
            self._fill(packed, parameter)

    def _fill(self, packed: PackedWeight, parameter: nn.Parameter) -> None:
        """Overwrite the parameter with the dequantized weight."""
        with torch.inference_mode():
            parameter.data.copy_(packed.dequantize())
        self._stamp = _stamp(parameter)
        self._moved = False

    @property
    def released(self) -> bool:
        """Whether the floats and codes have been dropped."""
        return callable(self._source)

    @property
    def column_scale(self) -> Tensor | None:
        """The packed weight's `column_scale`."""
        if callable(self._source):
            return self._source().column_scale
        return self._source.column_scale

    def release(self, parameter: nn.Parameter, source: Callable[[], PackedWeight]) -> None:
        """Empty the parameter and drop the codes. `source` rebuilds them on demand."""
        self._source = source
        _resize(parameter, (0,))
        parameter.grad = None

    def restore(self, parameter: nn.Parameter) -> None:
        """Undo `release`: keep the codes again, and refill the parameter."""
        if not self.released:
            return
        packed = self.packed(parameter)
        self._source = packed
        _resize(parameter, packed.shape)
        self._fill(packed, parameter)

    def move_codes(self, device: torch.device) -> None:
        """Move the packed weight, unless a kernel holds it."""
        source = self._source
        if isinstance(source, PackedWeight):
            self._source = source.to(device)
        elif isinstance(source, partial):
            (kept,) = source.args  # It is kept beside a kernel that can't rebuild it.
            self._source = partial(source.func, kept.to(device))

    def packed(self, parameter: Tensor) -> PackedWeight:
        """Return the packed form of the parameter's current values, on its device."""
        packed = self._packed_like(parameter)
        if self.released or torch.equal(packed.dequantize(), parameter):
            return packed
        return _round_to(packed, parameter)

    def weight(self, parameter: Tensor) -> Tensor:
        """Return the weight that the module computes with, in the parameter's original shape."""
        if self.released:
            return self._packed_like(parameter).dequantize()
        if not self._may_have_changed(parameter):
            return parameter
        rounded = _round_to(self._packed_like(parameter), parameter)
        return straight_through(parameter, rounded.dequantize())

    def _may_have_changed(self, parameter: Tensor) -> bool:
        """Tell whether the parameter may differ from the packed weight, and remember the answer."""
        if torch.compiler.is_compiling():
            return self._moved or self.training
        # Comparing values is slow, so a counter of in-place changes says when to.
        stamp = _stamp(parameter)
        if stamp != self._stamp:
            dequantized = self._packed_like(parameter).dequantize()
            self._moved = not torch.equal(dequantized, parameter)
        if self.training and torch.is_grad_enabled():
            # Fused optimizers do not count their changes, so the next read has to compare again.
            self._stamp = None
        else:
            self._stamp = stamp
        return self._moved

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._stamp = None  # A change of type rounds the parameter, and is not counted.
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _packed_like(self, parameter: Tensor) -> PackedWeight:
        """Return the stored weight with the parameter's device and type, and keep it that way."""
        packed = self._source
        if callable(packed):
            packed = packed()
        on_same_device = codes_or_values(packed).device == parameter.device
        if on_same_device and packed.dtype == parameter.dtype:
            return packed
        packed = attrs.evolve(packed.to(parameter.device), dtype=parameter.dtype)
        if not self.released:
            self._source = packed
        return packed


def _round_to(packed: PackedWeight, parameter: Tensor) -> PackedWeight:
    """Round the parameter to the scales, tables and mask of `packed`."""
    matrix = to_matrix(parameter.detach(), packed.axis).float()
    return packed.nearest(matrix)


def _resize(parameter: nn.Parameter, shape: tuple[int, ...]) -> None:
    """Give the parameter new, uninitialized memory of `shape`."""
    # The new memory must be an inference tensor exactly if the parameter is one, whatever mode
    # the caller is in. A mix would leave the parameter unusable.
    with torch.inference_mode(parameter.is_inference()):
        parameter.data = parameter.new_empty(shape)


def _stamp(parameter: Tensor) -> tuple[int, int]:
    return id(parameter), change_count(parameter)


def change_count(tensor: Tensor) -> int:
    """Return how often a tensor was changed in place; 0 for inference tensors, which can't tell."""
    if tensor.is_inference():
        return 0
    return tensor._version
