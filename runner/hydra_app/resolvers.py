"""Give `${hydra:...}` and `${now:...}` their values while the config is composed.

Hydra resolves them once the job runs. The run directory is named after the config, so we need them
before that.
"""

import copy
import re
from contextlib import suppress
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.resolving import PROJECT_KEYS, KeyPath, dotted, leaves, unresolved, value_at
from runner.config.settings import RUN_DIRECTORY, RUN_DIRECTORY_INTERPOLATION, is_under, substituted
from runner.errors import refuse

# Our part of `hydra.runtime`: what the loader has found out, for the warnings.
FINDINGS = "hydra.runtime.runner"
_EARLY = re.compile(r"\$\{\s*(hydra|now):")
_JOB_NUMBER = re.compile(r"\$\{hydra:job\.(num|id)\}")
# The time, and the wording of the command.
_VARYING = re.compile(r"\$\{(now:|hydra:(job\.override_dirname|overrides|mode))[^}]*\}")


def register_hydra_resolver() -> None:
    """Extend Hydra's resolver to our configs. For any other config it works as Hydra's does."""

    def hydra(path: str, *, _root_: DictConfig) -> Any:
        if OmegaConf.select(_root_, FINDINGS) is None:
            job: Any = HydraConfig.get()
            return OmegaConf.select(job, path)
        if path in ("runtime.output_dir", "run.dir"):
            return OmegaConf.select(_root_, "hydra.runtime.output_dir") or RUN_DIRECTORY
        return OmegaConf.select(_root_.hydra, path)

    OmegaConf.register_new_resolver("hydra", hydra, replace=True)


def fix_values(config: DictConfig) -> list[str]:
    """Replace those interpolations by their values, in place.

    Returns the keys whose values will differ in the next command.
    """
    raw = unresolved(config)
    early = [path for path, text in leaves(raw) if _EARLY.search(str(text))]
    if not early:
        return []
    refuse(
        f"{key}: a job's number changes when finished jobs are skipped, so only the logger may "
        f"use it. Sweep over {key} itself."
        for key in _keys_that_read(_JOB_NUMBER, config)
        if not is_under(key, "logger", "trainer.logger")
    )
    varying = _keys_that_read(_VARYING, config)
    for path in early:
        # What can't be resolved is reported later, together with all else that is missing.
        with suppress(OmegaConfBaseException):
            _set(config, path, _as_config_value(value_at(config, path)))
    return varying


def run_directory_varies(config: DictConfig) -> bool:
    """Tell whether `hydra.run.dir` names another directory in the next command."""
    return bool(_VARYING.search(str(OmegaConf.to_container(config.hydra.run))))


def _keys_that_read(source: re.Pattern[str], config: DictConfig) -> list[str]:
    """Find the keys of ours that depend on an interpolation, by giving it another value."""
    raw = unresolved(config)
    if not source.search(repr(raw)):
        return []
    changed = copy.deepcopy(config)
    for path, text in leaves(raw):
        if source.search(str(text)):
            _set(changed, path, source.sub("other", text))

    keys = []
    for path, _ in leaves(raw):
        with suppress(OmegaConfBaseException):
            is_ours = path[0] not in raw.get(PROJECT_KEYS, ())
            if is_ours and value_at(changed, path) != value_at(config, path):
                keys.append(dotted(path))
    return keys


def _as_config_value(value: Any) -> Any:
    """Keep a resolved text from being read as an interpolation, but for the run directory."""
    escaped = substituted(value, "${", "\\${")
    return substituted(escaped, RUN_DIRECTORY, RUN_DIRECTORY_INTERPOLATION)


def _set(config: DictConfig, path: KeyPath, value: Any) -> None:
    parent: Any = config
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
