"""Find the overrides that a command will not use, so that none is ignored silently.

This is what the config alone shows. `pipeline/unused_keys.py` adds what needs the model.
"""

import re
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from runner.config.resolving import PROJECT_KEYS
from runner.config.settings import TOP_LEVEL_KEYS, check, is_under, lookup, resolved
from runner.errors import UserError, refuse, suggest
from runner.hydra_app.resolvers import FINDINGS
from runner.parsing.yaml import load_yaml
from runner.runs.fingerprint import MEASURING
from runner.runs.locating import directory_for

_ANY_MODEL_TASK = (
    *("task", "run", "output_root", "plugins", "model", "data", "objective"),
    *("resume.load", "resume.load_epoch", "runtime.weights"),
)
_EXPORTERS = ("exporter", "exporters")
# The keys that each task reads. `task=train` reads all but `predict` and `generate`.
_READ_BY = {
    "plan": (
        *("task", "run", "name", "output_root", "plugins", "model", "data", "objective"),
        *("weights", "optimization", "runtime.weights", *_EXPORTERS, "export"),
    ),
    "eval": (*_ANY_MODEL_TASK, "trainer", "callbacks", "logger"),
    "predict": (*_ANY_MODEL_TASK, "trainer", "callbacks", "predict"),
    "generate": (*_ANY_MODEL_TASK, *_EXPORTERS, "runtime.mode", "predict", "generate"),
    "export": (*_ANY_MODEL_TASK, *_EXPORTERS, "export", "calibration"),
    "benchmark": (*_ANY_MODEL_TASK, *MEASURING, "calibration"),
    "report": ("task", "output_root"),
}
# Without `run`, the overrides find the run. These keys have no part in that.
_NOT_IN_FINGERPRINT = (
    *("logger", "checkpoint", "predict", "generate", "resume.start_epoch", "resume.start_batch"),
)
_ONLY_FOR_TRAINING = (
    *("optimizer", "scheduler", "checkpoint", "compile", "trainer.max_steps", "trainer.max_time"),
    *("trainer.min_epochs", "trainer.min_steps", "trainer.limit_train_batches"),
    *("trainer.accumulate_grad_batches", "trainer.gradient_clip_val", "trainer.precision"),
    *("trainer.gradient_clip_algorithm", "trainer.strategy", "trainer.overfit_batches"),
    *("trainer.val_check_interval", "trainer.check_val_every_n_epoch"),
)
_STARTS_FINETUNING = ("optimization.finetune.epochs", "optimization.finetune.from_start")
_ONLY_FOR_SWEEPS = ("hydra.launcher", "hydra.sweeper", "hydra.sweep")
_FROM_MODEL_KEYS = ("_target_", "batch_size")


def warnings(config: DictConfig) -> list[str]:
    """Return a warning for each reason why overrides of this composed config go unused."""
    command = _Command(config)
    typed: Any = OmegaConf.to_container(config.hydra.overrides)
    lines_by_reason: dict[str, list[str]] = {}
    for line in [*typed["task"], *typed["hydra"]]:
        key = _key_of(line)
        reason = command.unused_reason(key)
        if reason and not command.refers_to(key):
            lines_by_reason.setdefault(reason, []).append(line)
    return [
        f"{' '.join(lines)}: not used, because {reason}."
        for reason, lines in lines_by_reason.items()
    ]


def refuse_data_arguments(config: DictConfig, overrides: list[Override]) -> None:
    """Refuse arguments for `data=from_model`: the scores would not be of the data asked for."""
    if not _builds_nothing(config, "data"):
        return
    command = _Command(config)
    problems = []
    for override in overrides:
        key = override.key_or_group
        name = key.removeprefix("data.")
        if name == key or name in (*_FROM_MODEL_KEYS, "num_workers") or override.is_delete():
            continue
        if not command.refers_to(key):
            problems.append(
                f"{key}: with data=from_model the LightningModule makes the loaders, so set its "
                f"arguments under model.{suggest(name, ['batch_size'])}"
            )
    refuse(problems)


def _builds_nothing(config: DictConfig, group: str) -> bool:
    """Tell whether a group has `_target_: null`, as after `scheduler=none`."""
    key = f"{group}._target_"
    return OmegaConf.select(config, key, default="", throw_on_resolution_failure=False) is None


