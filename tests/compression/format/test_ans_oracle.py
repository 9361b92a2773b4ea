"""Our coder writes the words that `constriction` writes, which format 1 was defined by.

Each test reads the header as docs/packed-file.md describes it, and lets the oracle code the rest.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.compression.format import ans, masks, streams

oracle = pytest.importorskip("constriction").stream
pytestmark = pytest.mark.usefixtures("loops")
quick = settings(derandomize=True, deadline=None, max_examples=60)
seeds = st.integers(0, 2**32)
chunk_sizes = st.sampled_from([64, 1000, 2**20])
# Each gives the weights of `size` symbols.
HISTOGRAMS = {
    "even": lambda rng, size: np.ones(size),
    "skewed": lambda rng, size: rng.random(size) ** 20,
    "single": lambda rng, size: np.eye(size)[rng.integers(size)],
    "nearly single": lambda rng, size: np.eye(size)[rng.integers(size)] + 0.002 / size,
    "with gaps": lambda rng, size: (np.arange(size) % 3 == 0) * rng.random(size),
}


def oracle_words(symbols, *model):
    coder = oracle.stack.AnsCoder()
    coder.encode_reverse(symbols.astype(np.int32), *model)
    return coder.get_compressed().astype("<u4").tobytes()


def oracle_stream(header, symbols):
    first, histogram = header[1], header[3:]
    weights = [(8 + (b - 1) % 8) << (b - 1) // 8 if b else 0 for b in histogram]
    model = oracle.model.Categorical(np.array([*weights, 0], np.float64), perfect=False)
    return header + oracle_words(symbols - first, model)


def check_stream(data, symbols, bits):
    if data[0] == 1:
        assert data == oracle_stream(data[: 4 + data[2] - data[1]], symbols)
    assert np.array_equal(streams.decode(data, bits, len(symbols)), symbols)


@pytest.mark.parametrize("kind", HISTOGRAMS)
@quick
@given(seeds, st.integers(1, 8), st.sampled_from([1, 2, 63, 64, 65, 1000, 3001]), chunk_sizes)
def test_streams_have_the_oracles_bytes(kind, seed, bits, count, chunk):
    rng = np.random.default_rng(seed)
    weights = HISTOGRAMS[kind](rng, 2**bits)
    symbols = rng.choice(2**bits, count, p=weights / weights.sum()).astype(np.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "CHUNK", chunk)
        check_stream(b"\1" + streams._entropy_code(symbols, bits), symbols, bits)


@quick
@given(seeds, st.sampled_from([1, 2, 3, 16, 255, 256]), st.sampled_from([2, 30, 256]))
def test_any_histogram_gives_the_oracles_table(seed, size, top):
    """Every symbol is coded, even those with a frequency of zero, which still have one slot."""
    rng = np.random.default_rng(seed)
    histogram = rng.integers(0, top, size).astype(np.uint8)
    histogram[rng.integers(size)] = top - 1
    symbols = rng.permutation(np.arange(3 * size) % size).astype(np.uint8)
    data = oracle_stream(bytes([1, 0, size - 1]) + histogram.tobytes(), symbols)
    assert np.array_equal(streams.decode(data, 8, len(symbols)), symbols)
    encoder = ans.Encoder(streams._tables(histogram))
    encoder.push(symbols)
    assert encoder.to_bytes() == data[3 + size :]


def test_every_chance_byte_gives_the_oracles_table():
    chance_bytes = np.arange(256, dtype=np.uint8)
    contexts = chance_bytes.repeat(4)
    kept = np.tile(np.array([0, 1, 1, 0], np.uint8), 256)
    words = oracle_words(kept, oracle.model.Bernoulli(perfect=False), (contexts / 255) ** 2)
    tables = masks._coder_tables(chance_bytes)
    encoder = ans.Encoder(tables)
    encoder.push(kept, contexts)
    assert encoder.to_bytes() == words
    assert np.array_equal(ans.Decoder(tables, words).pop(len(kept), contexts), kept)


@pytest.mark.parametrize("form", [0, 1, 2])
@settings(quick, max_examples=15)
@given(seeds, st.integers(20, 30), st.integers(20, 30), chunk_sizes)
def test_masks_have_the_oracles_bytes(form, seed, height, width, chunk):
    rng = np.random.default_rng(seed)
    rows, columns = 8 * height, 8 * width
    mask = [
        (rng.random((rows, width)) < 0.3).repeat(8, axis=1),
        (rng.random((height, columns)) < 0.3).repeat(8, axis=0),
        rng.random((rows, columns)) < np.outer(rng.random(rows), rng.random(columns)) ** 2,
    ][form]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "CHUNK", chunk)
        data = masks.encode(mask)
        assert np.array_equal(masks.decode(data, rows, columns), mask)
    assert data[0] == form
    if form < 2:
        assert data[1] == 1
        check_stream(data[1:], np.packbits(mask.T if form else mask, None, "little"), 8)
        return
    row_data, column_data, table, words = streams.unframe(data[1:])
    row_levels = streams.decode(row_data, 3, rows)
    column_levels = streams.decode(column_data, 3, columns)
    chances = (np.frombuffer(table, np.uint8).reshape(8, 8) / 255) ** 2
    chances = chances[row_levels][:, column_levels].ravel()
    assert words == oracle_words(mask.ravel(), oracle.model.Bernoulli(perfect=False), chances)
