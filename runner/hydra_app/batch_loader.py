"""Compose the configs of many jobs in less time than Hydra takes for each."""

import logging
from copy import deepcopy
from typing import Any

from hydra._internal.config_repository import IConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import ResultDefault
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig

from runner.hydra_app import review
from runner.hydra_app.loader import Loader
from runner.hydra_app.project import ProjectRepository

log = logging.getLogger(__name__)


class BatchLoader(Loader):
    """Parses each file once, so it is for one batch of jobs: it does not see later edits."""

    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self._parsed: dict[str, Any] = {}
        self._warned: set[str] = set()

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        """Compose one job, and log the warnings that no earlier job of the batch had."""
        config = super().load_sweep_config(master_config, sweep_overrides)
        for warning in review.warnings(config):
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s", warning)
        return config

    def _new_repository(self, config_name: str | None) -> ProjectRepository:
        repository = super()._new_repository(config_name)
        repository.cache = self._parsed
        return repository

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        key = f"{default.config_path}@{default.package}"
        if key not in self._parsed:
            self._parsed[key] = super()._load_single_config(default, repo)
        # Merging takes the nodes that it is given into the job's config.
        return deepcopy(self._parsed[key])  # type: ignore[no-any-return]
