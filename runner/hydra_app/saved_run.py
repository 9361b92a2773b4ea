"""Start a command on an existing run from the config that the run was made with."""

import copy
import filecmp
from pathlib import Path

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict

from runner.errors import UserError
from runner.hydra_app import paths
from runner.parsing.yaml import load_yaml

# What a command decides for itself, whatever the run was made with.
_OF_THE_COMMAND = ("task", "run", "fresh", "predict", "generate")


def load(config: DictConfig) -> DictConfig | None:
    """Read the saved config of the run that `config` names, if the command starts from it.

    `hydra.run.dir` only says where to write, so unlike `run` it may name a new directory.
    """
    directory = paths.chosen_directory(config)
    task = config.get("task", "train")
    if directory is None or task == "report":
        return None
    folder = Path(directory).expanduser()
    is_run = (folder / "run.json").is_file()
    if config.get("run") and not is_run:
        raise UserError(f'run: "{directory}" is no run directory: it has no run.json.')
    if not is_run or (task == "train" and not config.get("run")):
        return None

    file = folder / "config.yaml"
    content = load_yaml(file)
    if not (isinstance(content, dict) and "model" in content and "data" in content):
        raise UserError(
            f"{file} is damaged: it names no model and data. Name the run by the overrides that "
            "it was trained with instead."
        )
    return DictConfig(content)


def as_config(
    composed: DictConfig, saved: DictConfig, chosen: DictConfig, groups: set[str]
) -> DictConfig:
    """Return a copy of `composed` with the saved values, and `chosen` laid over them.

    `chosen` holds what the command's group choices set. Its `groups` replace the saved ones whole.
    """
    kept = [*_OF_THE_COMMAND]
    if composed.get("task", "train") != "train":
        kept.append("resume")

    config = copy.deepcopy(composed)
    with open_dict(config):
        for key in saved:
            if key in kept:
                continue
            config[key] = {} if key in groups else saved[key]
        for key in chosen:
            if key not in ("hydra", *_OF_THE_COMMAND):
                config.merge_with(OmegaConf.masked_copy(chosen, str(key)))
    return config


def refuse_another_model(saved: DictConfig, config: DictConfig) -> None:
    """Refuse a recipe or weights that are not those of the model which the task will use."""
    run = paths.chosen_directory(config)
    if config.get("optimization") != saved.get("optimization"):
        raise UserError(
            f"optimization: {run} was compressed with another recipe, and task={config.task} uses "
            "its packed model. Leave out the recipe or the experiment, or train with it."
        )
    if not _may_be_same_file(config.get("weights"), saved.get("weights")):
        raise UserError(
            f'weights: task={config.task} uses the model in {run}, not "{config.get("weights")}". '
            "Leave out weights. To use that file, name the model and the data in place of the run."
        )


def refuse_another_experiment(
    without: DictConfig, with_experiments: DictConfig, experiments: list[Override]
) -> None:
    """Refuse experiments that are about another model or other data than the run's."""
    for key in ("model._target_", "data._target_"):
        own = OmegaConf.select(without, key)
        asked = OmegaConf.select(with_experiments, key)
        if own != asked:
            typed = " ".join(str(experiment.input_line) for experiment in experiments)
            raise UserError(
                f"{typed}: it sets {key} to {asked}, but {paths.chosen_directory(without)} was "
                f"made with {own}. Leave out the experiment or the run."
            )


def _may_be_same_file(asked: str | None, saved: str | None) -> bool:
    """Compare two paths by content. A saved file that is gone may have moved to `asked`."""
    if asked == saved:
        return True
    if asked is None or saved is None:
        return False
    asked_path = Path(str(asked)).expanduser()
    saved_path = Path(saved)
    if asked_path.resolve() == saved_path.resolve() or not saved_path.exists():
        return True
    return asked_path.is_file() and filecmp.cmp(asked_path, saved_path, shallow=False)
