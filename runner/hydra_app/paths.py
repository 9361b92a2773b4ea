"""Connect Hydra's output directory with our run directory, and keep the config's paths true."""

from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from runner.config.settings import PATH_KEYS, RUN_DIRECTORY, check, resolved
from runner.errors import UserError
from runner.runs.locating import directory_for

_ALL_PATH_KEYS = (*PATH_KEYS, "output_root", "run", "predict.input", "predict.output")
# These hold the name of a model on a hub, or its folder.
_NAME_OR_FOLDER_KEYS = ("model.name", "data.pretrained")


def register_resolver() -> None:
    """Register `${run_directory:}`, by which conf/hydra/output names Hydra's directories."""

    def run_directory(part: str = "", *, _root_: DictConfig) -> str:
        directory = directory_for(check(resolved(_root_)))
        if part == "name":
            return directory.name
        return str(directory)

    OmegaConf.register_new_resolver("run_directory", run_directory, replace=True)


def chosen_directory(config: DictConfig) -> str | None:
    """Return the directory that `run` or `hydra.run.dir` names, if one does."""
    named = []
    if config.get("run"):
        named.append(str(config.run))
    unresolved: Any = OmegaConf.to_container(config.hydra.run)
    if unresolved["dir"] != "${run_directory:}":
        named.append(str(config.hydra.run.dir))
    if not named:
        return None

    if config.hydra.mode == RunMode.MULTIRUN:
        raise UserError(
            "hydra.run.dir and run name one directory, so they can't serve a sweep. "
            "Set output_root instead."
        )
    if len({Path(directory).expanduser().resolve() for directory in named}) > 1:
        raise UserError(
            f'run="{named[0]}" and hydra.run.dir="{named[1]}" both name the run directory. '
            "Leave one out."
        )
    return named[0]


def take_run_directory(config: DictConfig) -> None:
    """Copy `hydra.run.dir` into `run`, because the task gets the config without `hydra`."""
    directory = chosen_directory(config)
    if directory is not None:
        config.run = directory


def make_absolute(config: DictConfig) -> None:
    """Expand `~`, and keep relative paths true when Hydra is told to change the directory."""
    for key in (*_ALL_PATH_KEYS, *_NAME_OR_FOLDER_KEYS):
        value = OmegaConf.select(config, key, throw_on_resolution_failure=False)
        if not isinstance(value, str) or RUN_DIRECTORY in value:
            continue
        if key in _NAME_OR_FOLDER_KEYS and not _is_model_folder(config, key, value):
            continue
        if value.startswith("~") or config.hydra.job.chdir:
            OmegaConf.update(config, key, str(Path(value).expanduser().absolute()))


def _is_model_folder(config: DictConfig, key: str, value: str) -> bool:
    """To a class of the user's own, such a key may mean anything, so it stays as written."""
    group = key.split(".")[0]
    target = OmegaConf.select(config, f"{group}._target_", throw_on_resolution_failure=False)
    return str(target).startswith("runner_plugins.") and Path(value).expanduser().is_dir()
