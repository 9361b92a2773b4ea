"""Join the primary config of the user's own Hydra project with ours.

Such a project's files refer to keys and groups that only its primary config brings in, such as
`paths` and `tags`. docs/hydra-projects.md says what is taken from it.
"""

import copy
import dataclasses
from contextlib import suppress

from hydra._internal.config_repository import CachingConfigRepository, IConfigRepository
from hydra.core.default_element import GroupDefault, InputDefault
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from runner.config.resolving import PROJECT_KEYS
from runner.config.settings import TOP_LEVEL_KEYS
from runner.errors import UserError

PRIMARY = "runner"
_USUAL_PRIMARY_NAMES = ("train", "config", "main")
_REQUIRED_KEYS = {"model", "data", "optimizer"}
_OUR_NAMES = {*TOP_LEVEL_KEYS, "experiment"}
# A run is found again by its directory's name, and its log is part of it, so these stay ours.
_OUR_HYDRA_KEYS = ("run", "sweep", "mode", "job_logging", "hydra_logging")


class ProjectRepository(CachingConfigRepository):
    """Serves the joined config under the name of the command's primary config."""

    def __init__(self, delegate: IConfigRepository, primary_name: str | None) -> None:
        super().__init__(delegate)
        self._primary_name = primary_name

    def load_config(self, config_path: str) -> ConfigResult | None:
        if config_path != self._primary_name:
            return super().load_config(config_path)
        # Under a key of its own, since ours is cached under its name. A sweep's jobs share both.
        if "joined" not in self.cache:
            self.cache["joined"] = self._load_primary(config_path)
        return self.cache["joined"]

    def _load_primary(self, name: str) -> ConfigResult | None:
        named = super().load_config(name)
        if named is None:
            return None
        if name == PRIMARY:
            found = self._find_projects_primary()
            if found is None:
                return named
            return self._join(named, self._only_extras(found))

        ours = super().load_config(PRIMARY)
        if ours is None or not _is_for_another_app(named):
            return named
        return self._join(ours, named)

    def _find_projects_primary(self) -> ConfigResult | None:
        for name in _USUAL_PRIMARY_NAMES:
            # A file of such a name may be no Hydra config at all.
            with suppress(UserError, ValueError):
                found = super().load_config(name)
                if found is not None and _is_for_another_app(found):
                    return found
        return None

    def _only_extras(self, theirs: ConfigResult) -> ConfigResult:
        """Drop all that we have too, so that the command and our defaults decide it."""
        defaults: list[InputDefault] = []
        for default in copy.deepcopy(theirs.defaults_list or []):
            if not isinstance(default, GroupDefault) or default.is_override():
                continue
            if default.group == "experiment":
                default.value = None  # It stays to mark the place of ours.
            elif str(default.group).split("/")[0] in _OUR_NAMES:
                continue
            # The user did not name this file, so nothing that it lacks may stop the command.
            default.optional = True
            if default.value == "???":
                default.value = None
            defaults.append(default)
        assert isinstance(theirs.config, DictConfig)
        keys = [str(key) for key in theirs.config if key not in _OUR_NAMES]
        config = OmegaConf.masked_copy(theirs.config, keys)
        return dataclasses.replace(theirs, config=config, defaults_list=defaults)

    def _join(self, ours: ConfigResult, theirs: ConfigResult) -> ConfigResult:
        config = copy.deepcopy(theirs.config)
        assert isinstance(config, DictConfig)
        for key, value in config.items_ex(resolve=False):
            # To such projects `seed: null` means "any", and here that is our default.
            if value is None and key in _OUR_NAMES:
                del config[key]
        _drop_our_hydra_keys(config.get("hydra"))
        config[PROJECT_KEYS] = sorted(_names_in(theirs) - _OUR_NAMES - {"hydra"})

        their_defaults = [d for d in theirs.defaults_list or [] if not _chooses_logging(d)]
        for default in their_defaults:
            if isinstance(default, GroupDefault) and default.group == "hydra" and default.value:
                self._trim_hydra_file(f"hydra/{default.value}")
        return dataclasses.replace(
            ours,
            config=OmegaConf.merge(ours.config, config),
            defaults_list=_join_defaults(ours.defaults_list or [], their_defaults),
        )

    def _trim_hydra_file(self, config_path: str) -> None:
        """Take our keys out of the cached copy of a file in the project's `hydra/` folder."""
        file = super().load_config(config_path)
        if file is not None:
            _drop_our_hydra_keys(file.config)
            file.defaults_list = [d for d in file.defaults_list or [] if not _chooses_logging(d)]


def _is_for_another_app(primary: ConfigResult) -> bool:
    """Tell a project's primary config from one that is written for the runner, or saved by it."""
    for default in primary.defaults_list or []:
        if not isinstance(default, GroupDefault) and not default.is_self():
            name = str(default.get_name()).strip("/").removesuffix(".yaml")
            if name == PRIMARY:
                return False
    names = _names_in(primary) - {"hydra"}
    if not names >= _REQUIRED_KEYS:
        return True
    return "optimization" not in names and not names <= _OUR_NAMES


def _names_in(primary: ConfigResult) -> set[str]:
    """Collect the top-level keys of a primary config, and those that its groups fill."""
    names = {str(key) for key in primary.config}
    for default in primary.defaults_list or []:
        if isinstance(default, GroupDefault):
            package = default.package or str(default.group)
            names.add(package.strip("/").replace("/", ".").split(".")[0])
    return names


def _join_defaults(ours: list[InputDefault], theirs: list[InputDefault]) -> list[InputDefault]:
    """List our groups that the project lacks, and then its own in their order."""
    their_groups = {_group_of(default) for default in theirs}
    ours = [d for d in ours if d.is_self() or _group_of(d) not in their_groups]
    if any(default.is_self() for default in theirs) and not theirs[0].is_self():
        ours = [default for default in ours if not default.is_self()]
    else:
        theirs = [default for default in theirs if not default.is_self()]

    # An experiment is laid over the groups, and Hydra wants `override` entries last.
    joined = [*ours, *theirs]
    experiment = [default for default in ours if _group_of(default) == "experiment"]
    overrides = [default for default in theirs if default.is_override()]
    last = [*experiment, *overrides]
    return [*(default for default in joined if default not in last), *last]


def _group_of(default: InputDefault) -> str | None:
    if isinstance(default, GroupDefault):
        return default.group
    return None


def _chooses_logging(default: InputDefault) -> bool:
    return str(_group_of(default)).split("/")[-1] in ("job_logging", "hydra_logging")


def _drop_our_hydra_keys(node: object) -> None:
    if not isinstance(node, DictConfig):
        return
    for key in _OUR_HYDRA_KEYS:
        if key in node.keys():  # noqa: SIM118 (`in node` would resolve the value)
            del node[key]
    if isinstance(node.get("job"), DictConfig):
        node.job.pop("chdir", None)
