import copy

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import runner
from runner.compression.runtime.convert import kernel_report
from runner.compression.tensor.packed import PackedInput
from tests.plugins.kernels.layers import SEEDS, SIZES, VALUES, binarized, converted, inputs, quick

SIGN = PackedInput(kind="sign", pad_value=-1.0)
TRANSFORMS = st.builds(
    PackedInput,
    kind=st.sampled_from(["sign", "step"]),
    threshold=st.sampled_from([0.0, 0.5]),
    pad_value=st.sampled_from([-1.0, 0.0, 1.0]),
)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def batch_norm(cls, channels):
    """With rising, falling and constant channels, and ties on whole numbers."""
    norm = cls(channels)
    norm.weight.data = torch.randn(channels) * (torch.rand(channels) > 0.1)
    norm.bias.data = torch.randn(channels) * (torch.rand(channels) > 0.5)
    norm.running_mean = torch.randint(-3, 4, (channels,)).float()
    norm.running_var = torch.rand(channels) + 0.5
    return norm


def network(width=33, transform=SIGN, pool=(2,), pool_first=True):
    """Whole-number weights and inputs make the float first layer exact in any order of sums."""
    stem = nn.Conv2d(3, width, 3, padding=1)
    stem.weight.data, stem.bias.data = (20 * stem.weight).round(), (20 * stem.bias).round()
    middle = [nn.MaxPool2d(*pool), batch_norm(nn.BatchNorm2d, 70)]
    features = nn.Sequential(
        nn.Sequential(stem, batch_norm(nn.BatchNorm2d, width), nn.Hardtanh(inplace=True)),
        binarized(nn.Conv2d(width, 70, 3, padding=1), transform, 2.0 ** torch.randint(3, (70, 1))),
        *(middle if pool_first else middle[::-1]),
        binarized(nn.Conv2d(70, 17, 2, bias=False), transform),
        nn.Flatten(),
    ).eval()
    x = torch.randint(-2, 3, (3, 3, 11, 12)).float()
    return x, nn.Sequential(
        features,
        nn.Dropout(),
        binarized(nn.Linear(features(x).shape[1], 20), transform),
        batch_norm(nn.BatchNorm1d, 20),
        binarized(nn.Linear(20, 5), transform),
    ).eval()


@pytest.mark.usefixtures("backend")
class TestEveryBackend:
    @quick(15)
    @given(
        SEEDS, st.sampled_from([(), (0,), (1,), (2, 3), (67,)]), SIZES, SIZES, TRANSFORMS, VALUES
    )
    @example(0, (5,), 9000, 17, SIGN, "normal")
    @example(0, (67,), 240, 17, SIGN, "normal")
    def test_linear_is_exact(self, seed, batch, columns, outputs, transform, values):
        torch.manual_seed(seed)
        layer = binarized(nn.Linear(columns, outputs, bias=seed % 3 > 0), transform)
        x = inputs((*batch, columns), values, strided=seed % 2)
        assert torch.equal(converted(layer, "binary")(x), layer(x))

    def test_counters_do_not_overflow_when_every_bit_differs(self):
        layer = binarized(nn.Linear(20_000, 3, bias=False), SIGN)
        x = torch.cat([-layer.weight, layer.weight]).detach()
        y = converted(layer, "binary")(x)
        assert torch.equal(y, layer(x)) and (y.min(), y.max()) == (-20_000, 20_000)

    def test_special_values_have_the_sign_of_the_reference(self):
        layer = binarized(nn.Linear(7, 16), SIGN)
        x = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-45, -1e-45])
        assert torch.equal(converted(layer, "binary")(x), layer(x))

    @quick(20)
    @given(
        SEEDS,
        st.sampled_from([(), (0,), (1,), (3,)]),
        st.tuples(SIZES, SIZES, pairs(1, 3), pairs(1, 2), pairs(0, 2), pairs(1, 2)),
        TRANSFORMS,
        VALUES,
        st.sampled_from(["contiguous", "strided", "channels last"]),
    )
    @example(0, (2,), (256, 33, (2, 3), 1, "same", 1), SIGN, "normal", "contiguous")
    @pytest.mark.filterwarnings("ignore:Using padding='same'")
    def test_convolution_is_exact(self, seed, batch, geometry, transform, values, layout):
        torch.manual_seed(seed)
        scale = 2.0 ** torch.randint(-2, 3, (geometry[1], 1)) if seed % 2 else None
        layer = binarized(nn.Conv2d(*geometry), transform, scale)
        fast = converted(layer, "binary")
        for size in ((5, 7), (9, 6)):
            x = inputs((*batch, geometry[0], *size), values, layout == "strided")
            if layout == "channels last" and batch:
                x = x.contiguous(memory_format=torch.channels_last)
            y = fast(x)
            assert torch.equal(y, layer(x))
            assert y.is_contiguous() or layout == "channels last"

    @quick(6)
    @given(
        SEEDS, SIZES, TRANSFORMS, st.sampled_from([(2,), (3, 2, 1), (2, 1, 0, 2)]), st.booleans()
    )
    def test_fused_network_is_exact(self, seed, width, transform, pool, pool_first):
        torch.manual_seed(seed)
        x, model = network(width, transform, pool, pool_first)
        fast = runner.convert(copy.deepcopy(model), "cpu")
        assert torch.equal(fast(x), model(x))
        assert fast(x[:0]).shape == (0, 5)


def test_only_bits_pass_between_fused_layers(calls):
    x, model = network()
    runner.convert(model, "cpu")(x)
    assert calls == {"stem": 1, "binary": 4, "pool": 1, "flatten": 1}


def test_a_last_batch_norm_is_folded_in(calls, monkeypatch):
    torch.manual_seed(0)
    layer = binarized(nn.Conv2d(33, 20, 3), SIGN, torch.rand(20, 1))
    model, x = nn.Sequential(layer, batch_norm(nn.BatchNorm2d, 20)).eval(), torch.randn(2, 33, 6, 6)
    expected = model(x)
    monkeypatch.setattr(torch, "batch_norm", None)
    torch.testing.assert_close(runner.convert(model, "cpu")(x), expected, atol=1e-4, rtol=1e-5)


def test_fusion_follows_later_changes_to_the_model(built):
    torch.manual_seed(0)
    x, model = network()
    fast = runner.convert(copy.deepcopy(model), "cpu")
    before, seen = fast(x), []
    for each in (model, fast):
        each[3].running_mean += 4
        each[0][0][1].running_mean += 1
    assert torch.equal(fast(x), model(x)) and not torch.equal(fast(x), before)
    fast[3].register_forward_hook(lambda module, args, output: seen.append(output.shape))
    assert torch.equal(fast(x), model(x)) and seen == [(3, 20)]
    for each in (model, fast):
        each[0][0][1].train()
    assert torch.equal(fast(x), model(x))
    assert fast[0][0][1].num_batches_tracked == 1


def test_a_fused_network_refuses_another_image_size(built):
    x, model = network()
    with pytest.raises(ValueError, match="binary layer of 340 inputs got 68"):
        runner.convert(model, "cpu")(x[..., :6, :6])


@pytest.mark.parametrize("options", [{"groups": 2}, {"padding": 1, "padding_mode": "reflect"}])
def test_other_convolutions_say_why_they_have_no_kernel(options):
    layer = runner.convert(binarized(nn.Conv2d(4, 4, 3, **options), SIGN), "cpu")
    choice = kernel_report(layer)[""]
    assert choice.kernel is None and "one group and constant padding" in choice.reason
