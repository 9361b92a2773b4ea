"""Per-module optimization configs."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Annotated, Any, Self, TypeVar, cast

import attrs
from torch import nn

from runner import registry
from runner.compression.methods import Codec, Method, Pruner
from runner.compression.recipe import rules
from runner.errors import UserError, refuse, suggest
from runner.parsing.schema import Count, Range, structure
from runner.parsing.yaml import load_yaml

T = TypeVar("T")
Source = str | Path | IO[str] | IO[bytes]
_SECTIONS = ("global_config", "module_type_configs", "module_name_configs", "finetune")


def _plain(data: Any) -> Any:
    """A copy in dicts and lists, also of OmegaConf's containers."""
    if isinstance(data, Mapping):
        return {key: _plain(value) for key, value in data.items()}
    if isinstance(data, list | tuple) or type(data).__name__ == "ListConfig":
        return [_plain(value) for value in data]
    return data.as_dict() if isinstance(data, ModuleOptimizationConfig) else data


def _mapping(data: object, path: str) -> dict[Any, Any]:
    if data is None or isinstance(data, Mapping):
        return _plain(data) or {}
    raise UserError(f"{path}: {data!r} is not a mapping of keys to values.")


def _attempt(problems: list[str], build: Callable[..., T], *args: Any) -> T | None:
    try:
        return build(*args)
    except UserError as error:
        problems.extend(str(error).splitlines())
        return None


@attrs.frozen(kw_only=True)
class FinetuneConfig:
    """Training with compression in place. `distillation` weighs the float model's loss term."""

    epochs: Count = 0
    from_start: bool = False
    lr: Annotated[float, Range(above=0)] | None = None
    optimizer: dict[str, Any] | None = None
    scheduler: dict[str, Any] | None = None
    distillation: Annotated[float, Range(0, 1)] = 0.0
    temperature: Annotated[float, Range(above=0)] = 2.0


class ModuleOptimizationConfig:
    """The methods for one module, at most a pruner and a codec: `(quantize={"bits": 4})`."""

    def __init__(self, **methods: Mapping[str, Any] | None) -> None:
        self._read(methods, "module config")

    def _read(self, data: object, path: str) -> None:
        problems: list[str] = []
        self._data: dict[str, Any] = {}
        self.methods: dict[str, Method] = {}
        known = registry.methods.names()
        for name, settings in _mapping(data, path).items():
            if name not in known:
                problems.append(f"{path}.{name}: unknown method.{suggest(name, known)}")
            elif settings is not None:
                self._data[name] = settings
                if method := _attempt(problems, _method, name, settings, f"{path}.{name}"):
                    self.methods[name] = method
        for role in (Pruner, Codec):
            if len(names := [n for n, m in self.methods.items() if isinstance(m, role)]) > 1:
                problems.append(
                    f"{path}: {' and '.join(names)} are {role.__name__.lower()}s, and a weight "
                    "takes one. Remove the others, or set them to null."
                )
        refuse(problems)
        self.methods = dict(sorted(self.methods.items(), key=lambda m: isinstance(m[1], Codec)))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], path: str = "module config") -> Self:
        config = cls()
        config._read(data, path)
        return config

    @classmethod
    def from_yaml(cls, source: Source) -> Self:
        return cls.from_dict(load_yaml(source))

    def as_dict(self) -> dict[str, Any]:
        """The settings as they were given."""
        return _mapping(self._data, "")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModuleOptimizationConfig) and self.methods == other.methods

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={settings}" for name, settings in self._data.items())
        return f"ModuleOptimizationConfig({shown})"


Rule = ModuleOptimizationConfig | None
GivenRule = ModuleOptimizationConfig | Mapping[str, Any] | None


def _method(name: str, settings: object, path: str) -> Method:
    cls = registry.methods.get(name)
    if not (issubclass(cls, Pruner | Codec) and attrs.has(cls)):
        raise UserError(
            f"{path}: {cls.__name__} must subclass runner.Codec or runner.Pruner, "
            "and be decorated with @attrs.frozen."
        )
    return cast(Method, structure(settings, cls, path))


def _rule(data: object, path: str) -> Rule:
    config = ModuleOptimizationConfig.from_dict(_plain(data), path)
    return config if config.methods else None


