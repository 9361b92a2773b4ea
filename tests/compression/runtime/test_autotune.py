"""INFERENCE_AUTO, on a clock that the tests control."""

import copy

import pytest
import torch
from torch import nn

import runner
from runner.compression.runtime import timing
from runner.compression.runtime.convert import kernel_report
from tests.compression.zoo import everywhere, mlp
from tests.plugins.kernels.test_binary import network

INT4 = everywhere(quantize={"bits": 4})


@pytest.fixture
def kernel_seconds(monkeypatch, calls):
    """The seconds of each C operation, by name or else as "each". A run without any takes one."""
    setting = {}

    def time(run):
        before = calls.copy()
        run()
        return sum(setting.get(op, setting["each"]) for op in (calls - before).elements()) or 1.0

    monkeypatch.setattr(timing, "time_call", time)
    return setting


@pytest.mark.parametrize(("seconds", "kernel"), [(0.5, "weight_only"), (0.97, None), (4, None)])
def test_a_kernel_runs_only_if_it_is_clearly_faster(seconds, kernel, kernel_seconds, calls):
    kernel_seconds["each"] = seconds
    model, x = runner.compress(mlp(), INT4).train(), torch.randn(3, 16)
    choice = kernel_report(runner.convert(model, "inference_auto", example=x))["fc"]
    assert choice.kernel == kernel and (kernel or "reference 1e+03 ms" in choice.reason)
    assert model.training and model.fc.training
    calls.clear()
    model(x)
    assert calls.total() == (2 if kernel else 0)


def test_each_size_is_timed_on_its_first_input(kernel_seconds, calls):
    model = runner.convert(runner.compress(mlp(), INT4), "inference_auto")
    assert "not timed yet" in kernel_report(model)["fc"].reason
    for rows, seconds in ((1, 0.1), (64, 2)):
        kernel_seconds["each"] = seconds
        model(torch.randn(rows, 16))
    for rows, expected in ((1, 2), (64, 0)):
        calls.clear()
        model(torch.randn(rows, 16))
        assert calls.total() == expected
    assert kernel_report(model)["fc"].kernel == "weight_only"


def test_the_reference_takes_inputs_that_kernels_refuse(built):
    reference, x = runner.compress(mlp(), INT4), torch.randn(3, 16).bfloat16()
    model = runner.convert(copy.deepcopy(reference), "inference_auto")
    with torch.autocast("cpu"):
        assert torch.equal(model(x), reference(x))


@pytest.mark.parametrize(("seconds", "kernel"), [(0.01, "binary"), (5, None)])
def test_binary_networks_are_exact_whoever_wins(seconds, kernel, kernel_seconds):
    kernel_seconds.update(each=seconds, pack=2, linear=2)  # only the fused chain can win
    x, reference = network()
    model = runner.convert(copy.deepcopy(reference), "inference_auto", example=x)
    assert {choice.kernel for choice in kernel_report(model).values()} == {kernel}
    assert torch.equal(model(x), reference(x))


@pytest.mark.parametrize(("seconds", "count"), [(0.1, 2), (0.6, 0)])
@torch.no_grad()
def test_kernels_must_also_beat_the_fused_encoder_layer(seconds, count, kernel_seconds, calls):
    kernel_seconds["each"] = seconds
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(2, 3, 8)
    expected = runner.compress(layer.eval(), INT4)(x)
    runner.convert(layer, "inference_auto", example=x)
    calls.clear()
    torch.testing.assert_close(layer(x), expected)
    assert calls.total() == count
    assert kernel_report(layer)["linear1"].kernel == ("weight_only" if count else None)
