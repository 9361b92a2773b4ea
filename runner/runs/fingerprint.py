"""Reduce a config to what can change a result, as flat keys that can be hashed and compared."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from runner.config.settings import PATH_KEYS, Settings, is_under
from runner.runs import digests
from runner.system.file_watch import Stamp

Identity = dict[str, Any]

_EXPORTING = ("exporter", "exporters", "export")
MEASURING = ("runtime", "benchmark", *_EXPORTING)
_AFTER_TRAINING = ("optimization", "calibration", *MEASURING)
_NEUTRAL = (
    *("task", "name", "output_root", "run", "fresh"),
    *("logger", "observers", "checkpoint", "predict", "generate"),
    *("resume.load_epoch", "resume.start_epoch", "resume.start_batch", "data.num_workers"),
    *("trainer.enable_progress_bar", "trainer.enable_model_summary", "trainer.log_every_n_steps"),
    *("trainer.logger", "trainer.profiler", "trainer.default_root_dir"),
)
_DEFAULTS = {
    field.name: field.default
    for field in attrs.fields(Settings)
    if attrs.has(type(field.default)) or field.name == "compile"
}
# Released presets have gained these keys, as null.
_LATER_KEYS = ("optimization.confidence",)
_DIGEST = re.compile(r" ?\((code|content) [0-9a-f]{16}\)$")


def identity(settings: Settings, snapshot: digests.Snapshot | None = None) -> Identity:
    """Return every key that matters, with digests of the files and the code that it names."""
    snapshot = snapshot or digests.snapshot()
    found = _deciding_values(settings)
    for key, value in found.items():
        if _names_code(key, value):
            code = snapshot.of_source(value)
            if code:
                found[key] = f"{value} (code {code[:16]})"
        elif _may_name_path(key, value):
            content = snapshot.of_path(value, Path(settings.output_root))
            if content and key in PATH_KEYS:
                found[key] = f"(content {content[:16]})"
            elif content:
                found[key] = f"{value} (content {content[:16]})"
    return found


def named_paths(settings: Settings) -> list[Path]:
    """List the files and folders whose content is part of the identity."""
    values = _deciding_values(settings)
    texts = [value for key, value in values.items() if _may_name_path(key, value)]
    return [Path(text).expanduser() for text in texts if digests.is_path(text)]


def named_files(settings: Settings, snapshot: digests.Snapshot) -> dict[str, Stamp]:
    """Return the stamp of each file whose content is part of the identity."""
    stamps = {}
    for key, value in _deciding_values(settings).items():
        if _may_name_path(key, value):
            stamps.update(snapshot.stamps(value, Path(settings.output_root)))
    return stamps


def neutral_keys(settings: Settings) -> tuple[str, ...]:
    """List the keys that can't change a result."""
    neutral = (*_NEUTRAL, *(f"callbacks.{name}" for name in settings.observers))
    if settings.task not in ("train", "plan"):
        return (*neutral, "resume.load")
    if settings.resume.load and (settings.resume.load_epoch or 0) > settings.max_epochs:
        # Here it sets the final epoch.
        return tuple(key for key in neutral if key != "resume.load_epoch")
    return neutral


def _deciding_values(settings: Settings) -> Identity:
    """Leave out keys at their default too, so that a key of a later release keeps old runs."""
    settings = _with_first_exporter_apart(settings)
    neutral = neutral_keys(settings)
    defaults = dict(flatten(_DEFAULTS))
    # Null is the same as absent, except in a rule, and as an argument of the user's own class.
    explicit = tuple(
        group
        for group in ("optimization", "model", "data")
        if not str(getattr(settings, group).get("_target_")).startswith("runner_plugins.")
    )
    found = {}
    for key, value in flatten(attrs.asdict(settings, recurse=False)):
        is_default = key in defaults and defaults[key] == value
        is_absent = value is None and (key in _LATER_KEYS or not is_under(key, *explicit))
        is_empty_group = "." not in key and value in ({}, [])
        if not (is_under(key, *neutral) or is_default or is_absent or is_empty_group):
            found[key] = value
    return found


def _with_first_exporter_apart(settings: Settings) -> Settings:
    """Put the first exporter under `exporter`, so that both spellings of one mean the same run."""
    if not settings.exporters:
        return settings
    named = [(name, node) for name, node in settings.exporters.items() if node]
    if not named:
        return attrs.evolve(settings, exporter={}, exporters={})
    return attrs.evolve(settings, exporter=named[0][1], exporters=dict(named[1:]))


def _names_code(key: str, value: Any) -> bool:
    return isinstance(value, str) and (key.endswith("._target_") or key.startswith("plugins."))


def _may_name_path(key: str, value: Any) -> bool:
    if not isinstance(value, str) or _names_code(key, value):
        return False
    return is_under(key, "model", "data", *PATH_KEYS)


def without_digests(whole: Identity, keys: tuple[str, ...] | None = None) -> Identity:
    """Strip the digests of files and code from the values under `keys`, or from all."""
    stripped = dict(whole)
    for key, value in whole.items():
        if isinstance(value, str) and (keys is None or is_under(key, *keys)):
            stripped[key] = _DIGEST.sub("", value)
    return stripped


def without(whole: Identity, keys: tuple[str, ...]) -> Identity:
    return {key: value for key, value in whole.items() if not is_under(key, *keys)}


def of_training(whole: Identity) -> Identity:
    """Return the part that decides the float model."""
    return without(whole, _AFTER_TRAINING)


def of_packing(whole: Identity) -> Identity:
    """Return the part that decides the packed file."""
    if _searches_for_exporter(whole):
        return without(whole, ("exporters",))
    return without(whole, _EXPORTING)


def _searches_for_exporter(whole: Identity) -> bool:
    """Whether the recipe is searched for by the speed or the types of the first exporter's file."""

    def has(parent: str) -> bool:
        return any(key.startswith(f"{parent}.") for key in whole)

    if has("optimization.candidates") and has("exporter.candidates"):
        return True
    return has("optimization.candidates.speed") or whole.get("optimization.minimize") == "latency"


def of_recorded_training(whole: Identity) -> Identity:
    """Leave out the plugins' code too: a record of inputs knows which of it is only a method."""
    return without_digests(of_training(whole), ("plugins",))


def fingerprint(part: Identity) -> str:
    return digests.of_value(part)[:12]


def differences(old: Identity, new: Identity) -> list[str]:
    """List the keys that differ. `1` and `1.0` do: to a Trainer they are one batch and all."""
    return [
        key for key in sorted({*old, *new}) if repr(old.get(key, ...)) != repr(new.get(key, ...))
    ]


def changed_contents(old: Identity, new: Identity) -> list[str]:
    """List the keys that name the same file or folder in both, but with other content."""
    other_values = differences(without_digests(old), without_digests(new))
    keys = (key for key in differences(old, new) if key not in other_values)
    return [key for key in keys if _may_name_path(key, old[key])]


def described(keys: list[str]) -> list[str]:
    return [f"what {key} names changed" for key in keys]


def flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested settings, by dotted key."""
    if attrs.has(type(value)):
        value = attrs.asdict(value, recurse=False)
    if isinstance(value, list | tuple):
        value = dict(enumerate(value)) or []
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from flatten(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value
