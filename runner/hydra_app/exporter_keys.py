"""Let the command decide between `exporter` and `exporters`, whatever its files have chosen."""

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig


def follow_command(config: DictConfig, choices: list[Override]) -> None:
    """Empty the key that the command's group choices do not name, in place.

    So `exporters=[]` exports nothing, and `exporter=` replaces the list of a saved run.
    """
    chosen = {choice.key_or_group for choice in choices}
    if "exporters" in chosen:
        config.exporter = {"_target_": None}
    elif "exporter" in chosen and config.get("exporters"):
        config.exporters = {}
