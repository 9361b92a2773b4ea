"""The loops of ans.c in Python, for an install without a compiler. They give the same bytes."""

import logging
from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

log = logging.getLogger(__name__)
Symbols = NDArray[np.uint8]
Tables = NDArray[np.uint32]
Words = NDArray[np.uint32]
PRECISION = 24
WORD_BITS = 32
# This many symbols take a few seconds.
_WARN_AFTER = 10_000_000
_symbols_coded = 0


def _warn_once_if_slow(count: int) -> None:
    """Count over all calls, because a large file may be made of many small streams."""
    global _symbols_coded
    if _symbols_coded <= _WARN_AFTER < _symbols_coded + count:
        log.warning(
            "The C entropy coder is not built, so large packed files are slow to save and load. "
            "Install gcc or clang, then reinstall shrink-runner with pip's --no-cache-dir."
        )
    _symbols_coded += count


def encode(
    tables: Tables, contexts: Symbols | None, symbols: Symbols, state: int
) -> tuple[int, Words]:
    """Push `symbols`, last first. Return the new state, and the words that left it."""
    _warn_once_if_slow(len(symbols))
    if contexts is None:
        contexts = np.zeros(len(symbols), np.uint8)
    starts = tables[contexts, symbols]
    sizes = np.diff(tables)[contexts, symbols]

    full_shift = 64 - PRECISION
    word_mask = 2**WORD_BITS - 1
    words = []
    for start, size in zip(starts[::-1].tolist(), sizes[::-1].tolist(), strict=True):
        if state >> full_shift >= size:
            words.append(state & word_mask)
            state >>= WORD_BITS
        state = (state // size << PRECISION) + state % size + start
    return state, np.array(words, np.uint32)


def decode(
    tables: Tables, contexts: Symbols | None, symbols: Symbols, state: int, words: Words
) -> tuple[int, int]:
    """Fill `symbols`, taking words from the end of `words`.

    Return the new state and the number of words left, which is -1 if a slot belongs to no symbol.
    """
    _warn_once_if_slow(len(symbols))
    if contexts is None:
        contexts = np.zeros(len(symbols), np.uint8)
    starts = tables[:, :-1].tolist()
    sizes = np.diff(tables).tolist()
    ends = tables[:, 1:].tolist()
    symbol_count = tables.shape[1] - 1
    # A symbol takes one word at most.
    out_of_reach = max(0, len(words) - len(symbols))
    stack = words[out_of_reach:].tolist()

    slot_mask = 2**PRECISION - 1
    refill_below = 2**WORD_BITS
    found = []
    for table in contexts.tobytes():
        slot = state & slot_mask
        symbol = bisect_right(ends[table], slot)
        if symbol == symbol_count:
            return state, -1
        found.append(symbol)
        state = (state >> PRECISION) * sizes[table][symbol] + slot - starts[table][symbol]
        if state < refill_below and stack:
            state = state << WORD_BITS | stack.pop()
    symbols[:] = found
    return state, out_of_reach + len(stack)
