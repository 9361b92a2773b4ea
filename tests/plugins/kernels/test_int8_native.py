"""The C code for 8-bit inputs, against float64 products of what `apply_input` gives."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import runner
from runner.compression.runtime.convert import kernel_report
from runner.compression.tensor.activations import apply_input
from runner.compression.tensor.packed import PackedInput
from runner_plugins.kernels import native
from tests.compression.zoo import everywhere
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
from tests.plugins.kernels.memory import held_bytes, held_tensors

STATIC = PackedInput(kind="static", scale=0.02, zero_point=131)
POSITIVE = PackedInput(kind="static", scale=0.01)
DYNAMIC = PackedInput(kind="dynamic")
TOKEN = PackedInput(kind="token", zero_point=128)
WHOLE_BATCH = [STATIC, POSITIVE, DYNAMIC]
ANY_INPUT = st.sampled_from([*WHOLE_BATCH, TOKEN, PackedInput(kind="token")])
BATCHES = st.sampled_from([(), (0,), (1,), (2,), (3,), (1, 11), (19,)])
FORMATS = st.sampled_from([3, 4, 6, 8, "table"])
GROUPS = st.sampled_from([None, None, 16, 32, 48])


def quantized(module, transform, form, group=None, seed=1, **parts):
    """`form` is the bits of affine codes, or "table". The seed also chooses among their kinds."""
    rows, columns = module.weight.flatten(1).shape
    shape = (rows if seed % 5 else 1), math.ceil(columns / (group or columns))
    bits = 4 - seed % 2 if form == "table" else form
    scale = (torch.rand(shape) - 0.3) / 2 ** (8 if form == "table" else bits)
    parts |= {"scale": scale.half().float() if seed % 2 else scale, "group_size": group}
    if form == "table":
        parts["table"] = torch.randint(-128, 128, (1, 2**bits), dtype=torch.int8)
    elif seed % 3:
        parts["zero_point"] = torch.randint(2**bits, shape, dtype=torch.uint8)
    else:
        parts["zero_point"] = torch.tensor([[2 ** (bits - 1)]], dtype=torch.uint8)
    return with_weight(module, transform, bits=bits, sparsity=0.5 * (seed % 4 == 3), **parts)


def check(plain, x, transform, *args, column_scale=None):
    """Compress a copy of `plain`, and compare it in CPU mode with `plain` in float64."""
    layer = quantized(copy.deepcopy(plain), transform, *args, column_scale=column_scale)
    plain.weight.data = layer.weight.detach()
    rounded = apply_input(transform, x, column_scale).double()
    with torch.no_grad():
        y, expected = converted(layer, "int8")(x), plain.double()(rounded)
    largest = 255 * transform.scale
    if transform.kind != "static":
        largest = 2 * float(x.abs().max()) if x.numel() else 0
    weights = plain.weight.detach().abs().flatten(1).sum(dim=1).max()
    assert_matches(y, expected, largest * weights + 1)
    return y, expected


@pytest.mark.usefixtures("int8_backend")
class TestEveryBackend:
    @quick(20)
    @given(SEEDS, BATCHES, SIZES, SIZES, FORMATS, GROUPS, ANY_INPUT, VALUES)
    @example(6, (1,), 600, 70, 4, 32, TOKEN, "normal")
    @example(2, (11,), 600, 70, 4, 96, DYNAMIC, "normal")
    @example(2, (11,), 200, 70, "table", 32, TOKEN, "normal")
    @example(1, (11,), 200, 70, 8, 32, POSITIVE, "zeros")
    @example(6, (200,), 9, 17, 8, None, STATIC, "normal")
    def test_linear(self, seed, batch, columns, outputs, form, group, transform, values):
        torch.manual_seed(seed)
        layer = nn.Linear(columns, outputs, bias=seed % 7 > 0)
        x = inputs((*batch, columns), values, strided=seed % 4 == 0)
        smoothing = torch.rand(columns) + 0.5 if seed % 8 == 1 else None
        check(layer, x, transform, form, group, seed, column_scale=smoothing)

    @quick(15)
    @given(
        SEEDS,
        st.sampled_from([(), (0,), (1,), (3,)]),
        st.sampled_from([(1, 16), (3, 70), (33, 5), (16, 33)]),
        st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(0, 3), st.integers(1, 2)),
        st.sampled_from(["zeros", "zeros", "reflect"]),
        FORMATS,
        GROUPS,
        st.sampled_from(WHOLE_BATCH),
    )
    @example(1, (2,), (3, 4), ((2, 3), 1, "same", 1), "zeros", 8, None, STATIC)
    @example(2, (2,), (20, 4), ((1, 3), (2, 1), (0, 2), (1, 2)), "zeros", 4, 16, DYNAMIC)
    @example(5, (9,), (160, 3), (3, 1, 1, 1), "zeros", 8, None, STATIC)
    @pytest.mark.filterwarnings("ignore:Using padding='same'")
    def test_convolution(self, seed, batch, channels, geometry, mode, form, group, transform):
        torch.manual_seed(seed)
        cls, size = (nn.Conv2d, (7, 5)) if seed % 3 else (nn.Conv1d, (9,))
        x = inputs((*batch, channels[0], *size), strided=seed % 4 == 0)
        if seed % 2 and x.dim() == 4:
            x = x.contiguous(memory_format=torch.channels_last)
        check(cls(*channels, *geometry, padding_mode=mode), x, transform, form, group, seed)

    @pytest.mark.parametrize(("bits", "columns"), [(4, 64), (8, 2**16 + 512)])
    def test_the_largest_sums_are_exact(self, bits, columns):
        top = 2**bits - 1
        codes = torch.tensor([[top], [0]], dtype=torch.uint8)
        parts = {"scale": torch.ones(1, 2).t(), "zero_point": top - codes}
        transform = PackedInput(kind="static", zero_point=128)
        layer = nn.Linear(columns, 2, bias=False)
        layer = with_weight(layer, transform, bits=bits, codes=codes.repeat(1, columns), **parts)
        x = torch.tensor([[-128.0], [127], [-math.inf]]).repeat(3 if bits == 4 else 1, 1)
        y = converted(layer, "int8")(x.repeat(1, columns))
        assert torch.equal(y, x.clamp(min=-128) * torch.tensor([top, -top]) * columns)

    @pytest.mark.parametrize("own_zero_points", [False, True])
    def test_every_mix_of_extreme_codes_and_inputs_is_exact(self, own_zero_points):
        # Neighbouring columns are summed in different halves of a lane, so each mix repeats.
        mixes = torch.cartesian_prod(*[torch.tensor([0, 1])] * 8).repeat(1, 8)
        codes = 15 * mixes[::15]
        zero_point = codes[:, 7:8] if own_zero_points else torch.tensor([[8]])
        parts = {"codes": codes.byte(), "zero_point": zero_point.byte(), "scale": torch.ones(1, 1)}
        layer = nn.Linear(64, len(codes), bias=False)
        layer = with_weight(layer, PackedInput(kind="static"), bits=4, **parts)
        x = 255.0 * mixes
        assert torch.equal(converted(layer, "int8")(x), x @ (codes - zero_point).float().t())

    @pytest.mark.parametrize("transform", [STATIC, DYNAMIC, TOKEN], ids=lambda t: t.kind)
    def test_inputs_are_rounded_to_the_same_codes(self, transform):
        torch.manual_seed(0)
        codes = torch.eye(67, dtype=torch.uint8)
        layer = with_weight(nn.Linear(67, 67, bias=False), transform, bits=8, codes=codes)
        # Multiples of half a step, and so the ties, within a range that the first two fix.
        x = torch.randint(-250, 250, (9, 67)) * 0.01
        x[:, :2] = torch.tensor([-2.56, 2.54])
        x[-1] = 0
        fast = converted(layer, "int8")
        assert torch.equal(fast(x), apply_input(transform, x))
        for wrong in [math.nan] + [math.inf] * (transform.kind != "static"):
            x[3, 66] = wrong
            with pytest.raises(ValueError, match="NaN"):
                fast(x)


@pytest.fixture
def in_c(monkeypatch, built):
    monkeypatch.setenv(native.ISA_VARIABLE, native.isa())


@pytest.mark.usefixtures("in_c")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_runs_in_c_with_torchs_layout_and_survives_pickling(layout, calls):
    layer = quantized(nn.Conv2d(8, 4, 3), STATIC, 4)
    fast, x = converted(layer, "int8"), torch.randn(2, 8, 5, 5).contiguous(memory_format=layout)
    assert fast(x).stride() == layer(x).stride()
    assert calls == {"int8_convolution": 1}
    assert torch.equal(pickle.loads(pickle.dumps(fast))(x), fast(x))
    with pytest.raises(ValueError, match="smaller than the window"):
        fast(x[:, :, :2])


@pytest.mark.usefixtures("in_c")
@pytest.mark.parametrize(("transform", "kernel"), [(TOKEN, "int8"), (None, "weight_only")])
def test_a_kernel_follows_its_tensors_when_they_move(transform, kernel):
    fast = converted(quantized(nn.Linear(64, 32), transform, 4, 32), kernel)
    x = torch.randn(3, 64)
    expected = fast(x)
    twin = copy.deepcopy(fast)
    # As when the model is sent to another process. Its old memory is freed, and may be reused.
    for tensor in list(held_tensors(fast)):
        tensor.share_memory_().data.zero_()
    assert not fast(x).any()
    assert torch.equal(twin(x), expected)


@pytest.mark.usefixtures("in_c")
def test_a_head_with_8_bit_inputs_shares_the_codes_of_its_embedding(calls):
    model = nn.Sequential(nn.Embedding(2048, 64), nn.Linear(64, 2048, bias=False))
    model[1].weight = model[0].weight
    rule = {"group_size": 32, "grid": "signed", "activation_bits": 8, "dynamic": "token"}
    tokens = torch.arange(5)
    expected = runner.compress(model, everywhere(quantize=rule))(tokens)
    torch.testing.assert_close(runner.convert(model, "cpu")(tokens), expected, atol=1e-4, rtol=0)
    assert calls == {"lookup": 1, "int8_linear": 1}
    assert held_bytes(model) < 1.3 * 2048 * 64


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_without_the_c_library_onednn_runs_the_layer(monkeypatch):
    monkeypatch.setattr(native, "library", lambda: None)
    check(nn.Linear(20, 7), torch.randn(3, 20), STATIC, 8, None, 6)


@pytest.mark.parametrize(("form", "group"), [(2, None), (4, 8)])
def test_other_weights_are_left_to_the_float_kernel(form, group, built):
    layer = runner.convert(quantized(nn.Linear(32, 8), STATIC, form, group), "cpu")
    assert kernel_report(layer)[""].kernel == "weight_only"
