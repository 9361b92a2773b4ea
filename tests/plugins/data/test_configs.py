from importlib.resources import files

import attrs
import pytest
from hydra.utils import get_class
from omegaconf import OmegaConf

from runner.parsing.schema import structure
from runner.parsing.yaml import load_yaml

FILES = sorted(f for f in (files("runner_conf") / "data").iterdir() if f.name.endswith(".yaml"))
CONFIGS = [file for file in FILES if "runner_plugins.data" in file.read_text(encoding="utf-8")]


@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: file.name)
def test_a_config_lists_every_key_with_the_classes_default(file):
    config = OmegaConf.to_container(OmegaConf.create(load_yaml(file)), resolve=True)
    source = get_class(config.pop("_target_"))
    assert config.keys() == attrs.fields_dict(source).keys()
    assert structure(config, source, "data") == source()
