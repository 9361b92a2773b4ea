"""Let a run that the first release began keep the candidates that `optimization=auto` had then.

They are part of a run's identity, and its checkpoints of fine-tuning fit only the recipe that they
gave.
"""

import copy
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from runner.config.settings import Node, check, lookup, resolved
from runner.errors import UserError
from runner.parsing.yaml import load_yaml
from runner.runs.directory import RunDirectory
from runner.runs.locating import directory_for, namesakes
from runner.search.released import are_released

_KEY = "optimization.candidates.size"


def keep_for_released_run(config: DictConfig) -> None:
    """Replace the preset's candidates, if the same command has a run with the released ones."""
    if OmegaConf.select(config, _KEY, throw_on_resolution_failure=False) is None:
        return
    # A faulty config is reported by whoever uses it.
    with suppress(UserError):
        values = resolved(config)
        if lookup(values, _KEY) == _present_candidates() and not values.get("fresh"):
            released = _candidates_of_released_run(values)
            if released:
                OmegaConf.update(config, _KEY, released, merge=False)


def _present_candidates() -> Any:
    preset = files("runner_conf") / "optimization" / "auto.yaml"
    return yaml.safe_load(preset.read_text(encoding="utf-8"))["candidates"]["size"]


def _candidates_of_released_run(values: Node) -> Any:
    """Return the released candidates if they lead to a run that exists, and else None."""
    settings = check(values)
    folders = [Path(settings.run)] if settings.run else [path for path, _ in namesakes(settings)]
    released = next(filter(None, map(_released_candidates, folders)), None)
    if released is None:
        return None
    if settings.run:
        return released
    if RunDirectory(directory_for(settings)).state(strict=False):
        return None
    as_released = copy.deepcopy(values)
    as_released["optimization"]["candidates"]["size"] = released
    if RunDirectory(directory_for(check(as_released))).state(strict=False):
        return released
    return None


def _released_candidates(folder: Path) -> Any:
    """Return the candidates in a run's saved config, if they are the released ones."""
    with suppress(UserError, OSError):
        candidates = lookup(load_yaml(RunDirectory(folder).config), _KEY)
        if are_released(candidates):
            return candidates
    return None
