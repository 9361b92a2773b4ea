import numpy as np
import pytest
import torch

import runner
from runner.compression.attached.weights import compressed_weights
from runner.compression.lifecycle import finalize, set_step
from runner_plugins.methods import kmeans as kmeans_module
from runner_plugins.methods.kmeans import kmeans
from tests.compression.zoo import everywhere, for_training, linear, normal


def palettized(weight, batches=None, **options):
    return runner.compress(linear(weight), everywhere(palettize=options), batches).weight


def test_an_entry_near_zero_does_not_make_the_table_float32():
    weight = torch.tensor([[-0.5, 1.234e-6, 0.25, 0.5]])
    small = palettized(weight, bits=2)
    assert torch.equal(small, weight.half().float())
    torch.testing.assert_close(
        palettized(weight * 1e-6, bits=2), weight * 1e-6, rtol=1e-3, atol=1e-11
    )


def test_sensitivity_is_refused_in_inference_mode():
    with torch.inference_mode(), pytest.raises(ValueError, match="inference_mode"):
        palettized(normal(4, 8), [normal(2, 8)], algorithm="weighted_kmeans")


def optimal_error(values, weights, k):
    """The exact optimum, by dynamic programming over runs of the sorted values."""
    order = values.argsort()
    x, w = values[order].double().numpy(), weights[order].double().numpy()
    mass, first, second = (np.r_[0, np.cumsum(w * x**power)] for power in range(3))
    with np.errstate(all="ignore"):
        cost = second - second[:, None] - (first - first[:, None]) ** 2 / (mass - mass[:, None])
    cost = np.where(np.triu(np.ones_like(cost, bool), 1), cost, np.inf)
    best = cost[0]
    for _ in range(k - 1):
        best = (best[:, None] + cost).min(axis=0)
    return best[-1]


def error(values, weights, centroids):
    return ((values[:, None] - centroids).square().amin(dim=1) * weights).sum().item()


@pytest.mark.parametrize("k", [2, 4, 16])
@pytest.mark.parametrize("shape", ["normal", "heavy tails", "pruned", "weighted"])
def test_kmeans_comes_close_to_the_exact_optimum(shape, k):
    values = normal(1000)
    values = {"heavy tails": values**3, "pruned": values + values.sign() * 2}.get(shape, values)
    weights = normal(1000, seed=1).square() if shape == "weighted" else torch.ones(1000)
    centroids = kmeans(values[None], weights[None], k)[0]
    assert error(values, weights, centroids) <= 1.02 * optimal_error(values, weights, k)


def test_binning_large_tensors_costs_next_to_nothing(monkeypatch):
    values, weights = normal(1, 40_000), torch.ones(1, 40_000)
    exact = error(values[0], weights[0], kmeans(values, weights, 8)[0])
    monkeypatch.setattr(kmeans_module, "_BINS", 512)
    assert error(values[0], weights[0], kmeans(values, weights, 8)[0]) < 1.01 * exact


@pytest.mark.parametrize("values", [[0.0], [0.0] * 9, [1.0, 2.0], [0.5] * 50 + [0.75, -8, 3]])
def test_few_distinct_values_are_kept_exactly(values):
    assert palettized(torch.tensor([values]), bits=2).tolist() == [values]


def test_each_group_of_channels_has_its_own_table():
    result = palettized(normal(7, 50), bits=2, channels_per_table=3)
    assert [len(part.unique()) for part in (*result.split(3), result)] == [4, 4, 4, 12]


@pytest.mark.parametrize("int8_table", [False, True])
def test_a_channel_scale_serves_channels_of_any_size(int8_table):
    weight = normal(4, 300) * torch.tensor([[1], [0.1], [0.01], [0.001]])
    result = palettized(weight, channel_scale=True, int8_table=int8_table)
    assert ((result - weight).norm(dim=1) / weight.norm(dim=1)).max() < 0.15


def test_an_int8_table_is_int8():
    config = everywhere(palettize={"int8_table": True, "channels_per_table": 2})
    layer = runner.compress(linear(normal(3, 300)), config)
    assert next(compressed_weights(layer)).packed.table.dtype == torch.int8
    assert (layer.weight - normal(3, 300)).norm() < 0.11 * normal(3, 300).norm()


def test_pruned_weights_take_no_table_entry():
    config = everywhere(prune={"sparsity": 0.8}, palettize={"bits": 2})
    values = runner.compress(linear(normal(20, 50)), config).weight.unique()
    assert len(values) == 5
    assert values.abs().sort().values[1] > 1.2


def test_weighted_kmeans_spends_the_table_where_outputs_are_sensitive():
    weight = normal(1, 400) * torch.tensor([0.1, 1.0]).repeat(200)
    batches = [normal(16, 400, seed=s) * torch.tensor([30, 1.0]).repeat(200) for s in range(8)]

    def output_error(algorithm):
        return (
            batches[0] @ (palettized(weight, batches, bits=3, algorithm=algorithm) - weight).T
        ).norm()

    assert output_error("weighted_kmeans") < 0.6 * output_error("kmeans")


@pytest.mark.parametrize("algorithm", ["kmeans", "dkm"])
def test_fine_tuning_moves_the_table_and_the_assignments(algorithm):
    target = normal(8, 30).sign() * 2
    config = everywhere(palettize={"bits": 1, "algorithm": algorithm})
    layer = for_training(linear(target / 4 + normal(8, 30, seed=1) / 2), config)
    before = (layer.weight - target).norm()
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.05)
    for step in range(100):
        set_step(layer, step, 100)
        optimizer.zero_grad()
        (layer.weight - target).square().sum().backward()
        optimizer.step()
    finalize(layer)
    assert len(layer.weight.unique()) == 2
    assert (layer.weight - target).norm() < 0.1 * before


def test_cold_dkm_shares_the_gradient_within_each_cluster():
    config = everywhere(palettize={"bits": 1, "algorithm": "dkm", "temperature": 1e-3})
    layer = for_training(linear(torch.tensor([[-1.1, -0.9, 1.0, 1.2]])), config)
    layer.weight[0, 0].backward()
    assert next(layer.parameters()).grad[0].tolist() == pytest.approx([0.5, 0.5, 0, 0])
