import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.compression.format import masks, streams

quick = settings(derandomize=True, deadline=None, max_examples=60)


def entropy_bytes(symbols):
    counts = np.unique(symbols, return_counts=True)[1]
    return -(counts * np.log2(counts / counts.sum())).sum() / 8


@quick
@given(st.integers(1, 8), st.lists(st.integers(0, 255), max_size=40))
def test_packed_bits_are_one_little_endian_number(bits, values):
    symbols = np.array([value % 2**bits for value in values], np.uint8)
    number = sum(int(symbol) << bits * place for place, symbol in enumerate(symbols))
    expected = number.to_bytes(-(-len(values) * bits // 8), "little")
    assert streams.pack_bits(symbols, bits) == expected
    assert np.array_equal(streams.unpack_bits(expected, bits, len(values)), symbols)


@quick
@given(
    st.integers(1, 8), st.integers(0, 3000), st.sampled_from([0, 0.3, 3, 1000]), st.integers(0, 255)
)
def test_a_stream_round_trips_near_its_entropy_and_never_grows(bits, count, spread, centre):
    noise = np.random.default_rng(count).normal(centre, spread, count)
    symbols = (noise.round().astype(np.int64) % 2**bits).astype(np.uint8)
    data = streams.encode(symbols, bits)
    assert np.array_equal(streams.decode(data, bits, count), symbols)
    assert len(data) <= 1 + -(-count * bits // 8)
    assert len(data) <= 1.01 * entropy_bytes(symbols) + 2**bits + 17


def test_chunks_join_without_a_seam(monkeypatch):
    rng = np.random.default_rng(0)
    cases = [rng.integers(0, top, 1001).astype(np.uint8) for top in (2, 8)]
    mask = rng.random((50, 90)) < np.outer(rng.random(50), rng.random(90)) ** 2
    whole = [streams.encode(symbols, 3) for symbols in cases], masks.encode(mask)
    monkeypatch.setattr(streams, "CHUNK", 64)
    assert whole == ([streams.encode(symbols, 3) for symbols in cases], masks.encode(mask))
    for symbols, data in zip(cases, whole[0], strict=True):
        assert np.array_equal(streams.decode(data, 3, 1001), symbols)
    assert np.array_equal(masks.decode(whole[1], 50, 90), mask)


@quick
@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([0, 0.02, 0.5, 1]), st.booleans())
def test_masks_round_trip(rows, columns, density, uneven):
    rng = np.random.default_rng(rows)
    mask = rng.random((rows, columns)) < density * (rng.random((rows, 1)) ** 4 if uneven else 1)
    assert np.array_equal(masks.decode(masks.encode(mask), rows, columns), mask)


@pytest.mark.parametrize("unit", [(1, 1), (1, 4), (4, 1), (1, 400), (400, 1)])
def test_a_mask_costs_about_the_entropy_of_its_units(unit):
    units = np.random.default_rng(0).random((400 // unit[0], 400 // unit[1])) < 0.2
    mask = units.repeat(unit[0], axis=0).repeat(unit[1], axis=1)
    data = masks.encode(mask)
    assert np.array_equal(masks.decode(data, 400, 400), mask)
    assert len(data) <= 1.01 * entropy_bytes(units) + 300
