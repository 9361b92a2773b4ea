import pytest
import torch
from torch import nn
from torch.nn import functional

import runner
from runner.compression.lifecycle import set_step
from runner.errors import UserError
from tests.compression.zoo import everywhere, for_training, linear, mlp, normal

X = torch.tensor([[-2.0, -0.5, -0.0, 0.25, 0.75, 1.5]])
SIGNS = [-1, -1, 1, 1, 1, 1]
SWISH = 5 * (2 - 5 * X * torch.tanh(5 * X / 2)) / (1 + torch.cosh(5 * X))


def through(values, function, **options):
    """The values and gradients of a binarized input."""
    layer = for_training(
        linear(torch.ones(1, 6)), everywhere(binarize={"inputs": function, **options})
    )
    set_step(layer, 9, 10)
    x = values.clone().requires_grad_()
    (result := layer.input_transform(x)).sum().backward()
    return result[0].tolist(), x.grad[0].tolist()


@pytest.mark.parametrize(
    ("function", "values", "gradients"),
    [
        ("sign", SIGNS, [0, 1, 1, 1, 1, 0]),
        ("approx_sign", SIGNS, [0, 1, 2, 1.5, 0.5, 0]),
        ("swish_sign", SIGNS, (SWISH * (X.abs() <= 1))[0].tolist()),
        ("progressive_sign", SIGNS, [0, 1, 1, 1, 1, 0]),
        ("heaviside", [0, 0, 0, 1, 1, 1], [0, 1, 1, 1, 1, 0]),
        ("dorefa", [0, 0, 0, 0, 1, 1], [0, 0, 1, 1, 1, 0]),
    ],
)
def test_values_and_gradients_follow_the_papers(function, values, gradients):
    assert through(X, function) == (values, pytest.approx(gradients, abs=1e-5))


@pytest.mark.parametrize(("limit", "gradients"), [(None, [1] * 6), (0.6, [0, 1, 1, 1, 0, 0])])
def test_gradient_cancellation(limit, gradients):
    assert through(X, "sign", cancel_gradient=limit)[1] == gradients
    layer = for_training(linear(X), everywhere(binarize={"cancel_gradient": limit}))
    layer.weight.sum().backward()
    assert next(layer.parameters()).grad[0].tolist() == gradients


def test_the_progressive_sign_hardens_and_is_always_hard_in_evaluation():
    layer = for_training(linear(X), everywhere(binarize={"weights": "progressive_sign"}))
    seen = []
    for step in (0, 3, 6):
        set_step(layer, step, 8)
        seen.append(layer.train().weight[0, 3].item())
        assert layer.eval().weight[0].tolist() == SIGNS
    assert seen == [0.25, 0.625, 1]


def test_scales_are_mean_magnitudes():
    weight = torch.tensor([[1.0, -3.0], [0.0, -1.0]])

    def binarized(**options):
        return runner.compress(linear(weight), everywhere(binarize=options)).weight.tolist()

    assert binarized() == [[1, -1], [1, -1]]
    assert binarized(channel_scale=True) == [[2, -2], [0.5, -0.5]]
    assert binarized(weights="dorefa") == [[1.25, -1.25], [1.25, -1.25]]
    assert binarized(weights="heaviside") == [[1, 0], [0, 0]]


@pytest.mark.parametrize(
    ("options", "pad"), [({}, -1), ({"pad_value": 0}, 0), ({"pad_value": 1}, 1)]
)
def test_binary_inputs_are_padded_with_minus_one_by_default(options, pad):
    conv, x = nn.Conv2d(4, 6, 3, 2, (2, 1), dilation=2, groups=2), normal(2, 4, 7, 7)
    padded = functional.pad(x.sign(), (1, 1, 2, 2), value=pad)
    expected = functional.conv2d(padded, conv.weight.sign(), conv.bias, 2, 0, 2, 2)
    torch.testing.assert_close(runner.compress(conv, everywhere(binarize=options))(x), expected)


def test_float_inputs_keep_their_zero_padding():
    conv, x = nn.Conv1d(2, 3, 3, padding=1), normal(2, 2, 5)
    expected = functional.conv1d(x, conv.weight.sign(), conv.bias, padding=1)
    assert torch.equal(runner.compress(conv, everywhere(binarize={"inputs": None}))(x), expected)


def test_a_sign_after_a_relu_is_pointed_out(caplog):
    runner.compress(mlp(), everywhere(binarize={}), [normal(8, 16)])
    assert caplog.text.count("after a ReLU") == 1


def test_indices_cannot_be_binarized():
    with pytest.raises(UserError, match="can't be binarized"):
        runner.compress(
            nn.Embedding(3, 3), {"module_type_configs": {"Embedding": {"binarize": {}}}}
        )


@pytest.mark.parametrize("function", ["sign", "heaviside", "dorefa"])
@pytest.mark.parametrize("state", ["training", "evaluation", "frozen"])
def test_an_input_on_the_edge_of_the_range_has_a_gradient(function, state):
    rule = everywhere(binarize={"inputs": function})
    layer = linear(torch.ones(1, 4))
    layer = runner.compress(layer, rule) if state == "frozen" else for_training(layer, rule)
    low = 0.0 if (function, state) == ("dorefa", "training") else -1.0
    x = torch.tensor([[low - 0.01, low, 1.0, 1.01]], requires_grad=True)
    layer.train(state == "training")(x).sum().backward()
    assert x.grad[0].tolist() == [0, 1, 1, 0]
