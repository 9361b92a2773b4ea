"""The entropy coder without its oracle: released bytes, damage, and the slow path's warning."""

import hashlib
import logging
from contextlib import suppress

import numpy as np
import pytest

from runner.compression.format import ans, ans_native, ans_python, masks, streams
from runner.compression.format.streams import DamagedError, frame, unframe


def noise(*shape):
    """Uniform in [0, 1), and the same under every NumPy."""
    data = hashlib.shake_128(repr(shape).encode()).digest(2 * int(np.prod(shape)))
    return np.frombuffer(data, "<u2").reshape(shape) / 2**16


def skewed_codes(count):
    return (noise(count) * noise(count, 1)[:, 0] * 200 + 3).astype(np.uint8)


def uneven_mask(rows, columns):
    return noise(rows, columns) < noise(rows, 1) * noise(1, columns)


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def damaged_copies(data):
    for place in range(len(data)):
        yield data[:place]
        for flipped in (1, 128, 255):
            yield data[:place] + bytes([data[place] ^ flipped]) + data[place + 1 :]


def test_more_than_a_chunk_gives_the_bytes_of_version_0_1(loops):
    symbols = skewed_codes(2**20 + 5)
    data = streams.encode(symbols, 8)
    assert (data[0], digest(data)) == (1, "754ab345e3dd1678")
    assert np.array_equal(streams.decode(data, 8, len(symbols)), symbols)
    mask = uneven_mask(1100, 1000)
    data = masks.encode(mask)
    assert (data[0], digest(data)) == (2, "517e06c08512c54c")
    assert np.array_equal(masks.decode(data, 1100, 1000), mask)


def test_a_damaged_stream_is_refused_or_gives_codes_in_range(loops):
    """The file's checksum finds the rest. Here nothing else may be raised, or touched."""
    data = streams.encode(skewed_codes(400) // 32, 4)
    assert data[0] == 1
    refused = 0
    for damaged in damaged_copies(data):
        try:
            symbols = streams.decode(damaged, 4, 400)
        except DamagedError:
            refused += 1
        else:
            assert len(symbols) == 400
            assert damaged[1] <= symbols.min() <= symbols.max() <= damaged[2] < 16
    assert refused > len(data)


def test_a_damaged_mask_is_refused_or_keeps_its_shape(loops):
    data = b"\2" + masks._encode_by_density(uneven_mask(20, 30))
    for damaged in damaged_copies(data):
        with suppress(DamagedError):
            assert masks.decode(damaged, 20, 30).shape == (20, 30)
    rows, columns, table, words = unframe(data[1:])
    for parts in [
        (rows, columns, table),
        (rows, columns, table, words, words),
        (rows, columns, table[:-1], words),
        (rows, columns, table, b"more" * 3 + words),
    ]:
        with pytest.raises(DamagedError):
            masks.decode(b"\2" + frame(*parts), 20, 30)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "wrong header"),
        (bytes([2, 0, 0, 9]), "wrong header"),
        (bytes([1, 0, 1, 9]), "wrong header"),
        (bytes([1, 1, 0, 9]), "wrong header"),
        (bytes([1, 0, 1, 0, 0]), "wrong header"),
        (bytes([1, 0, 1, 9, 9, 1, 2, 3]), "wrong end"),
        (bytes([1, 0, 1, 9, 9, 0, 0, 0, 0]), "wrong end"),
        (bytes([1, 0, 1, 9, 9, 255, 255, 255, 0]), "does not have"),
        (bytes([1, 0, 255, *[9] * 256, 255, 255, 255, 0]), "does not have"),
        (bytes([1, 0, 1, 9, 9, *[1] * 12]), "more than its codes"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[:8].hex(),
)
def test_each_kind_of_damage_is_named(loops, data, message):
    with pytest.raises(DamagedError, match=message):
        streams.decode(data, 8, 5)


@pytest.mark.parametrize(("symbols", "contexts"), [([2], [0]), ([0], [1]), ([0] * 3, [0] * 2)])
def test_an_index_outside_the_tables_never_reaches_c(symbols, contexts):
    encoder = ans.Encoder(ans.make_tables(np.ones((1, 2))))
    with pytest.raises((ValueError, IndexError)):
        encoder.push(np.array(symbols, np.uint8), np.array(contexts, np.uint8))


def test_without_the_library_only_much_work_warns_and_only_once(monkeypatch, caplog):
    monkeypatch.setattr(ans_native, "library", lambda: None)
    monkeypatch.setattr(ans_python, "_symbols_coded", 0)
    monkeypatch.setattr(ans_python, "_WARN_AFTER", 2500)
    monkeypatch.setattr(ans_python, "log", logging.getLogger("test"))
    data = streams.encode(skewed_codes(1000) // 32, 8)
    streams.decode(data, 8, 1000)
    assert not caplog.messages
    for _ in range(5):
        streams.decode(data, 8, 1000)
    (message,) = caplog.messages
    assert "Install gcc or clang" in message
