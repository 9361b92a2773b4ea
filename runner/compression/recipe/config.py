"""Read and check recipes: the configs that say which methods each module gets."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Annotated, Any, Self, TypeVar, cast

import attrs
from torch import nn

from runner import registry
from runner.compression.methods import Codec, Method, Pruner, Slimmer
from runner.compression.recipe import rules
from runner.errors import UserError, refuse, suggest
from runner.parsing.rule_paths import flatten_rules
from runner.parsing.schema import Count, Range, structure
from runner.parsing.yaml import load_yaml

T = TypeVar("T")
Source = str | Path | IO[str] | IO[bytes]
_SECTIONS = ("global_config", "module_type_configs", "module_name_configs", "finetune")
# The kinds of method, in the order in which they act.
_ROLES = (Slimmer, Pruner, Codec)


def _plain(data: Any) -> Any:
    """Copy `data` into plain dicts and lists, also from OmegaConf's containers."""
    if isinstance(data, Mapping):
        return {key: _plain(value) for key, value in data.items()}
    if isinstance(data, list | tuple) or type(data).__name__ == "ListConfig":
        return [_plain(value) for value in data]
    if isinstance(data, ModuleOptimizationConfig):
        return data.as_dict()
    return data


def _mapping(data: object, path: str) -> dict[Any, Any]:
    if data is None or isinstance(data, Mapping):
        return _plain(data) or {}
    raise UserError(f"{path}: {data!r} is not a mapping of keys to values.")


def _collect(problems: list[str], build: Callable[..., T], *args: Any) -> T | None:
    """Call `build`. If it refuses, add its errors to `problems` and return None."""
    try:
        return build(*args)
    except UserError as error:
        problems.extend(str(error).splitlines())
        return None


@attrs.frozen(kw_only=True)
class FinetuneConfig:
    """How to train with the recipe in place. `distillation` weighs the float model's loss term."""

    epochs: Count = 0
    from_start: bool = False
    lr: Annotated[float, Range(above=0)] | None = None
    optimizer: dict[str, Any] | None = None
    scheduler: dict[str, Any] | None = None
    distillation: Annotated[float, Range(0, 1)] = 0.0
    temperature: Annotated[float, Range(above=0)] = 2.0

    @property
    def trains(self) -> bool:
        return bool(self.epochs or self.from_start)


class ModuleOptimizationConfig:
    """The methods for one module, at most one of each kind: `(quantize={"bits": 4})`."""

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
                method = _collect(problems, _read_method, name, settings, f"{path}.{name}")
                if method:
                    self.methods[name] = method
        for role in _ROLES:
            names = [name for name, method in self.methods.items() if isinstance(method, role)]
            if len(names) > 1:
                problems.append(
                    f"{path}: {' and '.join(names)} are {role.__name__.lower()}s, and a weight "
                    "takes one. Remove the others, or set them to null."
                )
        refuse(problems)
        self.methods = {
            name: method
            for role in _ROLES
            for name, method in self.methods.items()
            if isinstance(method, role)
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], path: str = "module config") -> Self:
        """Read settings by method name. `path` is the key that errors name."""
        config = cls()
        config._read(data, path)
        return config

    @classmethod
    def from_yaml(cls, source: Source) -> Self:
        """Read a YAML file, given as a path or an open file."""
        return cls.from_dict(load_yaml(source))

    def as_dict(self) -> dict[str, Any]:
        """Return the settings as they were given."""
        return _mapping(self._data, "")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModuleOptimizationConfig) and self.methods == other.methods

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={settings}" for name, settings in self._data.items())
        return f"ModuleOptimizationConfig({shown})"


Rule = ModuleOptimizationConfig | None
GivenRule = ModuleOptimizationConfig | Mapping[str, Any] | None


def _read_method(name: str, settings: object, path: str) -> Method:
    cls = registry.methods.get(name)
    if not (issubclass(cls, _ROLES) and attrs.has(cls)):
        raise UserError(
            f"{path}: {cls.__name__} must subclass runner.Codec or runner.Pruner, "
            "or runner.plugin_api.Slimmer, and be decorated with @attrs.frozen."
        )
    return cast(Method, structure(settings, cls, path))


