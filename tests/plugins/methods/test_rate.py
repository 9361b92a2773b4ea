"""Grids with any step, rounding with a price on each bit, and the penalty in fine-tuning."""

import copy

import pytest
import torch
from torch import nn

import runner
from runner.compression.attached.weights import compressed_weights
from runner.compression.format.file import stored_bytes
from runner.compression.lifecycle import attach, calibrate, finalize, set_step
from runner.compression.recipe.plan import make_plan
from runner.errors import UserError
from runner_plugins.methods import feedback, rate


def correlated_inputs(count, columns, seed):
    """Inputs near a few directions, and of very different sizes."""
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(12, columns, generator=generator)
    sizes = torch.logspace(-2, 0, columns)
    generator.manual_seed(seed)
    noise = 0.3 * torch.randn(count, columns, generator=generator)
    return (torch.randn(count, 12, generator=generator) @ mixing + noise) * sizes


def layer(rows=96, columns=150):
    torch.manual_seed(0)
    linear = nn.Linear(columns, rows, bias=False)
    nn.init.normal_(linear.weight)
    return nn.Sequential(linear)


def compressed(model, inputs, prune=None, **settings):
    rule = {"quantize": settings, "prune": prune}
    return runner.compress(copy.deepcopy(model), {"global_config": rule}, [inputs])


def packed_of(model):
    [weight] = compressed_weights(model)
    return weight.packed


def bits_and_error(**settings):
    """Bits a weight in the file, and the outputs' relative squared error on new inputs."""
    model = layer()
    small = compressed(model, correlated_inputs(2000, 150, seed=1), **settings)
    new = correlated_inputs(2000, 150, seed=2)
    with torch.no_grad():
        error = (small(new) - model(new)).square().mean() / model(new).square().mean()
    return 8 * stored_bytes(packed_of(small)) / model[0].weight.numel(), float(error)


@pytest.mark.parametrize(("step", "bits"), [(0.05, 8), (0.5, 5), (3, 2)])
def test_a_step_is_a_multiple_of_the_root_mean_square_and_takes_the_fewest_bits(step, bits):
    model = layer()
    weight = model[0].weight.detach()
    packed = packed_of(runner.compress(copy.deepcopy(model), rule(step=step)))
    size = float(packed.scale)
    assert size == pytest.approx(step * float(weight.square().mean().sqrt()), rel=1e-3)
    assert torch.equal(packed.matrix(), (weight / size).round() * size)
    assert packed.bits == bits


def rule(**settings):
    return {"global_config": {"quantize": settings}}


def test_a_row_with_an_outlier_gets_a_wider_step_and_is_not_clipped():
    model = layer()
    model[0].weight.data[5, 7] = 60.0
    packed = packed_of(runner.compress(model, rule(step=0.1)))
    assert float(packed.matrix()[5, 7]) == pytest.approx(60, rel=0.01)
    assert (packed.scale[:, 0] > packed.scale.min()).nonzero().tolist() == [[5]]


@pytest.mark.parametrize(("bits", "step"), [(2, 1.6), (3, 0.7)])
def test_it_takes_fewer_bits_than_gptq_for_less_error(bits, step):
    our_bits, our_error = bits_and_error(algorithm="rate", step=step)
    gptq_bits, gptq_error = bits_and_error(algorithm="gptq", bits=bits)
    assert our_bits < gptq_bits
    assert our_error < gptq_error


def test_a_weight_can_cost_half_a_bit():
    bits, error = bits_and_error(algorithm="rate", step=3.5)
    assert bits < 0.5
    assert error < bits_and_error(step=3.5)[1] / 5


def test_the_price_buys_more_than_a_wider_step_does():
    bits, error = bits_and_error(algorithm="rate", step=0.5, bit_price=0.1)
    free_bits, free_error = bits_and_error(algorithm="rate", step=0.6, bit_price=0)
    assert bits < free_bits and error < free_error


