"""Version 3: codes with a table for each grade of row and column, and the bundle."""

import json
import random
import zlib
from contextlib import suppress

import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import runner
from runner.compression.format import bundle, contexts, streams
from runner.compression.format.file import read_metadata
from runner.compression.format.streams import DamagedError, frame, unframe
from runner.errors import UserError
from tests.compression.format.test_file import SAMPLES, digest
from tests.compression.zoo import everywhere


def uneven_levels(rows, columns, spread, seed=0):
    """Laplace levels whose spread is a row's factor times a column's, and those spreads."""
    rng = np.random.default_rng(seed)
    spreads = spread * np.outer(rng.lognormal(size=rows), rng.lognormal(size=columns))
    return np.round(rng.laplace(scale=spreads)), spreads


def as_codes(levels, bits):
    center = 2 ** (bits - 1)
    return (levels.clip(1 - center, center - 1) + center).astype(np.uint8)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    rows=st.integers(1, 40),
    columns=st.integers(1, 40),
    bits=st.integers(2, 8),
    spread=st.sampled_from([0, 0.02, 0.3, 3, 300]),
)
def test_codes_come_back(rows, columns, bits, spread):
    codes = as_codes(uneven_levels(rows, columns, spread)[0], bits)
    decoded = contexts.decode(contexts.encode(codes, bits), bits, rows, columns)
    assert np.array_equal(decoded, codes)


def test_codes_come_back_across_chunks(monkeypatch):
    codes = as_codes(uneven_levels(50, 30, 1)[0], 8)
    whole = contexts.encode(codes, 8)
    monkeypatch.setattr(streams, "CHUNK", 64)
    assert contexts.encode(codes, 8) == whole
    assert np.array_equal(contexts.decode(whole, 8, 50, 30), codes)


@pytest.mark.parametrize("spread", [0.1, 1])
def test_codes_cost_little_more_than_to_one_who_knows_each_spread(spread):
    levels, spreads = uneven_levels(300, 400, spread)
    sizes = np.abs(levels)
    outside = np.exp(-(sizes + 0.5) / spreads)
    inside = np.exp(-np.maximum(sizes - 0.5, 0) / spreads)
    ideal = -np.log2((inside - outside) / np.where(sizes, 2, 1)).sum() / 8
    codes = as_codes(levels, 8)
    size = len(contexts.encode(codes, 8))
    assert size < 1.1 * ideal
    assert size < 0.85 * len(streams.encode(codes.ravel(), 8))


def damaged_copies(good, count=300):
    rng = random.Random(0)
    for trial in range(count):
        data = bytearray(good[: rng.randrange(1, len(good)) if trial % 4 == 0 else None])
        data[rng.randrange(min(len(data), rng.choice([80, len(good)])))] = rng.randrange(256)
        yield bytes(data)


def test_damaged_codes_are_refused_or_in_range():
    for data in damaged_copies(contexts.encode(as_codes(uneven_levels(20, 30, 1)[0], 4), 4)):
        # `decode_weight` turns the second into the first.
        with suppress(DamagedError, ValueError):
            assert contexts.decode(data, 4, 20, 30).max() < 16


TENSORS = {
    "scalar": torch.tensor(7),
    "empty": torch.zeros(0, 3),
    "floats": torch.tensor([[1.5, -0.0], [float("inf"), 1e-40]]).T,
    "short": torch.tensor([0.1, 3], dtype=torch.bfloat16),
    "flags": torch.tensor([True, False, True]),
}


def test_a_bundle_gives_its_tensors_back():
    body, tensors = bundle.decode(bundle.encode({"name": "ä"}, TENSORS))
    assert body == {"name": "ä"}
    torch.testing.assert_close(tensors, TENSORS, rtol=0, atol=0)


def test_a_damaged_bundle_never_crashes():
    refused = 0
    for data in damaged_copies(bundle.encode({}, TENSORS)):
        try:
            bundle.decode(data)
        except DamagedError:
            refused += 1
    assert refused > 150


@pytest.mark.parametrize(
    "index",
    [
        {"x": ["F32", 10**12]},
        {"x": ["F32", -2, -2]},
        {"x": ["F32", 0, 10**30]},
        {"x": ["F32", "4"]},
        {"x": ["object", 4]},
        {"x": ["F32", 3]},
        {"x": 4},
        [4],
    ],
)
def test_a_bundle_whose_index_does_not_fit_its_data_is_refused(index):
    _, *parts = unframe(bundle.encode({}, {"x": torch.ones(4)}))
    text = zlib.compress(json.dumps([{}, index]).encode())[2:-4]
    with pytest.raises(DamagedError):
        bundle.decode(frame(text, *parts))


def sample_model():
    """The float model of the sample file: graded codes, a plain stream, and a large tensor."""
    model = nn.ModuleDict({"graded": nn.Linear(64, 48), "plain": nn.Linear(4, 2)})
    model.update({"bn": nn.BatchNorm1d(3)})
    model.register_buffer("large", torch.zeros(bundle.MAX_TENSOR_BYTES + 1, dtype=torch.uint8))
    return model


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    model = sample_model()
    model.graded.weight.data = torch.from_numpy(uneven_levels(48, 64, 1)[0]).float()
    runner.compress(model, everywhere(quantize={"step": 0.3}))
    runner.save(model, tmp_path / "m.safetensors", metadata={"classes": ["ä"]})
    assert digest(runner.load(tmp_path / "m.safetensors", sample_model())) == digest(model)
    return tmp_path / "m.safetensors"


def test_only_the_version_and_large_tensors_lie_outside_the_bundle(path):
    with safetensors.safe_open(path, "pt") as file:
        assert set(file.keys()) == {".bundle", "large"}
        assert json.loads(file.metadata()["shrink_runner"])["format"] == 3
    assert read_metadata(path) == {"classes": ["ä"]}


def test_a_loaded_model_is_saved_to_the_same_bytes(path):
    again = path.with_name("again.safetensors")
    runner.save(runner.load(path, sample_model()), again, metadata=read_metadata(path))
    assert again.read_bytes() == path.read_bytes()


def test_a_flipped_bit_in_the_bundle_is_refused(path):
    data = bytearray(path.read_bytes())
    data[600] ^= 1
    path.write_bytes(data)
    with pytest.raises(UserError, match="checksum"):
        runner.load(path, sample_model())


def test_a_file_of_version_3_still_gives_the_weights_that_were_saved():
    assert (
        digest(runner.load(SAMPLES / "packed_v3.safetensors", sample_model())) == "370ffdbcde3efd4f"
    )
