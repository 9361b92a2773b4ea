"""What of a config can change a result, as flat keys that can be hashed and compared."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from runner.config.settings import PATH_KEYS, Settings
from runner.runs import digests

Identity = dict[str, Any]

MEASURING = ("runtime", "benchmark", "exporter")
_AFTER_TRAINING = ("optimization", "calibration", *MEASURING)
_NEUTRAL = (
    *(
        "task",
        "name",
        "output_root",
        "run",
        "fresh",
        "logger",
        "observers",
        "checkpoint",
        "predict",
    ),
    *("resume.load_epoch", "resume.start_epoch", "resume.start_batch", "data.num_workers"),
    *("trainer.enable_progress_bar", "trainer.enable_model_summary", "trainer.log_every_n_steps"),
    *("trainer.logger", "trainer.profiler", "trainer.default_root_dir"),
)
_DEFAULTS = {
    field.name: field.default
    for field in attrs.fields(Settings)
    if attrs.has(type(field.default)) or field.name == "compile"
}


def identity(settings: Settings) -> Identity:
    """Every key that matters, with the content of the files and the code that it names.

    Keys at their default are left out, so that a key added by a later release keeps old runs.
    """
    neutral = (*_NEUTRAL, *(f"callbacks.{name}" for name in settings.observers))
    if settings.task not in ("train", "plan"):
        neutral += ("resume.load",)
    elif settings.resume.load and (settings.resume.load_epoch or 0) > settings.max_epochs:
        # Here it sets the final epoch.
        neutral = tuple(key for key in neutral if key != "resume.load_epoch")
    defaults = dict(flatten(_DEFAULTS))
    root = Path(settings.output_root)
    # Null is the same as absent, except in a rule, and as an argument of the user's own class.
    explicit = tuple(
        group
        for group in ("optimization", "model", "data")
        if not str(getattr(settings, group).get("_target_")).startswith("runner_plugins.")
    )
    found = {}
    for key, value in flatten(attrs.asdict(settings, recurse=False)):
        if _under(key, neutral) or (key in defaults and defaults[key] == value):
            continue
        if (value is None and not _under(key, explicit)) or ("." not in key and value in ({}, [])):
            continue
        if isinstance(value, str):
            if key.endswith("._target_") or key.startswith("plugins."):
                code = digests.of_source(value)
                value = f"{value} (code {code[:16]})" if code else value
            elif _under(key, ("model", "data", *PATH_KEYS)) and _exists(value):
                content = f"(content {digests.of_path(Path(value).expanduser(), root)[:16]})"
                value = content if key in PATH_KEYS else f"{value} {content}"
        found[key] = value
    return found


def without(whole: Identity, keys: tuple[str, ...]) -> Identity:
    return {key: value for key, value in whole.items() if not _under(key, keys)}


def of_training(whole: Identity) -> Identity:
    """The part that decides the float model."""
    return without(whole, _AFTER_TRAINING)


def fingerprint(part: Identity) -> str:
    return digests.of_value(part)[:12]


def differences(old: Identity, new: Identity) -> list[str]:
    """The keys that differ. `1` and `1.0` do: to a Trainer they are one batch and all."""
    return [
        key for key in sorted({*old, *new}) if repr(old.get(key, ...)) != repr(new.get(key, ...))
    ]


def flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested settings, by dotted key."""
    if attrs.has(type(value)):
        value = attrs.asdict(value, recurse=False)
    if isinstance(value, list | tuple):
        value = dict(enumerate(value)) or []
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from flatten(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def _under(key: str, parents: tuple[str, ...]) -> bool:
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)


def _exists(text: str) -> bool:
    try:
        path = Path(text).expanduser()
        return bool(text.strip("/\\~")) and (path.is_file() or path.is_dir())
    except (OSError, ValueError, RuntimeError):
        return False
