"""Every preset and experiment in conf/ is planned against the model that it is meant for."""

from itertools import chain
from pathlib import Path

import pytest
import runner_conf
import torch
from hydra.types import RunMode
from hydra.utils import instantiate
from omegaconf import OmegaConf

import runner
from runner.compression.recipe.plan import make_plan
from runner.compression.recipe.widths import has_slimmer
from runner.hydra_app.compose import PRIMARY, make_hydra
from runner.search import config as search_config

CONF = Path(runner_conf.__file__).parent
PRESETS = sorted(file.stem for file in CONF.glob("optimization/*.yaml"))
EXPERIMENTS = sorted(file.stem for file in CONF.glob("experiment/*.yaml"))
# The other presets are planned against the default model.
PRESET_MODELS = {name: "hf_causal_lm" for name in PRESETS if name.startswith("llm_")}
PRESET_MODELS["binary"] = "binary_cnn"


def tiny_hub_model(name):
    """Build a narrow random model with the architecture and the module names of a hub model."""
    hf = pytest.importorskip("transformers")
    if name == "distilbert/distilgpt2":
        sizes = {"n_embd": 32, "n_layer": 6, "n_head": 1, "n_positions": 16, "vocab_size": 12}
        return hf.GPT2LMHeadModel(hf.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))
    if name == "distilbert/distilbert-base-uncased-finetuned-sst-2-english":
        sizes = {"dim": 8, "hidden_dim": 8, "n_layers": 6, "n_heads": 1, "vocab_size": 12}
        return hf.DistilBertForSequenceClassification(hf.DistilBertConfig(**sizes))
    assert name == "microsoft/resnet-50", f"Add a tiny stand-in for {name}."
    sizes = {"embedding_size": 4, "hidden_sizes": [8, 8, 16, 16], "depths": [3, 4, 6, 3]}
    return hf.ResNetForImageClassification(hf.ResNetConfig(layer_type="bottleneck", **sizes))


def build_model(config):
    if "hugging_face" in config._target_:
        return tiny_hub_model(config.name)
    return instantiate(config, input_shape=[1, 28, 28], num_outputs=10, _convert_="all")


def check_recipe(overrides):
    # Not `runner.compose`, which also checks that an experiment's data is on this machine.
    config = make_hydra().config_loader.load_configuration(PRIMARY, overrides, RunMode.RUN)
    model = build_model(config.model)
    node = OmegaConf.to_container(config.optimization, resolve=True)
    recipe, search = search_config.read(node)
    # Planning raises for a name that matches no module, but not for a torch type that is absent.
    images = [torch.randn(2, 1, 28, 28)] if search or has_slimmer(recipe) else None
    plan = make_plan(model, recipe, has_calibration=True, batches=images)
    types = {type(module).__name__ for module in model.modules()}
    assert set(recipe.module_type_configs) <= types

    if search:
        for rule in chain.from_iterable(search.candidates.values()):
            candidate = runner.OptimizationConfig.from_dict({"global_config": rule})
            batches = images if has_slimmer(candidate) else None
            planned = make_plan(model, candidate, has_calibration=True, batches=batches)
            assert planned.targets or planned.slimming, rule
    elif node == {"global_config": None}:
        assert not plan.targets
    else:
        assert plan.targets or plan.slimming


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_fits_its_model(name):
    overrides = [f"optimization={name}"]
    if name in PRESET_MODELS:
        overrides.append(f"model={PRESET_MODELS[name]}")
    check_recipe(overrides)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_experiment_fits_its_model(name):
    check_recipe([f"experiment={name}"])


def test_the_recipes_were_found():
    assert "int8" in PRESETS
    assert "resnet50" in EXPERIMENTS


def test_a_rule_for_another_model_fails():
    with pytest.raises(ValueError, match='"fc2" matches no module'):
        check_recipe(["experiment=deep_compression", "model.hidden=[300]"])
