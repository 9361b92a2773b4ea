import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune as torch_prune

import runner
from runner.compression.lifecycle import set_step
from runner.errors import UserError
from tests.compression.zoo import everywhere, for_training, linear, mlp, normal


def pruned(module, batches=None, **options):
    return runner.compress(module, everywhere(prune=options), batches)


def sparsity(weight):
    return int((weight == 0).sum()) / weight.numel()


def test_magnitude_masks_agree_with_torch():
    expected = torch_prune.l1_unstructured(mlp().fc, "weight", 0.75).weight
    assert torch.equal(pruned(mlp(), sparsity=0.75).fc.weight, expected)
    expected = torch_prune.ln_structured(mlp().fc, "weight", 0.25, n=2, dim=0).weight
    assert torch.equal(pruned(mlp(), sparsity=0.25, pattern="channel").fc.weight, expected)


def test_ranking_across_modules_agrees_with_torch():
    ours, theirs = pruned(mlp(), sparsity=0.6, scope="global"), mlp()
    weights = [(theirs.fc, "weight"), (theirs.head, "weight")]
    torch_prune.global_unstructured(weights, torch_prune.L1Unstructured, amount=0.6)
    assert torch.equal(ours.fc.weight, theirs.fc.weight)
    assert torch.equal(ours.head.weight, theirs.head.weight)


def test_equal_weights_still_lose_exactly_their_share():
    assert sparsity(pruned(linear(torch.ones(10, 10)), sparsity=0.07).weight) == 0.07


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.integers(1, 9), st.integers(1, 9), st.integers(1, 4), st.integers(1, 4), st.floats(0, 0.95)
)
def test_blocks_go_whole_smallest_first_and_just_reach_the_target(rows, columns, high, wide, share):
    weight = normal(rows, columns)
    result = pruned(linear(weight), sparsity=share, pattern="block", block=[high, wide]).weight
    kept, gone = [], []
    for row in range(0, rows, high):
        for column in range(0, columns, wide):
            old, new = (w[row : row + high, column : column + wide] for w in (weight, result))
            assert torch.equal(new, old) or not new.any()
            (kept if new.any() else gone).append(old.square().mean())
    assert max(gone, default=0) <= min(kept, default=torch.inf)
    assert share <= sparsity(result) < share + high * wide / weight.numel() + 1e-9


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_kernels_go_whole(kind):
    zeros = (pruned(kind(4, 6, 3), pattern="kernel").weight == 0).sum(dim=(2, 3))
    assert sorted(zeros.flatten().tolist()) == [0] * 12 + [9] * 12


@pytest.mark.parametrize("algorithm", ["magnitude", "sparsegpt"])
@pytest.mark.parametrize(("n", "m"), [(2, 4), (1, 3), (6, 8)])
def test_n_of_every_m_go_also_in_a_short_last_group(n, m, algorithm):
    options = {"pattern": "n_m", "m": m, "sparsity": n / m, "algorithm": algorithm}
    result = pruned(linear(normal(5, 145)), [normal(40, 145)], **options).weight
    assert ((result[:, :144] == 0).view(5, -1, m).sum(dim=2) == n).all()
    assert sparsity(result) >= n / m


def test_n_of_m_keeps_the_largest():
    result = pruned(linear(torch.tensor([[1.0, -4, 3, 2]])), pattern="n_m").weight
    assert result.tolist() == [[0, -4, 3, 0]]


def sparsities(steps, **options):
    layer = for_training(linear(normal(40, 40)), everywhere(prune=options))
    seen, before = [], layer.weight == 0
    for step in range(steps):
        set_step(layer, step, steps)
        assert (layer.weight[before] == 0).all()
        seen.append(sparsity(layer.weight))
        before = layer.weight == 0
        next(layer.parameters()).data += normal(40, 40, seed=step)
    return seen


def test_the_polynomial_schedule():
    seen = sparsities(10, sparsity=0.8, schedule="polynomial", updates=5, power=3, end=0.8)
    assert seen[::2] == seen[1::2] == [0, 0.4625, 0.7, 0.7875, 0.8]


def test_the_constant_schedule():
    assert sparsities(4, sparsity=0.3, begin=0.5) == [0, 0, 0.3, 0.3]


def test_pruned_weights_get_no_gradient():
    layer = for_training(
        linear(normal(4, 4)), everywhere(prune={}, binarize={"cancel_gradient": None})
    )
    layer.weight.sum().backward()
    assert torch.equal(next(layer.parameters()).grad, (layer.weight != 0).float())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"block": [2, 2]}, "no effect without pattern: block"),
        ({"power": 2}, "no effect without schedule: polynomial"),
        ({"pattern": "block", "block": [4]}, "rows, columns"),
        ({"pattern": "n_m", "sparsity": 0.6}, "whole number of every 4"),
        ({"pattern": "n_m", "scope": "global"}, "scope: module"),
        ({"schedule": "polynomial", "begin": 0.9}, "before end"),
        ({"algorithm": "sparsegpt", "pattern": "channel"}, "one shot"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(options, cause):
    with pytest.raises(UserError, match=cause):
        runner.ModuleOptimizationConfig(prune=options)
