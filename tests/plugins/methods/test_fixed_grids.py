"""The grids of GGUF's block types, as options of `quantize`."""

import copy

import pytest
import torch
from torch import nn

import runner
from runner.compression.attached.weights import compressed_weights
from runner.errors import UserError
from runner_plugins.exporters.onnx import OnnxExporter
from runner_plugins.methods.fixed_grids import IQ4_NL, fixed_grid

GRIDS = [("iq4_nl", 4), ("signed", 2), ("signed", 4), ("signed", 5), ("signed", 8)]


def layer(columns=96, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(columns, 48, bias=False))
    nn.init.normal_(model[0].weight, std=0.05)
    return model


def inputs(columns=96):
    generator = torch.Generator().manual_seed(1)
    mixing = torch.randn(16, columns, generator=generator)
    return torch.randn(512, 16, generator=generator) @ mixing + torch.randn(512, columns) / 2


def compressed(model, batches=None, prune=None, **settings):
    rule = {"quantize": {"group_size": 32, **settings}, "prune": prune}
    return runner.compress(copy.deepcopy(model), {"global_config": rule}, batches)


@pytest.mark.parametrize(("grid", "bits"), GRIDS)
def test_a_value_gets_its_nearest_level(grid, bits):
    levels = fixed_grid(grid, bits).levels
    values = (2.5 * torch.rand(5000, generator=torch.Generator().manual_seed(0)) - 1.25) * levels[0]
    least = (values[:, None] - levels).abs().amin(dim=1)
    assert torch.equal((fixed_grid(grid, bits).nearest_levels(values) - values).abs(), least)


@pytest.mark.parametrize("columns", [96, 80])
@pytest.mark.parametrize("algorithm", ["round", "gptq"])
@pytest.mark.parametrize(("grid", "bits"), GRIDS)
def test_weights_are_float16_scales_times_the_grids_levels(grid, bits, algorithm, columns):
    model = layer(columns)
    model[0].weight.data[0, :32] = 0
    model[0].weight.data[1] *= 1e-5
    small = compressed(model, [inputs(columns)], grid=grid, bits=bits, algorithm=algorithm)
    (weight,) = compressed_weights(small)
    scale = weight.packed.scale.repeat_interleave(32, dim=1)[:, :columns]
    assert torch.equal(scale.half().float(), scale) and (scale < 0).any()
    levels = set((small[0].weight / scale)[scale != 0].tolist())
    allowed = IQ4_NL if grid == "iq4_nl" else range(-(2 ** (bits - 1)), 2 ** (bits - 1))
    assert levels <= set(allowed) and len(levels) > 0.9 * len(allowed)


def test_each_step_from_the_range_grid_to_gptq_lowers_the_error():
    model, x = layer(), inputs()

    def error(**settings):
        with torch.no_grad():
            return float((compressed(model, [x], bits=4, **settings)(x) - model(x)).square().mean())

    errors = [error(), error(grid="signed"), error(grid="iq4_nl")]
    errors.append(error(grid="iq4_nl", algorithm="gptq"))
    assert errors == sorted(errors, reverse=True) and errors[-1] < errors[-2] / 2


@pytest.mark.parametrize("grid", ["signed", "iq4_nl"])
def test_a_pruned_weight_stays_zero(grid):
    small = compressed(layer(), [inputs()], {"sparsity": 0.5}, grid=grid, bits=4, algorithm="gptq")
    assert (small[0].weight == 0).float().mean() >= 0.5


@pytest.mark.parametrize(("grid", "bits"), GRIDS)
def test_the_file_kernels_and_onnx_give_the_same_weight(grid, bits, tmp_path):
    small, x = compressed(layer(), grid=grid, bits=bits), inputs()[:8]
    runner.save(small, tmp_path / "m.safetensors")
    loaded = runner.load(tmp_path / "m.safetensors", layer(seed=5))
    assert torch.equal(loaded[0].weight, small[0].weight)
    with torch.no_grad():
        expected = small(x)
        for rows in (1, 8):
            actual = runner.convert(loaded, "cpu")(x[:rows])
            torch.testing.assert_close(actual, expected[:rows], atol=1e-3, rtol=1e-3)
    if bits == 4:
        report = OnnxExporter().export(small, x, [], tmp_path / "m.onnx")
        assert report.kernels == {"0": "MatMulNBits"} and report.error < 0.02


@pytest.mark.parametrize(
    "settings", [{"bits": 5}, {"bits": 4, "symmetric": False}, {"bits": 4, "learn_scale": True}]
)
def test_settings_that_a_grid_has_no_use_for_are_refused(settings):
    with pytest.raises(UserError, match="grid: iq4_nl"):
        compressed(layer(), grid="iq4_nl", **settings)
