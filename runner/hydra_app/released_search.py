"""Let a search that the first release began go on with the preset that it had then.

Its candidates are part of the run's identity. Its checkpoints of fine-tuning fit only the recipe
that those gave, without a margin.
"""

import copy
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf, open_dict

from runner.config.settings import Node, check, lookup, resolved
from runner.errors import UserError
from runner.parsing.yaml import load_yaml
from runner.runs import digests
from runner.runs.directory import RunDirectory
from runner.runs.locating import directory_for, namesakes

_KEY = "optimization.candidates.size"
_DIGEST_OF_RELEASED_CANDIDATES = "29d34d7f0360cbb2"


def keep_for_released_run(config: DictConfig) -> None:
    """Undo what the preset has gained since, if the same command has a run of that release."""
    if OmegaConf.select(config, _KEY, throw_on_resolution_failure=False) is None:
        return
    # A faulty config is reported by whoever uses it.
    with suppress(UserError):
        values = resolved(config)
        if values.get("fresh"):
            return
        candidates = _candidates_of_released_run(values)
        if candidates is None:
            return
        OmegaConf.update(config, _KEY, candidates, merge=False)
        if lookup(values, "optimization.confidence") is None:
            with open_dict(config):
                config.optimization.pop("confidence", None)


def as_released(values: Node) -> list[Node]:
    """Return the config with the released preset's candidates, if a run of its name has them."""
    if lookup(values, _KEY) != _present_candidates():
        return []
    for folder in _folders(values):
        stored = _released_candidates(folder)
        if digests.of_value(stored).startswith(_DIGEST_OF_RELEASED_CANDIDATES):
            changed = copy.deepcopy(values)
            changed["optimization"]["candidates"]["size"] = stored
            return [changed]
    return []


def _candidates_of_released_run(values: Node) -> Any:
    """Return the candidates with which the command leads to a released run, and else None."""
    if not any(map(_released_candidates, _folders(values))):
        return None
    choices = [values, *as_released(values)]
    if check(values).run:
        return lookup(choices[-1], _KEY)
    for choice in choices:
        folder = directory_for(check(choice))
        if RunDirectory(folder).state(strict=False):
            return lookup(choice, _KEY) if _released_candidates(folder) else None
    return None


def _folders(values: Node) -> list[Path]:
    settings = check(values)
    return [Path(settings.run)] if settings.run else [path for path, _ in namesakes(settings)]


def _present_candidates() -> Any:
    preset = files("runner_conf") / "optimization" / "auto.yaml"
    return yaml.safe_load(preset.read_text(encoding="utf-8"))["candidates"]["size"]


def _released_candidates(folder: Path) -> Any:
    """Return the candidates in a run's saved config, if it is from before the key `confidence`."""
    with suppress(UserError, OSError):
        saved = load_yaml(RunDirectory(folder).config)
        candidates = lookup(saved, _KEY)
        if candidates and "confidence" not in lookup(saved, "optimization"):
            return candidates
    return None
