"""Hydra's config loader, with the overrides that the product adds and errors that name a fix."""

import copy
import re
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from runner import registry
from runner.config.settings import PATH_KEYS, check, resolved
from runner.config.targets import import_plugins
from runner.errors import UserError, suggest
from runner.hydra_app import rule_overrides
from runner.parsing.yaml import load_yaml
from runner.runs.directory import directory_for

# Their keys are checked by name later, so a key that the YAML does not list needs no "+".
_OPEN = ("trainer.", "optimization.", "data.", "optimizer.", "scheduler.", "objective.")
# What a command on an existing run decides for itself, whatever the run was made with.
_OWN = ("task", "run", "predict")
_OF_THE_EXTRA = ("joblib", "submitit_local", "submitit_slurm")


def register_resolver() -> None:
    def run_directory(part: str = "", *, _root_: DictConfig) -> str:
        directory = directory_for(check(resolved(_root_)))
        return directory.name if part == "name" else str(directory)

    OmegaConf.register_new_resolver("run_directory", run_directory, replace=True)


class Loader(ConfigLoaderImpl):
    """Launchers send it to their workers, so sweep jobs compose just as single runs do."""

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        register_resolver()
        try:
            parsed = OverridesParser.create().parse_overrides(overrides)
            swept = [o.input_line for o in parsed if o.is_sweep_override()]
            if swept and "task=report" in overrides:
                raise UserError(
                    f"{swept[0]}: task=report covers all runs under output_root, and sweeps "
                    "nothing. Remove this override."
                )
            if validate_sweep_overrides:
                self.validate_sweep_overrides_legal(parsed, run_mode, from_shell)
            lines = [
                self._rewrite(o)
                for o in parsed
                if not rule_overrides.table_of(o.key_or_group) and o.input_line != "experiment=null"
            ]
            config = super().load_configuration(config_name, lines, run_mode, from_shell, False)
            config.hydra.overrides.task = [
                o.input_line for o in parsed if not o.is_hydra_override()
            ]
            single = [o for o in parsed if not o.is_sweep_override()]
            with open_dict(config):
                named = bool(config.get("run"))
                _take_run_directory(config)
                saved = _saved_config(config, named)
                if saved is not None:
                    _start_from(saved, config, single)
                import_plugins(_plugins(config))
                _apply_module_rules(config, single)
                if saved is not None and config.task not in ("train", "plan"):
                    _refuse_another_recipe(saved, config)
                _settle_paths(config)
        except (HydraException, OmegaConfBaseException) as error:
            raise UserError(self._explain(error, config_name, overrides)) from error
        return config

    def _rewrite(self, override: Override) -> str:
        key, line = override.key_or_group, str(override.input_line)
        if line == f"{key}=null" and self.repository.group_exists(key):
            options = self.get_group_options(key)
            if key == "callbacks":
                return "callbacks=[]"
            if "none" not in options:
                raise UserError(f"{key}: can't be null.{suggest('', options)}")
            return f"{key}=none"
        return f"++{line}" if line.startswith(_OPEN) else line

    def _explain(self, error: Exception, config_name: str | None, overrides: list[str]) -> str:
        text = str(error).split("\nConfig search path")[0].strip()
        if isinstance(error, OverrideParseException):
            key, _, value = error.override.partition("=")
            return (
                f"The override {error.override} can't be read: {text.splitlines()[0]}. Quote a "
                f'value that has spaces, accents, brackets or "=": "{key}=\'{value}\'"'
            )
        if isinstance(error, MissingConfigException) and "/" in (error.missing_cfg_file or ""):
            group, _, option = str(error.missing_cfg_file).rpartition("/")
            options = self.get_group_options(group)
            if group == "hydra/launcher" and option in _OF_THE_EXTRA:
                return f'{group}={option} needs the "sweep" extra: pip install ".[sweep]"'
            return f'{group}: there is no option "{option}".{suggest(option, options)}'
        if unknown := re.match(r"Could not override '([\w.]+)'\.\nTo append", text):
            parent, _, name = unknown[1].rpartition(".")
            others = [o for o in overrides if not o.startswith(f"{unknown[1]}=")]
            config = self.load_configuration(config_name, others, RunMode.MULTIRUN, False, False)
            node = OmegaConf.select(config, parent) if parent else config
            known = [*(node if isinstance(node, DictConfig) else ())]
            known += [] if parent else self.list_groups("")
            return f"{unknown[1]}: unknown key.{suggest(name, dict.fromkeys(known))}" + (
                f" To add a new one, write +{unknown[1]}=..." if parent else ""
            )
        cause = str(error.__cause__ or "").split("\n")[0]
        return f"{text} {cause}".strip()