def _read_rule(data: object, path: str) -> Rule:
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
        _collect(problems, self.set_global, global_config)

        types_path = f"{path}.module_type_configs"
        by_type = _collect(problems, _mapping, module_type_configs, types_path) or {}
        for key, rule in by_type.items():
            _collect(problems, self.set_module_type, key, rule)

        names_path = f"{path}.module_name_configs"
        tree = _collect(problems, _mapping, module_name_configs, names_path) or {}
        by_name = flatten_rules(tree, registry.methods.names(), names_path, problems)
        for name, rule in by_name.items():
            _collect(problems, self.set_module_name, name, rule)

        self.finetune = _collect(problems, self._read_finetune, finetune) or FinetuneConfig()
        refuse([*problems, *self.conflicts()])

    def _read_finetune(self, data: object) -> FinetuneConfig:
        if isinstance(data, FinetuneConfig):
            return data
        path = f"{self.path}.finetune"
        fields = attrs.fields_dict(FinetuneConfig)
        # Null means the default. An unknown key stays even if it is null, so that it is refused.
        given = {
            key: value
            for key, value in _mapping(data, path).items()
            if value is not None or key not in fields
        }
        return structure(given, FinetuneConfig, path)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any] | None, path: str = "optimization") -> Self:
        """Read plain data or a `DictConfig`, and refuse all that is wrong in one message."""
        data = _mapping(data, path)
        problems = [
            f"{path}.{key}: unknown key.{suggest(key, _SECTIONS)}"
            for key in data
            if key not in _SECTIONS
        ]
        sections = [data.get(section) for section in _SECTIONS]
        config = _collect(problems, partial(cls, path=path), *sections)
        refuse(problems)
        assert config is not None
        return config

    @classmethod
    def from_yaml(cls, source: Source) -> Self:
        """Read a YAML file, given as a path or an open file."""
        return cls.from_dict(load_yaml(source))

    def as_dict(self) -> dict[str, Any]:
        """Return plain data for `from_dict` or YAML. A class key becomes its dotted path."""
        finetune = attrs.asdict(self.finetune, filter=lambda field, value: value != field.default)
        sections = (
            self.global_config,
            self._rules_by_type_key(),
            self.module_name_configs,
            finetune,
        )
        return _mapping(dict(zip(_SECTIONS, sections, strict=True)), "")

    def set_global(self, config: GivenRule) -> Self:
        """Set the rule for all modules that no name or type covers."""
        self.global_config = _read_rule(config, f"{self.path}.global_config")
        return self

    def set_module_type(self, module_type: type[nn.Module] | str, config: GivenRule) -> Self:
        """Set the rule for a class and its subclasses, in place of any earlier one."""
        path = f"{self.path}.module_type_configs.{rules.short_name(module_type)}"
        problems: list[str] = []
        rule = _collect(problems, _read_rule, config, path)
        reason = rules.invalid_type_reason(module_type, compressed=bool(rule or problems))
        if reason:
            problems.append(f"{path}: {reason}")
        refuse(problems)
        for key in list(self.module_type_configs):
            if rules.type_key(key) == rules.type_key(module_type):
                del self.module_type_configs[key]
        self.module_type_configs[module_type] = rule
        return self

    def set_module_name(self, name: str, config: GivenRule) -> Self:
        """Set the rule for a name or glob, and the modules below it."""
        path = f"{self.path}.module_name_configs.{name}"
        self.module_name_configs[str(name)] = _read_rule(config, path)
        return self

    def get_module_config(self, name: str, module: nn.Module) -> Rule:
        """Return the winning rule's methods, or None if the module stays float."""
        return self.match(name, module).config

    def match(self, name: str, module: nn.Module) -> "rules.Match[Rule]":
        """Find the winning rule, with its place in the config."""
        by_name = rules.by_name(self.module_name_configs, name, f"{self.path}.module_name_configs")
        if by_name:
            return by_name
        types_path = f"{self.path}.module_type_configs"
        by_type = rules.by_type(self.module_type_configs, module, types_path)
        if by_type:
            return by_type
        label = "global" if self.global_config else None
        return rules.Match(label, f"{self.path}.global_config", self.global_config, exact=False)

    def all_rules(self) -> Iterator[tuple[str, ModuleOptimizationConfig]]:
        """Yield every rule that compresses, with its key path."""
        if self.global_config:
            yield f"{self.path}.global_config", self.global_config
        for section in ("module_type_configs", "module_name_configs"):
            for key, rule in getattr(self, section).items():
                if rule:
                    yield f"{self.path}.{section}.{rules.short_name(key)}", rule

    def conflicts(self) -> Iterator[str]:
        """Yield an error for each setting that acts across modules but differs between rules."""
        first_seen: dict[tuple[str, str], tuple[str, Any]] = {}
        for rule_path, rule in self.all_rules():
            for name, method in rule.methods.items():
                for key, value in method.shared().items():
                    path = f"{rule_path}.{name}.{key}"
                    first_path, expected = first_seen.setdefault((name, key), (path, value))
                    if value != expected:
                        yield (
                            f"{path}: {value} differs from {expected} at {first_path}. This "
                            "setting acts across modules, so give it the same value in both."
                        )

    def _rules_by_type_key(self) -> dict[str, Rule]:
        return {rules.type_key(key): rule for key, rule in self.module_type_configs.items()}

    def _key(self) -> tuple[Any, ...]:
        by_type = self._rules_by_type_key()
        return self.global_config, by_type, self.module_name_configs, self.finetune

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OptimizationConfig) and self._key() == other._key()

    def __repr__(self) -> str:
        return f"OptimizationConfig.from_dict({self.as_dict()})"
