"""Tell the top-level keys of the user's own project from misspelt keys of ours."""

import re
from difflib import get_close_matches

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from runner.config.resolving import PROJECT_KEYS, unresolved
from runner.config.settings import TOP_LEVEL_KEYS

_INTERPOLATED_KEY = re.compile(r"\$\{(?:oc\.select:)?\s*\.*([\w.]+)\s*[},\[]")
# "sed" is this near to "seed", and "tags" is not to "task".
_MISSPELT_FROM = 0.8


def interpolated_keys(config: DictConfig) -> list[str]:
    """List the dotted keys that the interpolations of a job's config read."""
    return sorted(set(_INTERPOLATED_KEY.findall(repr(unresolved(config)))))


def accept(config: DictConfig, interpolated: list[str], values: list[Override]) -> list[str]:
    """List the project's own keys under `project_keys`, and return those that nothing reads.

    A key that stays unlisted is refused when the config is checked. `values` are the overrides
    that set a key.
    """
    declared = set(config.get(PROJECT_KEYS) or ())
    read = {key.split(".")[0] for key in interpolated}
    typed = {override.key_or_group.split(".")[0] for override in values}
    accepted = []
    stray = []
    for key in map(str, config):
        if key in (*TOP_LEVEL_KEYS, "hydra", PROJECT_KEYS):
            continue
        if key in declared or key in read:
            accepted.append(key)
        elif key not in typed and not get_close_matches(key, TOP_LEVEL_KEYS, cutoff=_MISSPELT_FROM):
            accepted.append(key)
            stray.append(key)
    if accepted or declared:
        config[PROJECT_KEYS] = accepted
    return stray
