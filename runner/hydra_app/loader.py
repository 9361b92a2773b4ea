"""Compose a job's config: Hydra's own steps, and then ours."""

from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from runner.config.settings import TOP_LEVEL_KEYS, is_under
from runner.config.targets import import_plugins
from runner.errors import UserError, suggest
from runner.hydra_app import (
    exporter_keys,
    extra_keys,
    paths,
    released_search,
    resolvers,
    revisions,
    rule_overrides,
    saved_run,
    unused_overrides,
)
from runner.hydra_app.explanations import explain
from runner.hydra_app.project import ProjectRepository

# Keys in these groups are checked by name later, so one that the YAML does not list needs no "+".
_OPEN_GROUPS = ("trainer.", "optimization.", "data.", "optimizer.", "scheduler.", "objective.")
# The keys that say whether the command starts from a run's saved config, and from which.
_LOCATING_KEYS = ("run", "task", "name", "output_root")


class Loader(ConfigLoaderImpl):
    """Launchers send the loader to their workers, so sweep jobs compose just as single runs do."""

    def __init__(self, config_search_path: ConfigSearchPath) -> None:
        super().__init__(config_search_path)
        # The values of `${now:...}`, which are the same in all jobs of a command.
        self._times: dict[Any, str] = {}

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        """Compose the config, and turn Hydra's errors into ones that name a fix."""
        paths.register_resolver()
        resolvers.register_hydra_resolver()
        try:
            parsed = _parse(overrides)
            _refuse_swept_report(parsed)
            if validate_sweep_overrides:
                self.validate_sweep_overrides_legal(parsed, run_mode, from_shell)
            return self._compose(config_name, parsed, run_mode)
        except (HydraException, OmegaConfBaseException) as error:
            raise UserError(explain(error, self, config_name, overrides)) from error

    def _compose(self, name: str | None, overrides: list[Override], mode: RunMode) -> DictConfig:
        unswept = [override for override in overrides if not override.is_sweep_override()]

        # 1. Compose from the files. A saved config has other keys, so overrides of keys wait.
        early = overrides
        if any(override.key_or_group in ("run", "hydra.run.dir") for override in unswept):
            early = [override for override in overrides if self._locates_run(override)]
        config = self._from_files(name, early, mode)

        # 2. On an existing run, start from the config that it was made with.
        saved = saved_run.load(config)
        if saved is not None:
            config = self._from_saved(name, config, saved, unswept)
        else:
            if len(early) < len(overrides):
                config = self._from_files(name, overrides, mode)
            _apply_rules(config, unswept)

        # 3. Hydra has seen the overrides rewritten, but commands are printed as they were typed.
        config.hydra.overrides.task = [
            override.input_line for override in overrides if not override.is_hydra_override()
        ]
        values = [override for override in unswept if not self._is_choice(override)]
        choices = [override for override in unswept if override not in values]
        with open_dict(config):
            exporter_keys.follow_command(config, choices)
            self._drop_unchosen_loggers(config, values)
            _finish(config, values)
            revisions.pin_pretrained(config)
            released_search.keep_for_released_run(config)
        unused_overrides.refuse_data_arguments(config, values)
        return config

    def _from_files(self, name: str | None, overrides: list[Override], mode: RunMode) -> DictConfig:
        lines = self._for_hydra(overrides)
        config = super().load_configuration(name, lines, mode, validate_sweep_overrides=False)
        OmegaConf.update(config, resolvers.FINDINGS, {}, force_add=True)
        OmegaConf.get_cache(config)["now"] = self._times
        return config

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> tuple[list[Override], ProjectRepository]:
        parsed = _parse(overrides)
        repository = self._new_repository(config_name)
        self._process_config_searchpath(config_name, parsed, repository)
        return parsed, repository

    def _new_repository(self, config_name: str | None) -> ProjectRepository:
        return ProjectRepository(self.repository, config_name)

    def _from_saved(
        self, name: str | None, composed: DictConfig, saved: DictConfig, overrides: list[Override]
    ) -> DictConfig:
        """Lay the overrides over a run's saved config. Refuse those that ask for another model."""
        config = self._overlay(name, composed, saved, overrides)
        if config.get("task", "train") in ("train", "plan"):
            return config
        saved_run.refuse_another_model(saved, config)

        # An experiment describes a training, and this run's training is over.
        experiments = [override for override in overrides if self._is_experiment(override)]
        if not experiments:
            return config
        others = [override for override in overrides if override not in experiments]
        without = self._overlay(name, composed, saved, others)
        saved_run.refuse_another_experiment(without, config, experiments)
        return without

    def _overlay(
        self, name: str | None, composed: DictConfig, saved: DictConfig, overrides: list[Override]
    ) -> DictConfig:
        own = [override for override in overrides if not override.is_hydra_override()]
        choices = [override for override in own if self._is_choice(override)]
        values = [override for override in own if override not in choices]
        chosen, groups = self._compose_choices(name, choices)
        config = saved_run.as_config(composed, saved, chosen, groups)

        # Whether the saved config has a key already is not the user's concern: "+" always works.
        lines = self._for_hydra(values)
        lines = ["++" + line.lstrip("+") if line.startswith("+") else line for line in lines]
        self._apply_overrides_to_config(_parse(lines), config)
        _apply_rules(config, values)
        return config

    def _compose_choices(
        self, name: str | None, choices: list[Override]
    ) -> tuple[DictConfig, set[str]]:
        """Compose only the files that these choices bring in. Also return the groups chosen."""
        if not choices:
            return DictConfig({}), set()
        lines = self._for_hydra(choices)
        parsed, repository = self._parse_overrides_and_create_caching_repo(name, lines)
        listed = create_defaults_list(
            repository, name, parsed, prepend_hydra=True, skip_missing=False
        )
        groups = {*listed.overrides.override_choices, *(choice.key_or_group for choice in choices)}
        left_alone = {"hydra", *listed.overrides.known_choices} - groups
        files = [
            file
            for file in listed.defaults
            if "/" in str(file.config_path)
            and str(file.config_path).split("/")[0] not in left_alone
        ]
        return self._compose_config_from_defaults_list(files, repository), groups

    def _drop_unchosen_loggers(self, config: DictConfig, values: list[Override]) -> None:
        """Experiments often set `logger.wandb.tags` and the like, in case that logger is chosen."""
        node = OmegaConf.select(config, "logger", throw_on_resolution_failure=False)
        if not isinstance(node, DictConfig):
            return
        for name, entry in node.items_ex(resolve=False):
            if not isinstance(entry, DictConfig) or "_target_" in entry:
                continue
            is_typed = any(is_under(value.key_or_group, f"logger.{name!s}") for value in values)
            if not is_typed and self.repository.config_exists(f"logger/{name!s}"):
                del node[name]

    def _is_choice(self, override: Override) -> bool:
        """Tell whether an override chooses among the files of a group, as `model=mlp` does."""
        if override.is_delete() or not self.repository.group_exists(override.key_or_group):
            return False
        return override.is_sweep_override() or not isinstance(override.value(), dict)

    def _is_experiment(self, override: Override) -> bool:
        """Tell whether an override chooses a file that may set any key, as `experiment=` does."""
        return self._is_choice(override) and not is_under(
            override.key_or_group.replace("/", "."), "hydra", *TOP_LEVEL_KEYS
        )

    def _locates_run(self, override: Override) -> bool:
        if override.key_or_group in _LOCATING_KEYS or override.is_hydra_override():
            return True
        return self._is_choice(override)

    def _for_hydra(self, overrides: list[Override]) -> list[str]:
        """Write overrides as Hydra takes them. It never sees those of per-module rules."""
        lines = []
        for override in overrides:
            key = override.key_or_group
            line = str(override.input_line)
            if rule_overrides.table_of(key):
                continue
            if line == f"{key}=null" and self.repository.group_exists(key):
                line = self._choose_nothing(key)
            elif line.startswith(_OPEN_GROUPS):
                line = f"++{line}"
            lines.append(line)
        return lines

    def _choose_nothing(self, group: str) -> str:
        """Translate `group=null`, on which Hydra would end with a traceback."""
        is_list = group in ("callbacks", "exporters")
        if is_list or group.split("/")[0] not in ("hydra", *TOP_LEVEL_KEYS):
            return f"{group}=[]"
        options = self.get_group_options(group)
        if "none" not in options:
            raise UserError(f"{group}: can't be null.{suggest('', options)}")
        return f"{group}=none"


