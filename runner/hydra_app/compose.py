"""Setting Hydra up, for the command and for Python callers alike."""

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
from runner.hydra_app.loader import Loader
from runner.hydra_app.user_files import UserFiles

PRIMARY = "runner"


def make_hydra(config_dirs: Sequence[str | Path] = ()) -> Hydra:
    """Users' folders come first, so their files replace ours, as ours replace Hydra's."""
    version.setbase("1.3")
    standard = create_config_search_path(None)
    SourcesRegistry.instance().register(UserFiles)
    search_path = ConfigSearchPathImpl()
    for folder in config_dirs:
        if not Path(folder).expanduser().is_dir():
            raise UserError(f'--config-dir: "{folder}" is not a folder. Check the path.')
        search_path.append("command-line", f"user://{Path(folder).expanduser().absolute()}")
    search_path.append("main", "pkg://runner_conf")
    for element in standard.get_path():
        search_path.append(element.provider, element.path)
    return Hydra(task_name=PRIMARY, config_loader=Loader(search_path))


def compose(overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> DictConfig:
    """The checked config that the command makes from these overrides and this `--config-dir`."""
    loader = make_hydra([config_dir] if config_dir else []).config_loader
    config = loader.load_configuration(PRIMARY, list(overrides), RunMode.RUN, from_shell=False)
    with open_dict(config):
        del config["hydra"]
    check(resolved(config))
    return config
