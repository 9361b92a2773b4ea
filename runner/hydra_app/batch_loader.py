"""Compose the configs of many jobs in less time than Hydra takes for each."""

import logging
from copy import deepcopy
from typing import Any

from hydra._internal.config_repository import CachingConfigRepository, IConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig

from runner.hydra_app import unused_overrides
from runner.hydra_app.loader import Loader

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
        for warning in unused_overrides.warnings(config):
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s", warning)
        return config

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> tuple[list[Override], CachingConfigRepository]:
        parsed = OverridesParser.create().parse_overrides(overrides)
        repository = CachingConfigRepository(self.repository)
        repository.cache = self._parsed
        self._process_config_searchpath(config_name, parsed, repository)
        return parsed, repository

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        key = f"{default.config_path}@{default.package}"
        if key not in self._parsed:
            self._parsed[key] = super()._load_single_config(default, repo)
        # Merging takes the nodes that it is given into the job's config.
        return deepcopy(self._parsed[key])  # type: ignore[no-any-return]