def test_the_columns_are_rounded_as_by_gptq_in_its_textbook_form(monkeypatch):
    monkeypatch.setattr(rate, "_DIRECTION_WEIGHT", 0.0)
    inputs = correlated_inputs(500, 150, seed=1)
    hessian = (inputs.T @ inputs)[None]
    levels = 4 * layer()[0].weight.detach()
    memo = {}
    ours = rate.round_levels(
        levels.clone(), hessian, step=0.25, bit_price=0, max_level=127, mask=None, memo=memo
    )

    order = memo["feedback.order"]
    damped = hessian[0].double()[order][:, order] / feedback._typical_energy(hessian)
    damped.diagonal().mul_(1.001).add_(feedback.DAMPING)
    expected = levels.double()[:, order]
    for column in range(150):
        inverse = torch.linalg.inv(damped[column:, column:])
        error = expected[:, column] - expected[:, column].round()
        expected[:, column:] -= error[:, None] * inverse[0] / inverse[0, 0]
    # A near tie may fall the other way in float32, and change the rest of its row.
    assert (ours[:, order] == expected.round()).all(dim=1).float().mean() > 0.95


@pytest.mark.parametrize("price", [0, 0.1])
def test_a_dead_input_loses_its_weights_only_if_bits_have_a_price(price):
    inputs = correlated_inputs(300, 150, seed=1)
    inputs[:, 140:] = 0
    model = layer()
    weight = compressed(model, inputs, algorithm="rate", step=0.1, bit_price=price)[0].weight
    expected = model[0].weight[:, 140:] * (price == 0)
    torch.testing.assert_close(weight[:, 140:], expected, rtol=0, atol=0.06)


def test_zero_inputs_or_weights_give_finite_weights():
    silent = compressed(layer(), torch.zeros(4, 150), algorithm="rate", step=1)
    assert silent[0].weight.isfinite().all()
    empty = layer()
    nn.init.zeros_(empty[0].weight)
    assert not compressed(empty, torch.randn(4, 150), algorithm="rate", step=1)[0].weight.any()


def test_a_grouped_convolution_gains_over_plain_rounding():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 16, 3, groups=2))
    images = torch.randn(64, 8, 1, 1) + 0.1 * torch.randn(64, 8, 6, 6)
    with torch.no_grad():
        ours, plain = (
            (compressed(model, images, algorithm=name, step=0.5)(images) - model(images)).norm()
            for name in ("rate", "round")
        )
    assert ours < 0.6 * plain


def test_kept_weights_make_up_for_pruned_places():
    inputs = correlated_inputs(500, 150, seed=1)
    small = compressed(layer(), inputs, {"sparsity": 0.5}, algorithm="rate", step=0.5)
    packed = packed_of(small)
    assert int(packed.mask.sum()) == 96 * 75
    assert not small[0].weight[~packed.mask].any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "rate"}, "need a step"),
        ({"penalty": 0.1}, "need a step"),
        ({"step": 0}, "step"),
        ({"step": 1e39}, "below 1000"),
        ({"step": 1, "bit_price": 1}, "is for algorithm: rate"),
        ({"step": 1, "learn_scale": True}, "sets the scales itself"),
        ({"step": 1, "symmetric": False}, "sets the scales itself"),
        ({"step": 1, "group_size": 32}, "sets the scales itself"),
    ],
)
def test_settings_that_do_not_fit_a_step_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        runner.OptimizationConfig.from_dict(rule(**settings))


def finetuned(penalty, loss_scale=1.0):
    """Bytes and error after training a layer toward its own float outputs."""
    model, teacher = layer(32), layer(32)
    config = runner.OptimizationConfig.from_dict(rule(step=0.25, penalty=penalty))
    attach(model, make_plan(model, config, has_calibration=False))
    calibrate(model, None, training=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03, eps=1e-20)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    for step in range(200):
        set_step(model, step, 200)
        inputs = correlated_inputs(64, 150, seed=step)
        loss = (model(inputs) - teacher(inputs).detach()).square().mean()
        optimizer.zero_grad()
        (loss * loss_scale).backward()
        optimizer.step()
        schedule.step()
    finalize(model)
    return packed_of(model), float(loss.detach() / teacher(inputs).detach().square().mean())


def test_the_penalty_trades_error_for_bytes_at_any_scale_of_the_loss():
    plain, _ = finetuned(0)
    small, error = finetuned(0.1)
    assert stored_bytes(small) < 0.8 * stored_bytes(plain)
    assert error < 0.01
    scaled, _ = finetuned(0.1, loss_scale=2.0**16)
    assert torch.equal(scaled.codes, small.codes)
