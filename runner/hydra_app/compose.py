"""Set Hydra up, for the command and for Python callers alike."""

import logging
from collections.abc import Sequence
from pathlib import Path

from hydra import version
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.types import RunMode
from omegaconf import DictConfig, open_dict

from runner.config.settings import check, resolved
from runner.errors import UserError
from runner.hydra_app import review
from runner.hydra_app.loader import Loader
from runner.hydra_app.project import PRIMARY
from runner.hydra_app.user_files import UserFiles

__all__ = ["PRIMARY", "compose", "make_hydra"]

log = logging.getLogger(__name__)


def make_hydra(config_dirs: Sequence[str | Path] = ()) -> Hydra:
    """Build Hydra with our loader. Users' files replace ours, as ours replace Hydra's."""
    version.setbase("1.3")
    hydras_own = create_config_search_path(None)
    SourcesRegistry.instance().register(UserFiles)
    search_path = ConfigSearchPathImpl()
    for folder in config_dirs:
        path = Path(folder).expanduser().absolute()
        if not path.is_dir():
            raise UserError(f'--config-dir: "{folder}" is not a folder. Check the path.')
        search_path.append("command-line", f"user://{path}")
    search_path.append("main", "pkg://runner_conf")
    for element in hydras_own.get_path():
        search_path.append(element.provider, element.path)
    return Hydra(task_name=PRIMARY, config_loader=Loader(search_path))


def compose(overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> DictConfig:
    """Compose and check the config, as the command does for these overrides and `--config-dir`."""
    folders = [config_dir] if config_dir else []
    loader = make_hydra(folders).config_loader
    config = loader.load_configuration(PRIMARY, list(overrides), RunMode.RUN, from_shell=False)
    check(resolved(config))
    for warning in review.warnings(config):
        log.warning("%s", warning)
    with open_dict(config):
        del config["hydra"]
    return config
