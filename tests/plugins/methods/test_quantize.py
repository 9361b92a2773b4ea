import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import runner
from runner.compression.attached.weights import compressed_weights
from runner.compression.lifecycle import set_step
from runner.compression.tensor.activations import apply_input
from runner.errors import UserError
from tests.compression.zoo import everywhere, for_training, linear, normal


def quantized(weight, batches=None, **options):
    layer = runner.compress(linear(weight), everywhere(quantize=options), batches)
    return next(compressed_weights(layer))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.integers(2, 8),
    st.integers(1, 20),
    st.none() | st.integers(1, 24),
    st.booleans(),
    st.sampled_from([1e-20, 1e-4, 1, 1e8]),
)
def test_the_error_is_at_most_half_a_step_of_each_group(bits, width, group, symmetric, size):
    weight = normal(3, width) * size
    weight[1], weight[2] = 0, weight[2].abs()
    result = quantized(weight, bits=bits, group_size=group, symmetric=symmetric).module.weight
    for old, new in zip(
        weight.split(group or width, 1), result.split(group or width, 1), strict=True
    ):
        low, high = old.amin(1).clamp(max=0), old.amax(1).clamp(min=0)
        span = 2 * old.abs().amax(1) if symmetric else high - low
        step = span / (2**bits - 1 - symmetric)
        # Scales are float16, which moves the ends of the range by up to a thousandth.
        assert ((old - new).abs().amax(1) <= step / 2 + span / 1000).all()
        assert all(len(row.unique()) <= 2**bits for row in new)


def test_ties_round_to_even():
    weight = torch.tensor([[7, 0.5, 1.5, 2.5, -0.5, -3.5]])
    assert quantized(weight, bits=4).module.weight.tolist() == [[7, 0, 2, 2, 0, -4]]


def test_one_scale_for_the_tensor():
    assert len(quantized(normal(9, 30), bits=3, per_channel=False).module.weight.unique()) <= 8


@pytest.mark.parametrize("symmetric", [True, False])
def test_the_error_minimising_range_beats_minmax(symmetric):
    weight = normal(8, 200)
    plain, best = (
        (quantized(weight, bits=3, symmetric=symmetric, range=rule).module.weight - weight).norm(
            dim=1
        )
        for rule in ("minmax", "mse")
    )
    assert (best <= plain).all()
    assert best.sum() < 0.9 * plain.sum()


def test_static_inputs_agree_with_torch():
    batches = [torch.tensor([[-1.0, 0.3]]), torch.tensor([[0.2, 4.1]])]
    result, x = quantized(torch.eye(2), batches, activation_bits=8), normal(50, 2) * 3
    assert (result.input.scale, result.input.zero_point) == (pytest.approx(0.02), 50)
    expected = torch.fake_quantize_per_tensor_affine(x, result.input.scale, 50, 0, 255)
    torch.testing.assert_close(result.module(x), expected @ result.module.weight.T)
    assert torch.equal(result.module(input=x), result.module(x))


def test_dynamic_inputs_agree_with_onnx():
    from onnx.reference.ops.op_dynamic_quantize_linear import DynamicQuantizeLinear

    packed = quantized(torch.eye(2), activation_bits=8, dynamic=True).input
    for x in (normal(9, 2), normal(9, 2).abs(), torch.zeros(1, 2)):
        codes, scale, zero_point = DynamicQuantizeLinear.eval(x.numpy())
        expected = (codes.astype(np.float32) - zero_point) * scale
        np.testing.assert_allclose(apply_input(packed, x), expected, rtol=1e-6)
    assert apply_input(packed, torch.empty(0, 2)).shape == (0, 2)


def test_input_ranges_follow_their_rule():
    def top(batches, rule):
        return (
            255
            * quantized(torch.eye(1), batches, activation_bits=8, activation_range=rule).input.scale
        )

    batches = [torch.tensor([[2.0]]), torch.tensor([[4.0]])]
    assert (top(batches, "minmax"), top(batches, "moving_average")) == pytest.approx((4, 3))
    outlier = torch.cat([normal(500_000, 1).abs(), torch.tensor([[100.0]])])
    assert 4 < top([outlier], "mse") < 80


