"""The ranking and the refit, against plain least squares and models with known spare channels."""

import copy

import pytest
import torch
from torch import nn

import runner
from runner.compression.slimming.coupling import find_channels
from runner.compression.slimming.refit import slimmed_copy
from runner.compression.slimming.statistics import measure_channels
from runner.plugin_api import Reader
from runner_plugins.methods.slim import Slim
from tests.compression.slimming.architectures import distilbert, texts
from tests.compression.slimming.masking import randomized, relative_error


def least_squares_error(matrix, inputs, columns):
    wanted = inputs @ matrix.T
    kept = inputs[:, columns.flatten()]
    return float((kept @ torch.linalg.lstsq(kept, wanted).solution - wanted).square().sum())


@pytest.mark.parametrize("size", [1, 3])
def test_the_ranking_predicts_the_error_of_least_squares_and_is_greedy(size):
    width = 24
    inputs = (torch.randn(400, width * size) @ torch.rand(width * size, width * size)).double()
    matrices = [torch.randn(rows, width * size).double() for rows in (5, 9)]
    columns = torch.randperm(width * size).view(width, size)
    hessian = (inputs.T @ inputs)[None]
    ranking = Slim().rank(
        [Reader(matrix=m[None], hessian=hessian, columns=columns) for m in matrices]
    )

    def error(kept):
        return least_squares_error(torch.cat(matrices), inputs, columns[kept])

    for kept in (1, 7, 16, 23):
        assert ranking.errors[kept] == pytest.approx(error(ranking.order[-kept:]), rel=1e-4)
    units = list(range(width))
    assert ranking.order[0] == min(units, key=lambda unit: error(units[:unit] + units[unit + 1 :]))


def with_twin_channels(layer):
    """Make the second half of the outputs larger copies of the first, so size misleads."""
    with torch.no_grad():
        for tensor in layer.parameters():
            first, second = tensor.chunk(2)
            second.copy_(3 * first)
    return layer


READERS = {
    "strided, into a batch norm": lambda: [
        nn.Conv2d(16, 4, 3, 2, 1, bias=False),
        nn.BatchNorm2d(4),
    ],
    "reflected and dilated": lambda: [nn.Conv2d(16, 4, 3, 1, 2, 2, padding_mode="reflect")],
    "transposed": lambda: [nn.ConvTranspose2d(16, 4, 3, 2)],
    "flattened": lambda: [nn.MaxPool2d(3), nn.Flatten(), nn.Linear(64, 4)],
}


@pytest.mark.parametrize("reader", READERS)
def test_copies_of_channels_go_at_no_cost(reader):
    writer = with_twin_channels(nn.Conv2d(3, 16, 3))
    rest = randomized(nn.Sequential(*READERS[reader]()))
    model = nn.Sequential(writer, nn.ReLU(), rest)
    batches = [torch.randn(512, 3, 8, 8) for _ in range(2)]
    slimmed = runner.compress(copy.deepcopy(model), {"global_config": {"slim": {}}}, batches)
    assert slimmed[0].out_channels == 8
    assert relative_error(slimmed, model, torch.randn(64, 3, 8, 8)) < 0.03


def test_a_constant_channel_moves_into_the_batch_norm():
    model = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6))
    randomized(model)[0].weight.data[1] = 0
    model[0].bias.data[1] = 5
    recipe = {"module_name_configs": {"0": {"slim": {"width": 3}}}}
    slimmed = runner.compress(copy.deepcopy(model), recipe, [torch.randn(512, 8)])
    assert relative_error(slimmed, model, torch.randn(64, 8)) < 0.01


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8)) for _ in range(2)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


def test_a_later_block_makes_up_for_what_the_stream_has_lost():
    model = Residual()
    widths = {"blocks.0.0": {"slim": {"width": 1}}, "blocks.1.0": {"slim": {"width": 8}}}
    recipe = {"module_name_configs": widths}
    slimmed = runner.compress(copy.deepcopy(model), recipe, [torch.randn(2048, 8)])
    # The model is linear, so the second block can do the work of both.
    assert relative_error(slimmed, model, torch.randn(64, 8)) < 0.03


def test_the_predicted_error_is_a_share_of_the_outputs_variance():
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 16), nn.Linear(16, 16))
    batches = [4 * torch.randn(512, 8) for _ in range(2)]
    channels = find_channels(model, batches[0])
    stats = measure_channels(model, channels, batches, {"0": Slim()})
    with torch.no_grad():
        outputs = model(batches[0])
        error = (slimmed_copy(model, stats, {"0": 12})(batches[0]) - outputs).square().mean()
    assert stats.rankings["0"].errors[12] == pytest.approx(float(error / outputs.var()), rel=0.3)


def test_a_recipe_of_widths_gives_the_model_that_a_search_made_whatever_the_padding_holds():
    model = distilbert().eval()
    batches = [texts(16), texts(16)]
    channels = find_channels(model, texts(2))
    stats = measure_channels(model, channels, batches, {g.name: Slim() for g in channels.free})
    widths = {group.name: group.width // 2 - 1 for group in channels.free[1:3]}
    searched = slimmed_copy(model, stats, widths)

    for batch in batches:
        batch["input_ids"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, 7)
    rules = {name: {"slim": {"width": width}} for name, width in widths.items()}
    runner.compress(model, {"module_name_configs": rules}, batches)
    torch.testing.assert_close(model.state_dict(), searched.state_dict(), rtol=0, atol=0)
