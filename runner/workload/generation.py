"""What a model that writes text declares, so that any runtime can generate with it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakKeyDictionary

import attrs
from torch import Tensor, nn

from runner.compression.tensor.calls import Decode, Inputs, OpenDecoder


@attrs.frozen(kw_only=True, eq=False)
class Prompt:
    """What one text is generated from.

    Attributes:
        context: an encoder's inputs, as a batch of 1. None for a causal model.
        tokens: what the decoder starts with.
        length: the tokens, or frames of sound, that have to be read before the first new token.
    """

    context: Inputs | None
    tokens: list[int]
    length: int


@attrs.frozen(kw_only=True)
class Written:
    """`tokens` counts the new ones. `is_cut` is true if the limit ended the text."""

    text: str
    tokens: int
    is_cut: bool


class Generation(ABC):
    """How one model generates. It must hold no reference to the model.

    Attributes:
        exports_cache: exported graphs should take and return the cache of keys and values.
    """

    exports_cache: bool

    @abstractmethod
    def prompt(self, text: str, *, chat: bool) -> Prompt:
        """Tokenize a user's text; with `chat`, as a message to the model."""

    @abstractmethod
    def prompts(self, inputs: Inputs) -> list[Prompt]:
        """Make a prompt of each sample in a batch, without its padding."""

    @abstractmethod
    def write(self, open_decoder: OpenDecoder, prompt: Prompt, max_tokens: int) -> Written:
        """Generate greedily."""

    @abstractmethod
    def in_torch(self, model: nn.Module, context: Inputs | None) -> Decode:
        """Decode with the model itself, and its cache."""

    @abstractmethod
    def without_cache(
        self, run: Callable[[Inputs], list[Tensor]], takes_mask: bool, context: Inputs | None
    ) -> Decode:
        """Decode with a file that has to be given all tokens at each step."""


_served: WeakKeyDictionary[nn.Module, OpenDecoder] = WeakKeyDictionary()


@contextmanager
def decoding_with(model: nn.Module, open_decoder: OpenDecoder | None) -> Iterator[None]:
    """Let a file generate in the model's place, for the length of the block."""
    if open_decoder is not None:
        _served[model] = open_decoder
    try:
        yield
    finally:
        _served.pop(model, None)


def decoder_of(model: nn.Module, generation: Generation) -> OpenDecoder:
    """Return the model's own decoder, unless a file stands in for it."""
    return _served.get(model) or partial(generation.in_torch, model)
