"""Models and objects that commit 6d78b0e pickled still work. The samples are never made anew."""

from pathlib import Path

import pytest
import torch
from torch import nn

import runner
import runner_plugins
from tests.release.networks import NETWORKS

SAMPLES = Path(__file__).parents[1] / "samples" / "pickles-1"
# "loaded" came from `runner.load`; the other forms are runtime modes.
MODELS = """
mixed.default mixed.loaded mixed.raw mixed.cpu mixed.inference_auto
binary.default binary.cpu binary.inference_auto
language.default language.cpu language.gpu language.inference_auto
mlp.loaded cnn.loaded binary_cnn.loaded
"""


def unpickle(name):
    return torch.load(SAMPLES / f"{name}.pt", weights_only=False)


def assert_close(actual, expected):
    """Another CPU adds in another order."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def skip_where_the_release_could_not(network, form):
    """Asks the disk and torch, so that a fault in the product can't skip its own test."""
    if form not in ("cpu", "inference_auto"):
        return
    folder = Path(runner_plugins.__file__).parent
    if not [*folder.rglob("*.so"), *folder.rglob("*.pyd")]:
        pytest.skip("the C kernels are not built")
    if network == "mixed":
        try:
            torch.ops.onednn.qlinear_prepack(torch.ones(4, 4, dtype=torch.int8), None)
        except (AttributeError, RuntimeError):
            pytest.skip("this torch has no oneDNN int8 ops")


@pytest.fixture(params=MODELS.split())
def sample(request):
    network, form = request.param.split(".")
    skip_where_the_release_could_not(network, form)
    return unpickle(request.param), unpickle(f"{network}.expected"), network, form


def test_a_model_has_its_kernels_and_gives_its_outputs(sample):
    model, expected, _, form = sample
    report = runner.kernel_report(model)
    assert {name: choice.kernel for name, choice in report.items()} == expected["kernels"][form]
    assert all(choice.kernel or choice.reason for choice in report.values())
    x, y = expected["inputs"], expected["outputs"]
    with torch.no_grad():
        assert_close(model(x), y)
        # At a new size a race calls every candidate, not only its stored winner.
        assert_close(model(torch.cat([x] * 4)), torch.cat([y] * 4))


def test_a_model_goes_back_to_default_mode(sample):
    model, expected, _, form = sample
    if form == "raw":
        with pytest.raises(runner.UserError, match="raw mode"):
            runner.convert(model, "default")
        return
    runner.convert(model, "default")
    assert not any(choice.kernel for choice in runner.kernel_report(model).values())
    torch.testing.assert_close(model.state_dict(), expected["weights"], rtol=0, atol=0)
    model.load_state_dict(expected["weights"])  # a kernel's hook would refuse this
    outputs = model(expected["inputs"])
    outputs.sum().backward()  # and a kernel this
    assert_close(outputs, expected["outputs"])


def test_a_model_is_saved_and_loaded(sample, tmp_path):
    model, expected, network, form = sample
    runner.save(model, tmp_path / "model.safetensors")
    loaded = runner.load(tmp_path / "model.safetensors", NETWORKS[network]()).eval()
    assert runner.kernel_report(loaded).keys() == expected["kernels"][form].keys()
    torch.testing.assert_close(loaded.state_dict(), expected["weights"], rtol=0, atol=0)
    assert_close(loaded(expected["inputs"]), expected["outputs"])


def test_tied_weights_are_still_tied():
    embedding, _, head = unpickle("language.default")
    assert embedding.weight is head.weight


def test_a_model_from_the_middle_of_fine_tuning_trains_on(tmp_path):
    model, expected = unpickle("finetuning"), unpickle("finetuning.expected")
    model.zero_grad()
    assert_close(model.eval()(expected["inputs"]), expected["outputs"])
    outputs = model.train()(expected["inputs"])
    outputs.sum().backward()
    assert_close(outputs, expected["training outputs"])
    assert_close({name: p.grad for name, p in model.named_parameters()}, expected["gradients"])
    assert_close(model.state_dict(), expected["state"])  # the observers have moved
    with pytest.raises(runner.UserError, match="training"):
        runner.save(model, tmp_path / "model.safetensors")


def test_a_float_resnet_gives_its_outputs():
    stored = unpickle("resnet18")
    assert_close(stored["model"](stored["inputs"]), stored["outputs"])


def test_a_config_keeps_its_rules():
    config = unpickle("objects")["config"]
    assert isinstance(config, runner.OptimizationConfig) and config.finetune.epochs == 2
    rules = {
        "0": {"quantize": {"bits": 8, "activation_bits": 8}},
        "3": {"binarize": {}},
        "5": {"prune": {"sparsity": 0.5}, "palettize": {"bits": 2}},
    }
    model = NETWORKS["mixed"]()
    for name, rule in rules.items():
        assert config.get_module_config(name, model[int(name)]).as_dict() == rule
    assert config.get_module_config("4", nn.Linear(1, 1)) is None

    runner.compress(model, config, [torch.randn(3, 1, 4, 4)])
    assert list(runner.kernel_report(model)) == ["0", "3", "5", "6", "7"]
    assert len(model[5].weight.unique()) == 4 + 1


def test_other_objects_of_the_api_open():
    objects = unpickle("objects")
    assert isinstance(objects["callback"], runner.OptimizationCallback)
    assert objects["callback"].config is objects["config"]
    assert objects["trainer arguments"].args == {"max_epochs": 3}
    assert objects["modes"] is runner.RuntimeMode.CPU | runner.RuntimeMode.GPU
    assert isinstance(objects["error"], runner.UserError)
    assert (objects["report"]["fc1"].kernel, objects["report"]["fc1"].reason) == (
        "weight_only",
        None,
    )
