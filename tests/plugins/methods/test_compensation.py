import pytest
import torch
from torch import nn

import runner
from runner.compression.attached.weights import attached_weights, compressed_weights
from runner.compression.calibration import Calibrator
from runner.compression.lifecycle import attach
from runner.compression.recipe.plan import make_plan
from tests.compression.zoo import everywhere, linear, normal

GPTQ = everywhere(quantize={"bits": 3, "algorithm": "gptq"})
WEIGHT, X = normal(4, 150), normal(400, 150, seed=1) @ normal(150, 150, seed=2)


def optimal_brain_surgeon(order, settle):
    """In float64, inverting what is left of the Hessian for every column."""
    hessian, weight = (X.T @ X).double(), WEIGHT.double()
    hessian += 0.01 * hessian.diag().mean() * torch.eye(len(hessian))
    for done, column in enumerate(order):
        inverse = hessian[order[done:]][:, order[done:]].inverse()
        error = weight[:, column] - settle(column, weight[:, column])
        weight[:, order[done:]] -= error[:, None] * inverse[0] / inverse[0, 0]
    return weight.float()


def compressed(config):
    return next(compressed_weights(runner.compress(linear(WEIGHT), config, X.split(100)))).packed


def test_gptq_equals_a_plain_reference():
    packed = compressed(GPTQ)
    scale, order = packed.scale[:, 0], X.norm(dim=0).argsort(descending=True).tolist()
    expected = optimal_brain_surgeon(order, lambda _, w: (w / scale).round().clamp(-4, 3) * scale)
    torch.testing.assert_close(packed.dequantize(), expected)


def test_sparsegpt_equals_a_plain_reference_and_beats_magnitude():
    packed = compressed(everywhere(prune={"algorithm": "sparsegpt"}))
    expected = optimal_brain_surgeon(list(range(150)), lambda c, w: w * packed.mask[:, c])
    torch.testing.assert_close(packed.dequantize(), expected, atol=1e-3, rtol=0)
    plain = compressed(everywhere(prune={}))
    assert packed.mask.sum() == plain.mask.sum()
    assert ((packed.matrix() - WEIGHT) @ X.T).norm() < ((plain.matrix() - WEIGHT) @ X.T).norm()


@pytest.mark.parametrize(
    "conv",
    [
        nn.Conv1d(4, 6, 5, stride=2, padding=2, padding_mode="reflect", bias=False),
        nn.Conv2d(4, 6, (3, 2), padding="same", dilation=2, groups=2, bias=False),
        nn.Conv2d(4, 8, 3, padding=1, groups=4, bias=False),
        nn.Conv3d(4, 6, 2, stride=(1, 2, 1), bias=False),
    ],
)
def test_a_convolutions_hessian_gives_the_energy_of_its_outputs(conv):
    x = normal(3, 4, *[7] * len(conv.kernel_size)).cumsum(-1)
    attach(conv, make_plan(conv, runner.OptimizationConfig.from_dict(GPTQ), has_calibration=True))
    calibration, weights = Calibrator(conv, [x[:2], x[2]], None), attached_weights(conv)
    calibration.first_pass(weights, weights)
    rows = conv.weight.flatten(1).unflatten(0, (conv.groups, -1))
    energy = (rows @ calibration.pop_stats(weights[0]).hessian * rows).sum(dim=2).flatten()
    torch.testing.assert_close(energy, conv(x).transpose(0, 1).flatten(1).square().sum(dim=1))


def test_gptq_treats_each_group_of_a_convolution_as_a_layer():
    x = normal(50, 6, 1) + normal(50, 1, 1, seed=1) * torch.tensor([1, 2, 3, -1, 2, -3])[:, None]
    conv = nn.Conv1d(6, 40, 1, groups=2, bias=False)
    conv.weight.data = normal(40, 3, 1)
    parts = zip(conv.weight[..., 0].chunk(2), x[..., 0].chunk(2, dim=1), strict=True)
    expected = torch.cat([runner.compress(linear(w), GPTQ, [part]).weight for w, part in parts])
    assert torch.equal(runner.compress(conv, GPTQ, [x]).weight[..., 0], expected)
