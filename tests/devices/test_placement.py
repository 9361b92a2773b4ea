"""The simulated GPU refuses what a real one does. With a real one, these tests hold it to that."""

import copy

import pytest
import torch
from torch import nn

MIXED = {
    "sum": lambda here, there: here + there,
    "product": lambda here, there: here @ there,
    "view": lambda here, there: here[0] * there.T[0],
    "list": lambda here, there: torch.cat([here, there]),
    "keyword": lambda here, there: nn.functional.linear(here, weight=there),
    "index": lambda here, there: here[there.long()],
    "into a scalar": lambda here, there: here.sum().add_(there.sum()),
}


@pytest.mark.parametrize("operation", MIXED)
def test_mixed_devices_are_refused(device, operation):
    here = torch.ones(2, 2)
    MIXED[operation](here, here.clone())
    with pytest.raises(RuntimeError, match=r"device|CPU"):
        MIXED[operation](here, here.to(device))


def test_scalars_indices_and_copies_may_come_from_the_cpu(device):
    x = torch.zeros(3, device=device).copy_(torch.arange(3.0))
    y = x[torch.tensor([2, 1])] * torch.tensor(2.0)
    assert y.device == device
    assert y.cpu().numpy().tolist() == [4, 2]


def test_numpy_is_refused(device):
    with pytest.raises(TypeError, match="numpy"):
        torch.ones(2).to(device).numpy()


def test_a_cpu_generator_is_refused(device):
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(2, device=device, generator=torch.Generator())


def test_only_mps_lacks_float64(device):
    x = torch.ones(2, device=device)
    for make in (x.double, lambda: torch.ones(2, dtype=torch.float64).to(device)):
        if device.type == "mps":
            with pytest.raises(TypeError, match="float64"):
                make()
        else:
            assert make().dtype == torch.float64


def test_modules_their_copies_and_their_gradients_have_a_device(device):
    layer = nn.Linear(2, 2).to(device)
    layer(torch.ones(2, device=device)).sum().backward()
    assert layer.weight.grad.device == copy.deepcopy(layer).weight.device == device
    assert layer.cpu().weight.is_cpu and layer.weight.grad.is_cpu


def test_the_cpu_seed_does_not_reach_the_gpu(device):
    def draw(seed):
        seed(0)
        return torch.rand(4, device=device).tolist()

    assert draw(torch.manual_seed) == draw(torch.manual_seed)
    assert draw(torch.default_generator.manual_seed) != draw(torch.default_generator.manual_seed)