def _parse(lines: list[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(lines)


def _refuse_swept_report(overrides: list[Override]) -> None:
    if not any(override.input_line == "task=report" for override in overrides):
        return
    for override in overrides:
        if override.is_sweep_override():
            raise UserError(
                f"{override.input_line}: task=report covers all runs under output_root, and "
                "sweeps nothing. Remove this override."
            )


def _finish(config: DictConfig, values: list[Override]) -> None:
    """Make the job's part of the config stand without the `hydra` part, in place."""
    for key in ("callbacks", "logger", "exporters"):
        if OmegaConf.select(config, key, default={}, throw_on_resolution_failure=False) is None:
            config[key] = {}

    interpolated = extra_keys.interpolated_keys(config)
    stray = extra_keys.accept(config, interpolated, values)
    varying = resolvers.fix_values(config)
    if resolvers.run_directory_varies(config):
        varying.append("hydra.run.dir")
    findings = {"interpolated": interpolated, "stray": stray, "varying": varying}
    OmegaConf.update(config, resolvers.FINDINGS, findings, force_add=True)

    paths.take_run_directory(config)
    paths.make_absolute(config)


def _apply_rules(config: DictConfig, overrides: list[Override]) -> None:
    """Apply the overrides of per-module rules. Plugins come first: they may add methods."""
    with open_dict(config):
        if isinstance(config.get("plugins"), str):
            config.plugins = [config.plugins]
        modules = []
        if OmegaConf.is_list(config.get("plugins")):
            modules = [str(name) for name in config.plugins]
        import_plugins(modules)
        rule_overrides.apply_all(config, overrides)
