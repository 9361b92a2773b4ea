import copy
import pickle

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import runner
from runner.compression.runtime.convert import kernel_report
from runner.compression.tensor.packed import PackedInput
from runner_plugins.kernels import int8
from tests.plugins.kernels.layers import (
    SEEDS,
    SIZES,
    VALUES,
    assert_matches,
    converted,
    inputs,
    quick,
    with_weight,
)

# Asked of torch and not of the kernel, so that a kernel which wrongly refuses to run fails here.
pytestmark = pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason="this torch was built without oneDNN"
)
STATIC = PackedInput(kind="static", scale=0.02, zero_point=131)
TRANSFORMS = st.sampled_from(
    [STATIC, PackedInput(kind="static", scale=0.001), PackedInput(kind="dynamic")]
)


@pytest.fixture(autouse=True)
def prefer_onednn(monkeypatch):
    """As on a CPU with AMX. test_int8_native.py tests the C code."""
    monkeypatch.setattr(int8, "_onednn_has_more_instructions", lambda: True)


def quantized(module, transform=STATIC, bits=8, sparsity=0.0, zero=None):
    zero_point = torch.tensor([[zero or 2 ** (bits - 1)]], dtype=torch.uint8)
    scale = torch.rand(len(module.weight), 1) / 2**bits
    parts = {"scale": scale, "zero_point": zero_point}
    return with_weight(module, transform, bits=bits, sparsity=sparsity, **parts)


def check(layer, x):
    with torch.no_grad():
        expected, y = layer(x), converted(layer, "int8")(x)
    largest = max(float(x.abs().max()) if x.numel() else 0, 3)
    if layer.input_transform.fixed.kind == "static":
        largest = 3
    assert_matches(y, expected, largest * layer.weight[0].numel())
    assert y.is_contiguous()


@quick(25)
@given(SEEDS, st.sampled_from([(), (0,), (1,), (2, 9)]), SIZES, SIZES, TRANSFORMS, VALUES)
def test_linear(seed, batch, columns, outputs, transform, values):
    torch.manual_seed(seed)
    layer = quantized(nn.Linear(columns, outputs), transform, 8 - seed % 3, seed % 2 / 2)
    check(layer, inputs((*batch, columns), values, strided=seed % 2))


@quick(25)
@given(
    SEEDS,
    st.sampled_from([(), (0,), (2,)]),
    st.sampled_from([(nn.Conv1d, 1), (nn.Conv2d, 2), (nn.Conv3d, 3)]),
    st.sampled_from([(3, 16, 1), (33, 5, 1), (6, 6, 6), (4, 6, 2)]),
    st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(0, 2), st.integers(1, 2)),
    st.sampled_from(["zeros", "zeros", "reflect"]),
    TRANSFORMS,
)
@example(0, (2,), (nn.Conv2d, 2), (3, 4, 1), ((2, 3), 1, "same", 1), "zeros", STATIC)
@example(0, (2,), (nn.Conv2d, 2), (3, 4, 1), ((1, 3), (2, 1), (0, 2), 1), "zeros", STATIC)
@example(0, (2,), (nn.Conv3d, 3), (6, 6, 6), (1, 1, 1, 2), "zeros", STATIC)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolution(seed, batch, kind, channels, geometry, mode, transform):
    torch.manual_seed(seed)
    (cls, spatial), (incoming, outgoing, groups) = kind, channels
    layer = quantized(cls(incoming, outgoing, *geometry, groups, padding_mode=mode), transform)
    check(layer, inputs((*batch, incoming, *(7, 5, 6)[:spatial]), strided=seed % 2))


@pytest.mark.parametrize("layer", [nn.Linear(256, 16), nn.Conv2d(256, 16, 1)], ids=str)
def test_the_largest_products_do_not_saturate(layer):
    layer = copy.deepcopy(layer)
    layer.weight.data.fill_(1)[::2] = -1
    x = torch.ones(4, *layer.weight.shape[1:])
    config = {"global_config": {"quantize": {"bits": 8, "activation_bits": 8}}}
    check(runner.compress(layer, config, [x]), x)


def test_an_asymmetric_weight_is_left_to_another_kernel():
    layer = runner.convert(quantized(nn.Conv2d(8, 8, 3, groups=2), zero=10), "cpu")
    assert "does not fit int8" in kernel_report(layer)[""].reason


@pytest.mark.parametrize("shape", [(1, 3, 5, 5), (1, 4, 2, 5), (4, 5)])
def test_a_wrong_image_raises(shape):
    with pytest.raises(ValueError, match=r"takes float32|smaller than the window"):
        converted(quantized(nn.Conv2d(4, 4, 3)), "int8")(torch.randn(shape))


def test_prepacked_weights_survive_pickling():
    fast, x = converted(quantized(nn.Conv1d(4, 6, 3)), "int8"), torch.randn(2, 4, 9)
    assert torch.equal(pickle.loads(pickle.dumps(fast))(x), fast(x))


@pytest.mark.parametrize(
    ("cls", "x"),
    [
        (nn.Conv1d, torch.ones(2, 9, 8).transpose(1, 2)),
        (nn.Conv2d, torch.ones(2, 5, 5, 8).movedim(-1, 1)),
        (nn.Conv2d, torch.ones(2, 5, 5, 8).transpose(1, 3)),
        (nn.Conv2d, torch.ones(5, 5, 8).movedim(-1, 0)),
        (nn.Conv3d, torch.ones(2, 4, 4, 4, 8).movedim(-1, 1)),
    ],
)
def test_outputs_are_laid_out_as_in_torch_so_that_views_work(cls, x):
    layer = quantized(cls(8, 4, 3))
    assert converted(layer, "int8")(x).stride() == layer(x).stride()


@pytest.mark.parametrize("transform", [STATIC, PackedInput(kind="dynamic")])
def test_nan_does_not_become_a_number(transform):
    with pytest.raises(ValueError, match="NaN"):
        converted(quantized(nn.Linear(2, 2), transform), "int8")(torch.tensor([1, torch.nan]))
