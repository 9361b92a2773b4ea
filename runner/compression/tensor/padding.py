"""Tell the real positions of a batch of texts from its padding."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn

# By Hugging Face's convention, these inputs are 1 at tokens and 0 at padding.
MASK_NAMES = ("attention_mask", "decoder_attention_mask")


class Padding:
    """The attention masks of the model's latest call."""

    def __init__(self) -> None:
        self._masks: list[Tensor] = []

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Read the masks whenever the model is called."""
        with model.register_forward_pre_hook(self._read_masks, with_kwargs=True):
            yield

    def adopt(self, other: "Padding") -> None:
        """Take the masks of an earlier call, part of which is about to run again."""
        self._masks = other._masks

    def _read_masks(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        arguments = dict(kwargs)
        with suppress(TypeError):  # The call itself will say what is wrong with its arguments.
            arguments |= inspect.signature(model.forward).bind(*args, **kwargs).arguments
        masks: list[Any] = [arguments.get(name) for name in MASK_NAMES]
        self._masks = [mask for mask in masks if _marks_real_positions(mask)]

    def real_positions(self, x: Tensor) -> Tensor | None:
        """Return a mask for the leading axes of `x`, or None if all of `x` counts.

        `x` is [batch, positions, features], or [batch * positions, features].
        """
        real = None
        for mask in self._masks:
            if x.shape[:-1] in (mask.shape, (mask.numel(),)):
                kept = mask.to(x.device).bool().reshape(x.shape[:-1])
                # An encoder's and a decoder's texts of one length can't be told apart.
                real = kept if real is None else real | kept
        if real is None or real.all():
            return None
        return real

    def strip(self, x: Tensor) -> Tensor:
        """Return `x` as it is, or as [real positions, features] if it has padding."""
        real = self.real_positions(x)
        if real is None:
            return x
        return x[real]


def _marks_real_positions(mask: object) -> bool:
    """Recognize [batch, positions] of ones and zeros. An additive mask means the opposite."""
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return False
    return bool(((mask == 0) | (mask == 1)).all() and mask.any(dim=1).all())