@pytest.mark.parametrize("alive", [0, 20, 64])
def test_gptq_with_dead_inputs_and_ten_samples_keeps_sane_weights(alive):
    weight, x = normal(8, 64), normal(10, 64, seed=1) * (torch.arange(64) < alive)
    result = quantized(weight, [x], bits=4, group_size=16, algorithm="gptq").module.weight
    assert (result - weight).norm() < 0.2 * weight.norm()


def test_milestones_switch_each_phase_in_turn():
    stones = {"observe": 0.2, "quantize": 0.4, "freeze_ranges": 0.6, "freeze_batch_norm": 0.8}
    config = everywhere(quantize={"bits": 2, "activation_bits": 8, "milestones": stones})
    model = for_training(nn.Sequential(linear(normal(3, 9)), nn.BatchNorm1d(3)), config)
    phases = []
    for step in range(5):
        set_step(model.train(), step, 5)
        before = {key: value.clone() for key, value in model.state_dict().items()}
        model(normal(8, 9) * (step + 1))
        changed = {key for key, value in model.state_dict().items() if not value.equal(before[key])}
        rounded = len(model[0].weight[0].unique()) <= 4
        phases.append(("0.input_transform.bounds" in changed, rounded, "1.running_mean" in changed))
    assert phases == [(0, 0, 1), (1, 0, 1), (1, 1, 1), (0, 1, 1), (0, 1, 0)]


@pytest.mark.parametrize(("rule", "growth"), [("minmax", 2), ("mse", 2), ("moving_average", 1.01)])
def test_weight_ranges_follow_training(rule, growth):
    layer = for_training(linear(normal(1, 50)), everywhere(quantize={"range": rule}))
    before = layer.weight.abs().max()
    next(layer.parameters()).data *= 2
    set_step(layer, 1, 10)
    assert (layer.weight.abs().max() / before).item() == pytest.approx(growth, rel=0.01)


def test_learned_scales_get_the_gradient_of_torchs_lsq():
    layer = for_training(
        linear(normal(4, 30)), everywhere(quantize={"bits": 3, "learn_scale": True})
    )
    weight, gain = layer.parameters()
    gain.data -= 0.7
    scale = (layer.weight.amax(1) / 3).detach().requires_grad_()
    reference = weight.detach().clone().requires_grad_()
    # Beyond half a step outside the range, and within a whole one, only we pass the gradient.
    steps = (reference / scale[:, None]).detach()
    probe = normal(4, 30, seed=1) * ((steps + 0.5).abs() - 4.25).abs().gt(0.3)
    (layer.weight * probe).sum().backward()
    expected = torch._fake_quantize_learnable_per_channel_affine(
        reference, scale, torch.zeros(4), 0, -4, 3
    )
    (expected * probe).sum().backward()
    torch.testing.assert_close(weight.grad, reference.grad)
    torch.testing.assert_close(gain.grad[:, 0], scale.grad * scale, rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [{"dynamic": True}, {"group_size": 4, "per_channel": False}, {"milestones": {"observe": 0.5}}],
)
def test_settings_that_contradict_each_other_are_refused(options):
    with pytest.raises(UserError, match=next(iter(options))):
        runner.ModuleOptimizationConfig(quantize=options)


def test_each_token_gets_its_own_scale_and_a_convolution_one_range():
    model = nn.Sequential(nn.Conv1d(3, 3, 1), nn.Linear(8, 4))
    rule = {"quantize": {"activation_bits": 8, "dynamic": "token"}}
    runner.compress(model, {"global_config": rule})
    assert [weight.input.kind for weight in compressed_weights(model)] == ["dynamic", "token"]
    x = torch.randn(2, 8) * torch.tensor([[1.0], [1000.0]])
    torch.testing.assert_close(model[1](x)[:1], model[1](x[:1]))
