"""Show Hydra a user's config folder, whose files are read with our own checks of the text."""

from pathlib import Path

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from runner.errors import UserError
from runner.parsing.yaml import load_yaml, read_yaml_text

_SUFFIXES = (".yaml", ".yml")


class UserFiles(ConfigSource):
    """Like Hydra's `file://`, but it takes `.yml`, and any encoding that editors save."""

    @staticmethod
    def scheme() -> str:
        return "user"

    def _file(self, config_path: str) -> Path | None:
        for suffix in ("", *_SUFFIXES):
            file = Path(self.path, config_path + suffix)
            if file.suffix in _SUFFIXES and file.is_file():
                return file
        return None

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        if file is None:
            raise UserError(f"{config_path}.yaml is not in {self.path}.")
        content = load_yaml(file)
        if not isinstance(content, dict | None):
            raise UserError(f'{file}: a config is a mapping, with lines of the form "key: value".')
        return ConfigResult(
            config=OmegaConf.create(content or {}),
            path=self.full_path(),
            provider=self.provider,
            header=self._get_header_dict(read_yaml_text(file)),
        )

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        # A folder without configs, such as weights/, must not turn `weights=w.pt` into a choice.
        folder = Path(self.path, config_path)
        if not folder.is_dir():
            return False
        if not config_path:
            return True
        patterns = [f"{depth}*{suffix}" for depth in ("", "*/") for suffix in _SUFFIXES]
        return any(any(folder.glob(pattern)) for pattern in patterns)

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        found = set()
        for entry in Path(self.path, config_path).iterdir():
            relative = str(Path(config_path, entry.name))
            if entry.name.startswith("."):
                continue
            if results_filter != ObjectType.CONFIG and self.is_group(relative):
                found.add(entry.name)
            if results_filter != ObjectType.GROUP and self.is_config(relative):
                found.add(entry.stem)
        return sorted(found)