def _key_of(line: str) -> str:
    """Return the dotted key of an override as it was typed, as `seed` for `++seed=1`."""
    return re.split("[=@]", line.lstrip("+~"))[0].replace("/", ".")


class _Command:
    def __init__(self, config: DictConfig) -> None:
        self._config = config
        self._task = str(config.get("task", "train"))

    def unused_reason(self, key: str) -> str | None:
        """Say why an override of `key` has no effect, or return None if it has one."""
        if is_under(key, "hydra"):
            in_sweep = self._config.hydra.mode == RunMode.MULTIRUN and self._task != "report"
            if is_under(key, *_ONLY_FOR_SWEEPS) and not in_sweep:
                return "this is no sweep (-m starts one)"
            return None
        if is_under(key, *self._config.get(PROJECT_KEYS, ())):
            return "the runner has no such key, and no interpolation reads it"
        if is_under(key, "exporter") and self._value("exporters"):
            return "exporters takes its place"
        if self._task == "train":
            return self._unused_in_training(key) or self._switched_off(key)
        return self._unread_by_task(key) or self._switched_off(key)

    def refers_to(self, key: str) -> bool:
        """Tell whether an interpolation reads `key`, a key inside it, or the node around it."""
        if self._task == "report":
            return False  # It reads no key that an interpolation could carry a value into.
        interpolated = self._value(FINDINGS).interpolated
        return any(is_under(key, read) or is_under(read, key) for read in interpolated)

    def _unused_in_training(self, key: str) -> str | None:
        if is_under(key, "predict"):
            return "only task=predict reads it"
        if is_under(key, "generate"):
            return "only task=generate reads it"
        if key == "name" and self._config.get("run"):
            return "the run directory is given"
        if any(map(self._value, _STARTS_FINETUNING)):
            return None
        if key.startswith("optimization.finetune.") and key not in _STARTS_FINETUNING:
            return "nothing is fine-tuned (set optimization.finetune.epochs)"
        trains = self._value("trainer.max_epochs") != 0 or self._value("resume.load_epoch")
        if is_under(key, *_ONLY_FOR_TRAINING) and not trains:
            return "nothing is trained (trainer.max_epochs is 0)"
        return None

    def _unread_by_task(self, key: str) -> str | None:
        if self._task not in _READ_BY:
            return None  # `check` refuses the task.
        if key == "fresh":
            return None  # The task itself refuses it.
        only_trains = is_under(key, "trainer.max_epochs", *_ONLY_FOR_TRAINING)
        if is_under(key, *_READ_BY[self._task]) and not only_trains:
            return None
        if self._task == "report":
            return "task=report covers all runs under output_root"

        unread = f"task={self._task} does not read it"
        if self._task == "plan":
            is_experiment = not is_under(key, *TOP_LEVEL_KEYS)
            return None if is_experiment else unread
        if is_under(key, *_NOT_IN_FINGERPRINT):
            return unread
        # These choose among the runs of one model, but any run serves if none was made with them.
        if is_under(key, *MEASURING):
            if self._config.get("run") or self._differs_from_run(key):
                return unread
        elif self._config.get("run"):
            return f"task={self._task} takes the run's model as it is"
        return None

    def _switched_off(self, key: str) -> str | None:
        """Find an argument for a group that builds nothing."""
        group, _, name = key.partition(".")
        if not name or name.startswith("_"):
            return None
        if not _builds_nothing(self._config, group):
            return None
        if group == "data":
            if name in _FROM_MODEL_KEYS:
                return None
            return "the LightningModule makes the loaders"
        if self._value(f"{group}.{name.split('.')[0]}._target_"):
            return None  # One of several by name, as loggers may be.
        return f"{group} is none"

    def _differs_from_run(self, key: str) -> bool:
        """Compare with the run that the overrides find. Without such a run, the task will fail."""
        with suppress(UserError, OSError):
            plain = resolved(self._config)
            saved = load_yaml(directory_for(check(plain)) / "config.yaml")
            return bool(lookup(saved, key) != lookup(plain, key))
        return False

    def _value(self, key: str) -> Any:
        return OmegaConf.select(self._config, key, throw_on_resolution_failure=False)
