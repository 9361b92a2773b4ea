"""Tell our own models and data sources from a user's, without importing what a config names."""

from functools import cache
from importlib.resources import files

from runner.config.settings import Node
from runner.parsing.yaml import load_yaml


def is_built_in_model(node: Node) -> bool:
    """Whether the node's `_target_` is that of an option in our own conf/model."""
    return node.get("_target_") in _targets("model")


def is_built_in_data(node: Node) -> bool:
    return node.get("_target_") in _targets("data")


@cache
def _targets(group: str) -> list[str]:
    options = (files("runner_conf") / group).iterdir()
    nodes = [load_yaml(str(option)) for option in options if option.name.endswith(".yaml")]
    return [node["_target_"] for node in nodes if node["_target_"]]
