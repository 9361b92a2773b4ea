"""Let `model.revision` pin the tokenizer and the processor that come with the model."""

from typing import Any

from omegaconf import DictConfig, OmegaConf


def pin_pretrained(config: DictConfig) -> None:
    """Turn a built-in data source's `pretrained` into NAME@REVISION, if it names the model."""

    def value(key: str) -> Any:
        return OmegaConf.select(config, key, throw_on_resolution_failure=False)

    name = value("model.name")
    revision = value("model.revision")
    if not name or not isinstance(revision, str) or value("data.pretrained") != name:
        return
    if str(value("data._target_")).startswith("runner_plugins."):
        config.data.pretrained = "${model.name}@${model.revision}"
