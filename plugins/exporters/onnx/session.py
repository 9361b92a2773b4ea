"""A loaded ONNX file: answer a batch, or generate from its cache."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import onnxruntime as ort
import torch
from torch import Tensor

from runner.plugin_api import (
    Decode,
    Inputs,
    WrongOutputsError,
    as_float32,
    map_tensors,
    output_error,
    tensors,
)

from . import runtime
from .cache import DECODER, PAST, PRESENT, CacheLayout, cache_names
from .files import part_paths
from .graph import Array

# Inputs that are rounded on one range for a whole call get another when they come one by one.
_MAX_CACHE_ERROR = 0.35


@attrs.frozen(slots=False)
class OnnxSession:
    loaded: ort.InferenceSession
    path: Path
    threads: int

    def __call__(self, inputs: Inputs) -> list[Tensor]:
        outputs = self.loaded.run(self.answers, runtime.input_arrays(self.loaded, inputs))
        return [torch.from_numpy(array) for array in outputs]

    @cached_property
    def answers(self) -> list[str]:
        """The names of the model's own outputs, without the cache."""
        names = [entry.name for entry in self.loaded.get_outputs()]
        return [name for name in names if not name.startswith(PRESENT)]

    @property
    def has_cache(self) -> bool:
        return len(self.answers) < len(self.loaded.get_outputs())

    def open_decoder(self, context: Any) -> Decode:
        if context is None:
            return _CachedDecoder(self.loaded, {}, prefix="")
        encoder, decoder = self._parts
        arrays = {name: as_float32(values).numpy(force=True) for name, values in context.items()}
        taken = {entry.name: arrays[entry.name] for entry in encoder.get_inputs()}
        names = [entry.name for entry in encoder.get_outputs()]
        arrays.update(zip(names, encoder.run(names, taken), strict=True))
        return _CachedDecoder(decoder, arrays, prefix=DECODER)

    @cached_property
    def _parts(self) -> list[ort.InferenceSession]:
        return [runtime.load(path, self.threads) for path in part_paths(self.path)]


class _CachedDecoder:
    """A `Decode`. `encoded` has the inputs that stay the same from token to token."""

    def __init__(
        self, session: ort.InferenceSession, encoded: dict[str, Array], prefix: str
    ) -> None:
        self._session = session
        names = [entry.name for entry in session.get_inputs()]
        self._fixed = {name: encoded[name] for name in names if name in encoded}
        self._mask_name = next((n for n in names if n == f"{prefix}attention_mask"), None)
        self._tokens_name = next(n for n in names if n not in (*encoded, self._mask_name))
        self._past_names = cache_names(PAST, len(session.get_outputs()) - 1)
        self._past: list[Array] = []

    def __call__(self, tokens: Sequence[int], position: int) -> Tensor:
        inputs = {**self._fixed, self._tokens_name: np.array([tokens], np.int64)}
        if self._mask_name:
            inputs[self._mask_name] = np.ones((1, position + len(tokens)), np.int64)
        if position:
            kept = (array[:, :, :position] for array in self._past)
            inputs.update(zip(self._past_names, kept, strict=True))
        logits, *self._past = self._session.run(None, inputs)
        return torch.from_numpy(logits[0, -1])


def check_cache(session: OnnxSession, cache: CacheLayout, example: Any) -> None:
    """Raise unless the last token gets from the cache the logits that it gets without."""
    sample = map_tensors(lambda x: x[:1], example)
    if cache.mask is not None:
        tensors(sample)[cache.mask].data = torch.ones_like(tensors(sample)[cache.mask])
    *earlier, last = tensors(sample)[cache.tokens][0].tolist()
    context = None
    if part_paths(session.path)[0].exists():
        context = {name: sample[name] for name in sample if not name.startswith(DECODER)}
    decode = session.open_decoder(context)
    decode(earlier, 0)
    error = output_error([decode([last], len(earlier))], [session(sample)[0][0, -1]])
    if error > _MAX_CACHE_ERROR:
        raise WrongOutputsError(f"logits from the cache differ from the others by {error:.0%}")
