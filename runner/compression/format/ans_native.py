"""Call the loops of ans.c. The two functions take and return what those of ans_python.py do."""

import ctypes
import logging
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from runner.compression.format.ans_python import Symbols, Tables, Words

log = logging.getLogger(__name__)


@cache
def library() -> ctypes.CDLL | None:
    """Return the library that setup.py built, or None. Calls to it release the GIL."""
    spec = find_spec(f"{__package__}._ans")
    if spec is None or spec.origin is None:
        return None
    try:
        opened = ctypes.CDLL(spec.origin)
    except OSError as error:
        log.warning("The C entropy coder can't be loaded: %s", error)
        return None

    uint8s = np.ctypeslib.ndpointer(np.uint8, flags="C_CONTIGUOUS")
    uint32s = np.ctypeslib.ndpointer(np.uint32, flags="C_CONTIGUOUS")
    size = ctypes.c_int64
    contexts = ctypes.c_char_p  # bytes, or None
    state = ctypes.POINTER(ctypes.c_uint64)
    encode_types: list[Any] = [uint32s, size, contexts, uint8s, size, state, uint32s]
    decode_types: list[Any] = [uint32s, size, size, contexts, uint8s, size, state, uint32s, size]
    opened.shrink_ans_encode.argtypes = encode_types
    opened.shrink_ans_encode.restype = size
    opened.shrink_ans_decode.argtypes = decode_types
    opened.shrink_ans_decode.restype = size
    return opened


def _checked_contexts(contexts: Symbols | None, tables: Tables, count: int) -> bytes | None:
    """Return the contexts as bytes. C indexes with them, so they are checked here."""
    if contexts is None:
        return None
    if len(contexts) != count or contexts.max(initial=0) >= len(tables):
        raise ValueError("Each symbol needs a context, and each context a table.")
    return contexts.tobytes()


def encode(
    tables: Tables, contexts: Symbols | None, symbols: Symbols, state: int
) -> tuple[int, Words]:
    """Push `symbols`, last first. Return the new state, and the words that left it."""
    opened = library()
    assert opened is not None
    count = len(symbols)
    width = tables.shape[1]
    if int(symbols.max(initial=0)) >= width - 1:
        raise ValueError("A symbol is not in its table.")
    context_bytes = _checked_contexts(contexts, tables, count)
    stored_state = ctypes.c_uint64(state)
    words = np.empty(count, np.uint32)
    written = opened.shrink_ans_encode(
        tables, width, context_bytes, symbols, count, stored_state, words
    )
    return stored_state.value, words[:written].copy()


def decode(
    tables: Tables, contexts: Symbols | None, symbols: Symbols, state: int, words: Words
) -> tuple[int, int]:
    """Fill `symbols`. Return the new state and the number of words left, or -1 for damage."""
    opened = library()
    assert opened is not None
    count = len(symbols)
    context_bytes = _checked_contexts(contexts, tables, count)
    stored_state = ctypes.c_uint64(state)
    words_left = opened.shrink_ans_decode(
        tables, *tables.shape, context_bytes, symbols, count, stored_state, words, len(words)
    )
    return stored_state.value, words_left
