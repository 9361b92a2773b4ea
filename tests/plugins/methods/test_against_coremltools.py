"""coremltools as an independent reference for rounding, masks and k-means."""

import pytest
import torch

import runner
from tests.compression.zoo import everywhere, linear, normal

pytestmark = pytest.mark.optional
WEIGHT = normal(32, 128)


@pytest.fixture(scope="module")
def coreml():
    return pytest.importorskip("coremltools.optimize.torch")


def ours(**methods):
    return runner.compress(linear(WEIGHT), everywhere(**methods)).weight.detach()


def theirs(optimizer, config, **settings):
    model = torch.nn.Sequential(linear(WEIGHT))
    return optimizer(model, config.from_dict({"global_config": settings}))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
def test_rounding(coreml, bits, symmetric):
    expected = (
        theirs(
            coreml.quantization.PostTrainingQuantizer,
            coreml.quantization.PostTrainingQuantizerConfig,
            weight_dtype=f"int{bits}",
            quantization_scheme="symmetric" if symmetric else "affine",
            granularity="per_block",
            block_size=32,
        )
        .compress()[0]
        .weight
    )
    result = ours(quantize={"bits": bits, "symmetric": symmetric, "group_size": 32})
    step = 2 * WEIGHT.abs().max() / 2**bits
    # Our scales are float16, which tips a few roundings the other way.
    assert ((result - expected).abs() < step / 10).float().mean() > 0.98
    assert (result - WEIGHT).norm() < 1.01 * (expected - WEIGHT).norm()


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {}),
        ({"pattern": "block", "block": [4, 1]}, {"block_size": 4}),
        ({"pattern": "n_m"}, {"n_m_ratio": (2, 4)}),
    ],
)
def test_masks(coreml, options, settings):
    pruning = coreml.pruning
    pruner = theirs(pruning.MagnitudePruner, pruning.MagnitudePrunerConfig, **settings)
    model = pruner.prepare()
    pruner.step()
    assert torch.equal(ours(prune=options), pruner.finalize(model)[0].weight)


@pytest.mark.parametrize("bits", [1, 2, 4, 6, 8])
def test_kmeans_error(coreml, bits):
    expected = (
        theirs(
            coreml.palettization.PostTrainingPalettizer,
            coreml.palettization.PostTrainingPalettizerConfig,
            n_bits=bits,
        )
        .compress()[0]
        .weight
    )
    assert (ours(palettize={"bits": bits}) - WEIGHT).norm() < 1.03 * (expected - WEIGHT).norm()
