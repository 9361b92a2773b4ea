"""Resolve a config's interpolations, and report all the values that it lacks together."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError, MissingMandatoryValue, OmegaConfBaseException

from runner.errors import refuse

# Lists the top-level keys that belong to the user's own project. Only interpolations read them.
PROJECT_KEYS = "project_keys"

KeyPath = tuple[Any, ...]


def leaves(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each scalar in nested dicts and lists, with the keys that lead to it."""
    if isinstance(node, list):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        yield path, node
        return
    for key, item in node.items():
        yield from leaves(item, (*path, key))


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def unresolved(config: DictConfig) -> dict[str, Any]:
    """Return all keys but `hydra` as plain values, with interpolations as text."""
    keys = [str(key) for key in config if key != "hydra"]
    plain: Any = OmegaConf.to_container(OmegaConf.masked_copy(config, keys))
    return dict(plain)


def value_at(config: DictConfig, path: KeyPath) -> Any:
    """Resolve one value, and all that is inside it."""
    value: Any = config
    for key in path:
        value = value[key]
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    return value


def resolve_own_keys(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Resolve the keys that the runner reads, and leave out those of the user's project."""
    left_out = {PROJECT_KEYS, *(raw.get(PROJECT_KEYS) or ())}
    own = {key: value for key, value in raw.items() if key not in left_out}
    config = OmegaConf.create(dict(raw))
    try:
        return {key: value_at(config, (key,)) for key in own}
    except OmegaConfBaseException:
        refuse(_problems(config, own))
        raise


def _problems(config: DictConfig, own: dict[str, Any]) -> Iterator[str]:
    for path, text in leaves(own):
        try:
            value_at(config, path)
        except OmegaConfBaseException as error:
            yield _explain(dotted(path), text, error)


def _explain(key: str, text: str, error: OmegaConfBaseException) -> str:
    if isinstance(error, MissingMandatoryValue):
        return f"{key}: has no value. Set it with {key}=..."
    cause = str(error).splitlines()[0]
    variable = re.search(r"Environment variable '(.+)' not found", cause)
    if variable:
        return f"{key}: {text} needs the environment variable {variable[1]}. Set it, or {key}=..."
    missing = re.search(r"Missing mandatory value: (\S+)", cause)
    if missing:
        return f"{key}: {text} needs {missing[1]}, which has no value. Set it with {missing[1]}=..."
    if isinstance(error, InterpolationKeyError):
        return (
            f"{key}: {cause}. Set {key}=..., or bring in the file that has that key, with "
            "+GROUP=OPTION or --config-name."
        )
    return f"{key}: {cause}. Set it with {key}=..."
