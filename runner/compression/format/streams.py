"""Store arrays of small integers as bytes: bit-packed, or entropy-coded where that is smaller.

Readers are told how many symbols to expect, so no stream can expand beyond what was asked for.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from runner.compression.format import ans
from runner.compression.format.ans import DamagedError as DamagedError
from runner.compression.format.ans_python import Symbols, Tables
from runner.compression.tensor.packed import ceil_div

# The first byte of a stream.
_PACKED = 0
_CODED = 1
# Entropy coding is not tried on streams that pack into this many bytes.
_SHORT_STREAM = 16
# A multiple of 8. Working in chunks bounds the memory that wider copies take.
CHUNK = 2**20
# What each byte of a stored histogram stands for: exact in float64, so every machine agrees.
FREQUENCIES = np.array([0] + [(8 + byte % 8) << (byte // 8) for byte in range(255)], np.float64)


def frame(*parts: bytes) -> bytes:
    """Join parts, each after its length as a LEB128 number."""
    joined = bytearray()
    for part in parts:
        length = len(part)
        while length >= 128:
            joined.append(length & 127 | 128)
            length >>= 7
        joined.append(length)
        joined += part
    return bytes(joined)


def unframe(data: bytes) -> Iterator[bytes]:
    """Yield the parts that `frame` joined."""
    offset = 0
    while offset < len(data):
        length = 0
        for place, byte in enumerate(data[offset : offset + 9]):
            length |= (byte & 127) << (7 * place)
            offset += 1
            if byte < 128:
                break
        if offset + length > len(data):
            raise DamagedError("a part is longer than what holds it")
        yield data[offset : offset + length]
        offset += length


def _chunks(symbols: Symbols) -> list[Symbols]:
    """Split into views of at most `CHUNK` symbols. Writing to one writes to `symbols`."""
    return [symbols[start : start + CHUNK] for start in range(0, len(symbols), CHUNK)]


def row_blocks(rows: int, columns: int) -> list[slice]:
    """Split the rows of a matrix into blocks of about `CHUNK` entries."""
    step = max(1, CHUNK // columns)
    return [slice(start, start + step) for start in range(0, rows, step)]


def pack_bits(symbols: Symbols, bits: int) -> bytes:
    """Write `bits` bits a symbol, least significant first, with no padding until the end."""
    if bits == 8:
        return symbols.tobytes()
    pieces = []
    for chunk in _chunks(symbols):
        single_bits = np.unpackbits(chunk[:, None], axis=1, count=bits, bitorder="little")
        pieces.append(np.packbits(single_bits, bitorder="little").tobytes())
    return b"".join(pieces)


def unpack_bits(data: bytes, bits: int, count: int) -> Symbols:
    """Read the `count` symbols that `pack_bits` wrote."""
    if len(data) != ceil_div(count * bits, 8):
        raise DamagedError(f"{len(data)} bytes do not hold {count} codes of {bits} bits")
    source = np.frombuffer(data, np.uint8)
    symbols = np.empty(count, np.uint8)
    chunk_bytes = CHUNK * bits // 8
    for number, chunk in enumerate(_chunks(symbols)):
        start = number * chunk_bytes
        piece = source[start : start + chunk_bytes]
        single_bits = np.unpackbits(piece, count=len(chunk) * bits, bitorder="little")
        chunk[:] = np.packbits(single_bits.reshape(-1, bits), axis=1, bitorder="little")[:, 0]
    return symbols


def histogram(counts: NDArray[np.int64]) -> Symbols:
    """Return the byte whose entry of `FREQUENCIES` is nearest to each count's proportion."""
    scaled = counts * (FREQUENCIES[-1] / counts.max(initial=1))
    distances = np.abs(scaled[:, None] - FREQUENCIES)
    nearest: Symbols = distances.argmin(axis=1).astype(np.uint8)
    return nearest


def _tables(frequency_bytes: Symbols) -> Tables:
    """Return the coder's one table. The format ends it with a spare symbol that is never valid."""
    weights = np.append(FREQUENCIES[frequency_bytes], 0.0)
    with_spare = ans.make_tables(weights[None])
    return with_spare[:, :-1].copy()


def encode(symbols: Symbols, bits: int) -> bytes:
    """Write a flat array of symbols below `2**bits`, in the smaller of the two forms."""
    packed_size = ceil_div(len(symbols) * bits, 8)
    if packed_size > _SHORT_STREAM:
        coded = _entropy_code(symbols, bits)
        if len(coded) < packed_size:
            return bytes([_CODED]) + coded
    return bytes([_PACKED]) + pack_bits(symbols, bits)


def _entropy_code(symbols: Symbols, bits: int) -> bytes:
    """Write the first and last symbol in use, a frequency byte for each between, and ANS words."""
    chunks = _chunks(symbols)
    counts = np.sum([np.bincount(chunk, minlength=2**bits) for chunk in chunks], axis=0)
    used = np.flatnonzero(counts)
    first = int(used[0])
    last = int(used[-1])
    frequency_bytes = histogram(counts[first : last + 1])

    encoder = ans.Encoder(_tables(frequency_bytes))
    for chunk in reversed(chunks):
        encoder.push(chunk - first)
    return bytes([first, last]) + frequency_bytes.tobytes() + encoder.to_bytes()


def decode(data: bytes, bits: int, count: int) -> Symbols:
    """Read the `count` symbols that `encode` wrote."""
    if data.startswith(bytes([_PACKED])):
        return unpack_bits(data[1:], bits, count)
    if len(data) < 3 or data[0] != _CODED:
        raise DamagedError("a stream has a wrong header")
    first, last = data[1:3]
    words_start = 3 + max(last - first + 1, 0)
    frequency_bytes = np.frombuffer(data[3:words_start], np.uint8)
    if len(data) < words_start or last >> bits or not frequency_bytes.any():
        raise DamagedError("a stream has a wrong header")

    decoder = ans.Decoder(_tables(frequency_bytes), data[words_start:])
    symbols = np.empty(count, np.uint8)
    for chunk in _chunks(symbols):
        chunk[:] = decoder.pop(len(chunk)) + first
    decoder.finish()
    return symbols