class OptimizationConfig:
    """Which methods each module gets: by name, else by type, else the global rule.

    A rule of None leaves a module float. Types are classes or class names; names may be globs,
    and cover the modules below them.
    """

    def __init__(
        self,
        global_config: GivenRule = None,
        module_type_configs: Mapping[Any, GivenRule] | None = None,
        module_name_configs: Mapping[Any, Any] | None = None,
        finetune: FinetuneConfig | Mapping[str, Any] | None = None,
        *,
        path: str = "optimization",
    ) -> None:
        self.path = path
        self.global_config: Rule = None
        self.module_type_configs: dict[type | str, Rule] = {}
        self.module_name_configs: dict[str, Rule] = {}
        problems: list[str] = []
        _attempt(problems, self.set_global, global_config)
        at = f"{path}.module_type_configs"
        for key, rule in (_attempt(problems, _mapping, module_type_configs, at) or {}).items():
            _attempt(problems, self.set_module_type, key, rule)
        at = f"{path}.module_name_configs"
        tree = _attempt(problems, _mapping, module_name_configs, at) or {}
        for name, rule in rules.flatten(tree, registry.methods.names(), at, problems).items():
            _attempt(problems, self.set_module_name, name, rule)
        self.finetune = _attempt(problems, self._finetune, finetune) or FinetuneConfig()
        refuse([*problems, *self.conflicts()])

    def _finetune(self, data: object) -> FinetuneConfig:
        if isinstance(data, FinetuneConfig):
            return data
        at = f"{self.path}.finetune"
        fields = attrs.fields_dict(FinetuneConfig)
        given = {k: v for k, v in _mapping(data, at).items() if v is not None or k not in fields}
        return structure(given, FinetuneConfig, at)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any] | None, path: str = "optimization") -> Self:
        """Read plain data or a `DictConfig`, and refuse all that is wrong in one message."""
        data = _mapping(data, path)
        problems = [
            f"{path}.{key}: unknown key.{suggest(key, _SECTIONS)}"
            for key in data
            if key not in _SECTIONS
        ]
        config = _attempt(problems, lambda: cls(*map(data.get, _SECTIONS), path=path))
        refuse(problems)
        assert config is not None
        return config

    @classmethod
    def from_yaml(cls, source: Source) -> Self:
        return cls.from_dict(load_yaml(source))

    def as_dict(self) -> dict[str, Any]:
        """Plain data for `from_dict` or YAML. A class key becomes the class's dotted path."""
        types = {rules.type_key(key): rule for key, rule in self.module_type_configs.items()}
        finetune = attrs.asdict(self.finetune, filter=lambda field, value: value != field.default)
        sections = (self.global_config, types, self.module_name_configs, finetune)
        return _mapping(dict(zip(_SECTIONS, sections, strict=True)), "")

    def set_global(self, config: GivenRule) -> Self:
        self.global_config = _rule(config, f"{self.path}.global_config")
        return self

    def set_module_type(self, module_type: type[nn.Module] | str, config: GivenRule) -> Self:
        at = f"{self.path}.module_type_configs.{getattr(module_type, '__name__', module_type)}"
        problems: list[str] = []
        rule = _attempt(problems, _rule, config, at)
        if problem := rules.type_problem(module_type, compressed=bool(rule or problems)):
            problems.append(f"{at}: {problem}")
        refuse(problems)
        for key in list(self.module_type_configs):
            if rules.type_key(key) == rules.type_key(module_type):
                del self.module_type_configs[key]
        self.module_type_configs[module_type] = rule
        return self

    def set_module_name(self, name: str, config: GivenRule) -> Self:
        at = f"{self.path}.module_name_configs.{name}"
        self.module_name_configs[str(name)] = _rule(config, at)
        return self

    def get_module_config(self, name: str, module: nn.Module) -> Rule:
        """The winning rule's methods, or None if the module stays float."""
        return self.match(name, module).config

    def match(self, name: str, module: nn.Module) -> "rules.Match[Rule]":
        """The winning rule, and where it stands."""
        return (
            rules.by_name(self.module_name_configs, name, f"{self.path}.module_name_configs")
            or rules.by_type(self.module_type_configs, module, f"{self.path}.module_type_configs")
            or rules.Match(
                "global" if self.global_config else None,
                f"{self.path}.global_config",
                self.global_config,
                exact=False,
            )
        )

    def all_rules(self) -> Iterator[tuple[str, ModuleOptimizationConfig]]:
        """Every rule that compresses, with its key path."""
        if self.global_config:
            yield f"{self.path}.global_config", self.global_config
        for section in ("module_type_configs", "module_name_configs"):
            for key, rule in getattr(self, section).items():
                if rule:
                    yield f"{self.path}.{section}.{getattr(key, '__name__', key)}", rule

    def conflicts(self) -> Iterator[str]:
        """Settings that differ between rules although they have to be the same."""
        first: dict[tuple[str, str], tuple[str, Any]] = {}
        for path, rule in self.all_rules():
            for name, method in rule.methods.items():
                for key, value in method.shared().items():
                    at = f"{path}.{name}.{key}"
                    other, expected = first.setdefault((name, key), (at, value))
                    if value != expected:
                        yield (
                            f"{at}: {value} differs from {expected} at {other}. This setting "
                            "acts across modules, so give it the same value in both."
                        )

    def _key(self) -> tuple[Any, ...]:
        types = {rules.type_key(key): rule for key, rule in self.module_type_configs.items()}
        return self.global_config, types, self.module_name_configs, self.finetune

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OptimizationConfig) and self._key() == other._key()

    def __repr__(self) -> str:
        return f"OptimizationConfig.from_dict({self.as_dict()})"
