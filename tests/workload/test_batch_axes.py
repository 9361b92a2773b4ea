import pytest
import torch
from torch import nn

from runner.workload.batch_axes import find_batch_axes
from tests.project.shapes import Graph, Levels, Streaming, TimeFirst, noise


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def attention(x, mask):
    return (x @ x.mT + mask).softmax(2) @ x


CASES = {
    "a state": (Streaming, (noise(5, 6, 4), noise(2, 5, 8)), (0, 1)),
    "as many layers as samples": (Streaming, (noise(2, 2, 4), noise(2, 2, 8)), (0, 1)),
    "one sample": (Streaming, (noise(1, 6, 4), noise(2, 1, 8)), (0, 1)),
    "time first": (TimeFirst, noise(6, 5, 4), (1,)),
    "time first, with an output for each step": (lambda: nn.GRU(4, 4), noise(5, 5, 4), (1,)),
    "steps flattened": (
        lambda: Function(lambda x: x.cumsum(0).flatten(0, 1)),
        noise(6, 5, 4),
        (1,),
    ),
    "a list": (Levels, ([noise(5, 4), noise(5, 4, seed=1)], torch.tensor(2.0)), (0, 0, None)),
    "a shared mask": (
        lambda: Function(attention),
        (noise(5, 5, 4), torch.full((5, 5), -torch.inf).triu(1)),
        (0, None),
    ),
    "random outputs": (lambda: Function(lambda x: x + torch.randn_like(x)), noise(5, 4), (0,)),
    "a loss too": (lambda: Function(lambda x: (x.sum(), x * 2, x @ x.T)), noise(5, 4), (0,)),
    "an answer for each sample": (lambda: Function(lambda x: list(x * 2)), noise(5, 4), (0,)),
    "a graph": (Graph, Graph.graph(9)[:2], (None, None)),
    "samples that meet": (lambda: Function(lambda x: x - x.mean()), noise(5, 4), (None,)),
    "a list of images": (
        lambda: Function(
            lambda images: [nn.functional.conv2d(x, noise(1, 3, 2, 2)) for x in images]
        ),
        ([noise(3, 6, 7), noise(3, 8, 9)],),
        (None, None),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_batch_axes_are_those_along_which_answers_stay_the_same(case):
    make, inputs, axes = CASES[case]
    torch.manual_seed(0)
    assert find_batch_axes(make().eval(), inputs).axes == axes


def test_the_usual_case_costs_five_samples():
    sizes = []
    model = Function(lambda x: sizes.append(len(x)) or x * 2)
    assert find_batch_axes(model, noise(64, 3, 8, 8)).axes == (0,)
    assert sum(sizes) == 5


def test_samples_are_taken_along_each_tensors_own_axis():
    frames, state = noise(3, 6, 4), noise(2, 3, 8)
    axes = find_batch_axes(Streaming().eval(), (frames, state))
    taken = axes.take((frames, state), range(4))
    assert torch.equal(taken[0], frames[[0, 1, 2, 0]])
    assert torch.equal(taken[1], state[:, [0, 1, 2, 0]])
    assert axes.count(taken) == 4
