import pytest
import torch
from torch import nn

from runner.errors import UserError
from runner_plugins.models.binary_cnn import binary_cnn
from runner_plugins.models.cnn import CNN
from runner_plugins.models.mlp import MLP
from runner_plugins.models.resnet import ResNet18


def narrow_resnet(input_shape, num_outputs):
    return ResNet18(input_shape, num_outputs, width=4)


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("shape", [(1, 8, 8), (28, 28), (3, 33, 90), (1, 2, 2)])
@pytest.mark.parametrize("build", [MLP, CNN, binary_cnn, narrow_resnet])
def test_models_are_sized_from_the_data_and_every_weight_learns(build, shape):
    torch.manual_seed(0)
    model, x = build(shape, 7), torch.randn(3, *shape)
    logits = model(x)
    assert logits.shape == model.eval()(x).shape == (3, 7)
    logits.square().sum().backward()
    assert all(p.grad.any() and p.is_contiguous() for p in model.parameters())


def test_training_layout_does_not_change_the_result():
    model, x = CNN((3, 12, 12), 5).eval(), torch.randn(2, 3, 12, 12)
    expected = model(x)
    model.training = True  # the batch norms stay in evaluation mode
    torch.testing.assert_close(model(x), expected)


def test_mlp_learns_targets_in_the_millions():
    torch.manual_seed(0)
    x = torch.randn(64, 2)
    y, model = 3e6 + 5e5 * x[:, :1], MLP((2,), 1, [16], target_scale=[[3e6, 5e5]])
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    assert nn.functional.mse_loss(model(x), y) < 0.02 * y.var()


def test_sizes():
    assert parameters(MLP((1, 28, 28), 10)) == 785 * 300 + 301 * 100 + 101 * 10
    assert 90_000 < parameters(CNN((1, 28, 28), 10)) < 110_000
    assert parameters(CNN((3, 224, 224), 10)) < 200_000
    state = CNN((1, 8, 8), 10).state_dict().values()
    assert sum(t.numel() for t in state if t.dim() < 2) < 0.005 * sum(t.numel() for t in state)


def test_resnet_has_torchvisions_keys_and_size():
    model = ResNet18((3, 224, 224), 1000)
    state = model.state_dict()
    assert (parameters(model), len(state)) == (11_689_512, 122)
    assert state["layer2.0.downsample.0.weight"].shape == (128, 64, 1, 1)
    assert state["layer4.1.bn2.running_var"].shape == (512,)
    assert state["fc.weight"].shape == (1000, 512)


def test_a_deeper_model_keeps_the_names_and_shapes_of_earlier_layers():
    for small, large, name in [
        (MLP((9,), 2, [5]), MLP((9,), 2, [5, 5]), "fc1.weight"),
        (CNN((1, 8, 8), 2, [4]), CNN((1, 8, 8), 2, [4, 8]), "conv1.weight"),
    ]:
        for key in (name, "head.weight"):
            assert small.state_dict()[key].shape == large.state_dict()[key].shape


def test_inputs_of_binary_layers_have_both_signs():
    torch.manual_seed(0)
    model, shares = binary_cnn((1, 28, 28), 10), []
    for layer in [m for m in model if isinstance(m, nn.Conv2d | nn.Linear)][1:-1]:
        layer.register_forward_pre_hook(lambda _, x: shares.append((x[0] < 0).float().mean()))
    model(torch.randn(8, 1, 28, 28))
    assert len(shares) == 3 and all(0.4 < share < 0.6 for share in shares)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: CNN((13,), 2), "Use model=mlp"),
        (lambda: ResNet18((32, 32, 3), 2), "channels last"),
        (lambda: binary_cnn((1, 8, 8), 2, channels=[]), "model.channels: is empty"),
        (lambda: CNN((1, 8, 8), 2, hidden=0), "model.hidden: 0 is out of range"),
        (lambda: MLP((4,), 2, hidden=64), "model.hidden: 64 is not a list"),
        (lambda: MLP((4,), 2, hidden=[4.5]), "4.5 is not a whole number"),
    ],
)
def test_wrong_data_or_arguments_are_refused(build, message):
    with pytest.raises(UserError, match=message):
        build()
