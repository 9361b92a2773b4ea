import argparse
import collections
import copy

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file, save_model
from torch import nn

from runner.errors import UserError
from runner.workload.weights import load_weights


def net():
    return nn.Sequential(collections.OrderedDict(fc=nn.Linear(30, 40), bn=nn.BatchNorm1d(40)))


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    return model


def assert_loads(path, source, fresh):
    load_weights(fresh, path)
    torch.testing.assert_close(fresh.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "prefix", ["", "module.", "model.", "_orig_mod.", "model._orig_mod.module.", "backbone."]
)
@pytest.mark.parametrize("form", ["pt", "legacy", "safetensors", "checkpoint"])
def test_forms_and_prefixes(tmp_path, form, prefix):
    model, path = net(), tmp_path / "weights.bin"
    state = {prefix + key: value for key, value in model.state_dict().items()}
    if form == "safetensors":
        save_file(state, path)
    else:
        content = {"state_dict": state, "epoch": 3} if form == "checkpoint" else state
        torch.save(content, path, _use_new_zipfile_serialization=form != "legacy")
    assert_loads(path, model, net())


def test_a_module_really_called_model_keeps_or_gains_its_prefix(tmp_path):
    source = nn.ModuleDict({"model": net()})
    for saved in (source, source["model"]):
        torch.save(saved.state_dict(), tmp_path / "w.pt")
        assert_loads(tmp_path / "w.pt", source, nn.ModuleDict({"model": net()}))


def test_a_lightning_modules_loss_weights_are_not_the_models(tmp_path, caplog):
    source = nn.ModuleDict({"net": net(), "loss": nn.CrossEntropyLoss(torch.ones(3))})
    torch.save({"state_dict": source.state_dict()}, tmp_path / "w.ckpt")
    assert_loads(tmp_path / "w.ckpt", source["net"], net())
    assert "leaving out loss.weight" in caplog.text


def test_of_two_networks_only_one_called_model_is_taken(tmp_path):
    source = nn.ModuleDict({"ema": net(), "model": net()})
    torch.save(source.state_dict(), tmp_path / "w.pt")
    assert_loads(tmp_path / "w.pt", source["model"], net())
    torch.save(nn.ModuleDict({"a": net(), "b": net()}).state_dict(), tmp_path / "w.pt")
    with pytest.raises(UserError, match="several such models"):
        load_weights(net(), tmp_path / "w.pt")


def test_tied_weights(tmp_path):
    source = tied()
    save_model(source, tmp_path / "w.safetensors")
    assert_loads(tmp_path / "w.safetensors", source, tied())
    torch.save({"0.weight": torch.ones(5, 3), "1.weight": torch.zeros(5, 3)}, tmp_path / "w.pt")
    with pytest.raises(UserError, match="tied in the model but different"):
        load_weights(tied(), tmp_path / "w.pt")


class AttributeDict(dict):
    """Lightning keeps hyper-parameters in a subclass of dict."""


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_hyper_parameters_are_passed_over_and_never_run(tmp_path):
    model = net()
    settings = AttributeDict(
        config=OmegaConf.create({"a": [1, {"b": 2}]}),
        arguments=argparse.Namespace(lr=np.float64(0.1), mean=np.ones(3)),
        loss=nn.CrossEntropyLoss(),
        counts=collections.defaultdict(list, a=[1]),
        folder=tmp_path,
        trap=Touches(tmp_path / "ran"),
    )
    torch.save({"hyper_parameters": settings, "state_dict": model.state_dict()}, tmp_path / "w")
    assert_loads(tmp_path / "w", model, net())
    assert not (tmp_path / "ran").exists()


def test_a_mismatch_lists_every_kind_and_changes_nothing(tmp_path):
    state = net().state_dict()
    state["other"] = state.pop("fc.bias")
    state["bn.bias"] = torch.zeros(2)
    torch.save(state, tmp_path / "w.pt")
    model = net()
    before = copy.deepcopy(model.state_dict())
    message = r"missing: fc.bias\n  extra: other\n  misshapen: bn.bias is \[2\], not \[40\]"
    with pytest.raises(UserError, match=message):
        load_weights(model, tmp_path / "w.pt")
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_must_be_finite(tmp_path, value):
    state = net().state_dict()
    state["fc.weight"][0, 0] = value
    torch.save(state, tmp_path / "w.pt")
    with pytest.raises(UserError, match=r"NaN or infinity in fc\.weight"):
        load_weights(net(), tmp_path / "w.pt")


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize("kept", [0, 5, 100, -10])
def test_truncated_files(tmp_path, save, kept):
    path = tmp_path / "w"
    save(net().state_dict(), path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"weights=.*(truncated|not a weights file)"):
        load_weights(net(), path)


def test_zeroed_bytes_are_noticed(tmp_path):
    path, model = tmp_path / "w.pt", net()
    torch.save(model.state_dict(), path)
    path.write_bytes(
        path.read_bytes().replace(model.fc.bias.detach().numpy().tobytes(), bytes(160))
    )
    with pytest.raises(UserError, match="fails its checksum"):
        load_weights(net(), path)


def test_files_that_are_not_float_weights(tmp_path):
    import runner

    torch.save(net(), tmp_path / "whole.pt")
    (tmp_path / "pointer.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    config = runner.OptimizationConfig.from_dict({"global_config": {"quantize": {"bits": 8}}})
    runner.save(runner.compress(net(), config), tmp_path / "packed.safetensors")
    for name, message in {
        "whole.pt": "holds no state dict",
        "pointer.pt": "git lfs pull",
        "packed.safetensors": "is a packed model",
        "absent.pt": "can't be read",
    }.items():
        with pytest.raises(UserError, match=message):
            load_weights(net(), tmp_path / name)
