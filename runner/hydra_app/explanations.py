"""Reword Hydra's errors so that they name the key and a fix."""

import re

from hydra.core.config_loader import ConfigLoader
from hydra.errors import MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from runner.errors import suggest

_LAUNCHERS_OF_THE_SWEEP_EXTRA = ("joblib", "submitit_local", "submitit_slurm")
_UNKNOWN_KEY = re.compile(r"Could not override '([\w.]+)'\.\nTo append")


def explain(
    error: Exception, loader: ConfigLoader, config_name: str | None, overrides: list[str]
) -> str:
    """Return the message for an error that Hydra raised while it composed these overrides."""
    text = str(error).split("\nConfig search path")[0].strip()
    if isinstance(error, OverrideParseException):
        return _unreadable_override(error.override, text.splitlines()[0])
    if isinstance(error, MissingConfigException) and "/" in (error.missing_cfg_file or ""):
        return _unknown_option(str(error.missing_cfg_file), loader)
    unknown = _UNKNOWN_KEY.match(text)
    if unknown:
        return _unknown_key(unknown[1], loader, config_name, overrides)
    cause = str(error.__cause__ or "").split("\n")[0]
    return f"{text} {cause}".strip()


def _unreadable_override(override: str, cause: str) -> str:
    key, _, value = override.partition("=")
    return (
        f"The override {override} can't be read: {cause}. Quote a value that has spaces, accents, "
        f'brackets or "=": "{key}=\'{value}\'"'
    )


def _unknown_option(config_path: str, loader: ConfigLoader) -> str:
    group, _, option = config_path.rpartition("/")
    if group == "hydra/launcher" and option in _LAUNCHERS_OF_THE_SWEEP_EXTRA:
        return f'{group}={option} needs the "sweep" extra: pip install ".[sweep]"'
    options = loader.get_group_options(group)
    return f'{group}: there is no option "{option}".{suggest(option, options)}'


def _unknown_key(
    key: str, loader: ConfigLoader, config_name: str | None, overrides: list[str]
) -> str:
    """Compose again without the wrong key, to suggest one of the keys beside it."""
    others = [override for override in overrides if not override.startswith(f"{key}=")]
    config = loader.load_configuration(config_name, others, RunMode.MULTIRUN, False, False)

    parent, _, name = key.rpartition(".")
    if not parent:
        known = dict.fromkeys([*config, *loader.list_groups("")])
        return f"{key}: unknown key.{suggest(name, known)}"
    node = OmegaConf.select(config, parent)
    siblings = list(node) if isinstance(node, DictConfig) else []
    return f"{key}: unknown key.{suggest(name, siblings)} To add a new one, write +{key}=..."