def _plugins(config: DictConfig) -> list[str]:
    names = config.get("plugins") or []
    if isinstance(names, str):
        names = config.plugins = [names]
    return [str(name) for name in names] if OmegaConf.is_list(config.get("plugins")) else []


def _take_run_directory(config: DictConfig) -> None:
    """`hydra.run.dir` and `run` say the same; the job's config keeps it as `run`."""
    raw: Any = OmegaConf.to_container(config.hydra.run)
    if raw["dir"] != "${run_directory:}":
        config.run = str(config.hydra.run.dir)
    if config.hydra.mode == RunMode.MULTIRUN and config.get("run"):
        raise UserError(
            "hydra.run.dir and run name one directory, so they can't serve a sweep. "
            "Set output_root instead."
        )


def _saved_config(config: DictConfig, named: bool) -> DictConfig | None:
    """Work on an existing run starts from the config that it was made with.

    `hydra.run.dir` only says where to write, so unlike `run` it may name a new directory.
    """
    if not config.get("run") or config.get("task") == "report":
        return None
    folder = Path(config.run).expanduser()
    if (folder / "run.json").is_file() and (named or config.get("task") != "train"):
        return DictConfig(load_yaml(folder / "config.yaml"))
    if named:
        raise UserError(f'run: "{config.run}" is no run directory: it has no run.json.')
    return None


def _start_from(saved: DictConfig, config: DictConfig, overrides: list[Override]) -> None:
    merged = copy.deepcopy(saved)
    own = _OWN if config.task == "train" else (*_OWN, "resume")
    for key in (*own, *(override.key_or_group for override in overrides)):
        if key.split(".")[0] in merged and not rule_overrides.table_of(key):
            OmegaConf.update(merged, key, OmegaConf.select(config, key), merge=False)
    for name in merged:
        config[name] = merged[name]


def _refuse_another_recipe(saved: DictConfig, config: DictConfig) -> None:
    if config.optimization != saved.optimization:
        raise UserError(
            f"optimization: {config.run} was compressed with another recipe, and "
            f"task={config.task} uses its packed model. Leave the recipe out, or train with it."
        )


def _apply_module_rules(config: DictConfig, overrides: list[Override]) -> None:
    for override in overrides:
        if table := rule_overrides.table_of(override.key_or_group):
            node = OmegaConf.select(config, table)
            rules: Any = OmegaConf.to_container(node) if OmegaConf.is_dict(node) else None
            path, methods = override.key_or_group[len(table) + 1 :], registry.methods.names()
            if override.is_delete():
                rules = rule_overrides.delete(rules, path, methods)
            else:
                rules = rule_overrides.apply(rules, path, override.value(), methods)
            config.optimization[table.split(".")[1]] = rules


def _settle_paths(config: DictConfig) -> None:
    """Expand `~`, and keep relative paths true when Hydra is told to change the directory."""
    for key in (*PATH_KEYS, "output_root", "run", "predict.input", "predict.output"):
        value = OmegaConf.select(config, key, throw_on_resolution_failure=False)
        if isinstance(value, str) and (value.startswith("~") or config.hydra.job.chdir):
            OmegaConf.update(config, key, str(Path(value).expanduser().absolute()))
