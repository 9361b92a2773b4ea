"""Arrays of small integers as bytes: bit-packed, or entropy-coded where that is smaller.

Readers are told how many symbols to expect, so no stream can expand beyond what was asked for.
"""

from collections.abc import Iterator
from typing import Any

import constriction
import numpy as np
from numpy.typing import NDArray

Symbols = NDArray[np.uint8]
_PACKED, _CODED = 0, 1
# A multiple of 8. Working in chunks bounds the memory that wider copies take.
CHUNK = 2**20
# What each byte of a stored histogram stands for: exact in float64, so every machine agrees.
_FREQUENCIES = np.array([0] + [(8 + byte % 8) << (byte // 8) for byte in range(255)], np.float64)
stream: Any = constriction.stream


class DamagedError(Exception):
    """Stored bytes do not follow the format."""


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
    at = 0
    while at < len(data):
        length = 0
        for place, byte in enumerate(data[at : at + 9]):
            length |= (byte & 127) << 7 * place
            at += 1
            if byte < 128:
                break
        if at + length > len(data):
            raise DamagedError("a part is longer than what holds it")
        yield data[at : at + length]
        at += length


def _chunks(symbols: Symbols) -> list[Symbols]:
    return [symbols[start : start + CHUNK] for start in range(0, len(symbols), CHUNK)]


def pack_bits(symbols: Symbols, bits: int) -> bytes:
    """`bits` bits a symbol, least significant first, with no padding until the end."""
    if bits == 8:
        return symbols.tobytes()
    return b"".join(
        np.packbits(
            np.unpackbits(chunk[:, None], axis=1, count=bits, bitorder="little"), bitorder="little"
        ).tobytes()
        for chunk in _chunks(symbols)
    )


def unpack_bits(data: bytes, bits: int, count: int) -> Symbols:
    if len(data) != -(-count * bits // 8):
        raise DamagedError(f"{len(data)} bytes do not hold {count} codes of {bits} bits")
    source = np.frombuffer(data, np.uint8)
    symbols = np.empty(count, np.uint8)
    for number, chunk in enumerate(_chunks(symbols)):
        piece = source[number * CHUNK * bits // 8 :][: CHUNK * bits // 8]
        flat = np.unpackbits(piece, count=len(chunk) * bits, bitorder="little")
        chunk[:] = np.packbits(flat.reshape(-1, bits), axis=1, bitorder="little")[:, 0]
    return symbols


def _model(histogram: Symbols) -> Any:
    # One spare symbol: the coder needs at least two.
    return stream.model.Categorical(np.append(_FREQUENCIES[histogram], 0.0), perfect=False)


def encode(symbols: Symbols, bits: int) -> bytes:
    """A flat array of symbols below `2**bits`, in the smaller of the two forms."""
    packed_size = -(-len(symbols) * bits // 8)
    if packed_size > 16:
        counts = np.sum([np.bincount(c, minlength=2**bits) for c in _chunks(symbols)], axis=0)
        first, last = np.flatnonzero(counts)[[0, -1]].tolist()
        counts = counts[first : last + 1]
        scaled = counts * (_FREQUENCIES[-1] / counts.max())
        histogram = np.abs(scaled[:, None] - _FREQUENCIES).argmin(axis=1).astype(np.uint8)
        coder, model = stream.stack.AnsCoder(), _model(histogram)
        for chunk in reversed(_chunks(symbols)):
            coder.encode_reverse(chunk.astype(np.int32) - first, model)
        coded: bytes = bytes([first, last]) + histogram.tobytes() + words(coder)
        if len(coded) < packed_size:
            return bytes([_CODED]) + coded
    return bytes([_PACKED]) + pack_bits(symbols, bits)


def decode(data: bytes, bits: int, count: int) -> Symbols:
    if data[0] == _PACKED:
        return unpack_bits(data[1:], bits, count)
    form, first, last = data[:3]
    histogram = np.frombuffer(data, np.uint8, max(last - first + 1, 0), offset=3)
    if form != _CODED or last >> bits or not histogram.any():
        raise DamagedError("a stream has a wrong header")
    coder, model = ans_decoder(data[3 + len(histogram) :]), _model(histogram)
    symbols = np.empty(count, np.uint8)
    for chunk in _chunks(symbols):
        chunk[:] = coder.decode(model, len(chunk)) + first
    if not coder.is_empty():
        raise DamagedError("a stream holds more than its codes")
    return symbols


def words(coder: Any) -> bytes:
    data: bytes = coder.get_compressed().astype("<u4").tobytes()
    return data


def ans_decoder(data: bytes) -> Any:
    return stream.stack.AnsCoder(np.frombuffer(data, "<u4").astype(np.uint32))
