"""The entropy coder of packed files: asymmetric numeral systems (ANS; Duda, 2013).

docs/packed-file.md specifies its bytes. It is a stack: what is pushed last is popped first.

A *table* gives each symbol a range of the 2**24 slots, as wide as the symbol is likely: symbol `s`
has the slots from `table[s]` up to `table[s + 1]`. `tables` is a uint32 [tables, symbols + 1], with
at most 256 tables and 256 symbols. `contexts` names the table of each symbol; None means the first.
"""

import numpy as np
from numpy.typing import NDArray

from runner.compression.format import ans_native, ans_python
from runner.compression.format.ans_python import PRECISION, WORD_BITS, Symbols, Tables, Words


class DamagedError(Exception):
    """Stored bytes do not follow the format."""


def make_tables(weights: NDArray[np.float64]) -> Tables:
    """Share the slots out in proportion to each row of `weights`, and at least one to a symbol.

    These roundings are part of the format. Each NumPy call rounds once, so every machine agrees.
    """
    table_count, symbol_count = weights.shape
    running_sums = np.cumsum(weights, axis=1)
    scales = (2**PRECISION - symbol_count) / running_sums[:, -1:]
    shares = np.floor(running_sums[:, :-1] * scales)

    tables = np.zeros((table_count, symbol_count + 1), np.uint32)
    tables[:, 1:-1] = shares + np.arange(1, symbol_count)
    tables[:, -1] = 2**PRECISION
    return tables


class Encoder:
    """Collects runs of symbols. Push the runs in the reverse of the order they will be read in."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._loop = ans_native.encode if ans_native.library() else ans_python.encode
        self._state = 0
        self._words: list[Words] = []

    def push(self, symbols: Symbols, contexts: Symbols | None = None) -> None:
        """Put a flat run of symbols in front of those pushed so far."""
        self._state, words = self._loop(self._tables, contexts, symbols, self._state)
        self._words.append(words)

    def to_bytes(self) -> bytes:
        """Return the words and then the state, which takes only as many words as it needs."""
        words = b"".join(words.astype("<u4").tobytes() for words in self._words)
        state_words = (self._state.bit_length() + WORD_BITS - 1) // WORD_BITS
        return words + self._state.to_bytes(4 * state_words, "little")


class Decoder:
    """Reads what an `Encoder` wrote. Raises `DamagedError` on bytes that none can have written."""

    def __init__(self, tables: Tables, data: bytes) -> None:
        if len(data) % 4 or data.endswith(bytes(4)):
            raise DamagedError("its entropy-coded words have a wrong end")
        self._tables = tables
        self._loop = ans_native.decode if ans_native.library() else ans_python.decode
        self._state = int.from_bytes(data[-8:], "little")
        self._words = np.frombuffer(data, "<u4")[:-2].astype(np.uint32, copy=False)

    def pop(self, count: int, contexts: Symbols | None = None) -> Symbols:
        """Return the next `count` symbols."""
        symbols = np.empty(count, np.uint8)
        self._state, words_left = self._loop(
            self._tables, contexts, symbols, self._state, self._words
        )
        if words_left < 0:
            raise DamagedError("a stream holds a code that its header does not have")
        self._words = self._words[:words_left]
        return symbols

    def finish(self) -> None:
        """Check that every symbol has been read."""
        if self._state or len(self._words):
            raise DamagedError("a stream holds more than its codes")
