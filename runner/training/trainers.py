"""The Trainer of a run: reused while the argument cache allows it, else rebuilt."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import (
    EarlyStopping,
    ProgressBar,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.loggers import Logger

from runner.config.settings import PYTHON_OBJECT, RUN_DIRECTORY, Settings, substituted
from runner.config.targets import instantiate
from runner.console import FILE_ONLY
from runner.errors import UserError
from runner.training.metrics_file import CsvLogger
from runner.training.trainer_cache import TrainerArgumentsCache
from runner.workload.lightning.quiet import TRAINER_DEFAULTS

log = logging.getLogger(__name__)

_STRATEGIES = ("auto", "ddp", "ddp_spawn", "ddp_find_unused_parameters_true")


class Trainers:
    """Hands out the Trainer for each fit, validation, test and prediction of one run."""

    def __init__(self, settings: Settings, directory: Path, objects: dict[str, Any]) -> None:
        """`objects` are Trainer arguments from Python that a config can't hold."""
        self.builds = 0
        self._cache = TrainerArgumentsCache()
        self._trainer: Trainer | None = None
        self.configure(settings, directory, objects)

    def configure(self, settings: Settings, directory: Path, objects: dict[str, Any]) -> None:
        """Follow a change of the run's settings or directory."""
        nodes = [settings.trainer, settings.callbacks, settings.logger]
        trainer, self._callbacks, self._logger = substituted(nodes, RUN_DIRECTORY, str(directory))
        self._directory = directory
        given = {key: _built(value, f"trainer.{key}") for key, value in trainer.items()}
        given = {key: value for key, value in {**given, **objects}.items() if value is not None}
        self._cache.changes(**given)
        self._configured = {
            **TRAINER_DEFAULTS,
            "default_root_dir": str(directory / "lightning"),
            **given,
        }
        if given.get("reload_dataloaders_every_n_epochs"):
            raise UserError(
                "trainer.reload_dataloaders_every_n_epochs: a run reads its loaders once, so "
                "that it can resume exactly. Remove the key."
            )
        strategy = self._configured.get("strategy", "auto")
        if strategy not in _STRATEGIES and type(strategy).__name__ != "DDPStrategy":
            raise UserError(
                f'trainer.strategy: "{strategy}" is not supported; sharded weights (FSDP, '
                f"DeepSpeed) can't be compressed or resumed exactly. Choose from: "
                f"{', '.join(_STRATEGIES)}."
            )

    def argument(self, name: str) -> Any:
        """Return the configured value of a Trainer argument; None if Lightning's default holds."""
        return self._configured.get(name)

    def processes(self) -> tuple[int, int]:
        """The number of nodes, and of processes on each, that training asks for.

        This builds a throwaway Trainer, and so checks its arguments, callbacks and logger.
        """
        trainer = self._build(self._configured, (), finetune=False)
        return trainer.num_nodes, trainer.num_devices

    def for_fit(self, own: Sequence[Callback], *, finetune: bool, **overrides: Any) -> Trainer:
        """Always a new one: a used Trainer would train for zero steps, and say nothing."""
        self._request(overrides)
        return self._rebuild("a fit needs an unused Trainer", own, finetune)

    def for_scoring(self, *, on_cpu: bool = False, as_test: bool = False) -> Trainer:
        """One process and full precision, so that each sample counts once, as the file gives it.

        With `as_test`, the validation loop is about to run on the test split.
        """
        last = self._cache.args
        overrides: dict[str, Any] = {
            key: last[key] for key in ("max_epochs", "max_steps") if key in last
        }
        if as_test:
            overrides["limit_val_batches"] = self._configured.get("limit_test_batches")
        if self.wants_ddp():
            overrides["strategy"] = "auto"
        if self._wants_several():
            overrides |= {"devices": 1, "num_nodes": 1, "sync_batchnorm": False}
        if "precision" in self._configured:
            overrides["precision"] = "32-true"
        if on_cpu and not (self._trainer and self._trainer.strategy.root_device.type == "cpu"):
            overrides |= {"accelerator": "cpu", "devices": 1}
        reason = self._request(overrides)
        if self._trainer is None or reason:
            return self._rebuild(reason, (), finetune=False)
        log.info("Reusing the Trainer: its arguments are unchanged", extra=FILE_ONLY)
        return self._trainer

    def wants_ddp(self) -> bool:
        return bool(self._configured.get("strategy", "auto") != "auto")

    def _wants_several(self) -> bool:
        devices = self._configured.get("devices", "auto")
        one = devices == 1 or (isinstance(devices, list) and len(devices) == 1)
        return not one or self._configured.get("num_nodes", 1) > 1

    def _request(self, overrides: dict[str, Any]) -> str:
        """Put the wanted arguments in the cache. Returns why they need a new Trainer, if so."""
        wanted = {k: v for k, v in {**self._configured, **overrides}.items() if v is not None}
        dropped = [key for key in self._cache.args if key not in wanted]
        changed = self._cache.changes(**wanted) + dropped
        for key in dropped:
            self._cache.unset(key)
        self._cache.update(**wanted)
        return f"{', '.join(changed)} changed" if self._cache.requires_update() else ""

    def _rebuild(self, reason: str, own: Sequence[Callback], finetune: bool) -> Trainer:
        log.info(f"Rebuilding the Trainer: {reason}" if self.builds else "Building the Trainer")
        self._trainer = self._build(self._cache.args, own, finetune)
        self._cache.is_trainer_args_identical = True
        self.builds += 1
        return self._trainer

    def _build(self, args: dict[str, Any], own: Sequence[Callback], finetune: bool) -> Trainer:
        args = dict(args)
        callbacks = [
            instantiate(node, f"callbacks.{name}") for name, node in self._callbacks.items() if node
        ] + _listed(args.pop("callbacks", None))
        if args.get("enable_progress_bar") is False:
            callbacks = [c for c in callbacks if not isinstance(c, ProgressBar)]
        if finetune:
            # Compression lowers the score on purpose, and its schedule must run to the end.
            # An average of masks and codes is neither.
            unfit = (EarlyStopping, WeightAveraging, StochasticWeightAveraging)
            for callback in [c for c in callbacks if isinstance(c, unfit)]:
                log.info("%s is left out of fine-tuning", type(callback).__name__)
                callbacks.remove(callback)
        plugins = _listed(args.pop("plugins", None))
        if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
            # Left to itself, Lightning would take over a Slurm job's signals and ranks.
            plugins.append(LightningEnvironment())
        if args.get("strategy") == "ddp_spawn":
            args["strategy"] = "ddp"
        args |= {
            "callbacks": [*own, *callbacks],
            "logger": self._loggers(args.get("logger", True)),
            "plugins": plugins,
            "enable_progress_bar": any(isinstance(c, ProgressBar) for c in callbacks),
            "enable_checkpointing": any(hasattr(c, "best_model_path") for c in callbacks),
        }
        try:
            return Trainer(**args)
        except Exception as error:
            raise UserError(f"trainer: {error}") from error

    def _loggers(self, given: Any) -> list[Logger] | bool:
        """metrics.csv is written beside any other logger, because reports read it."""
        loggers = [] if isinstance(given, bool) else _listed(given)
        if given is not False and self._logger.get("_target_"):
            loggers.append(instantiate(self._logger, "logger", save_dir=str(self._directory)))
        if loggers and not any(isinstance(logger, CsvLogger) for logger in loggers):
            loggers.append(CsvLogger(str(self._directory)))
        return loggers or False


def _built(value: Any, path: str) -> Any:
    if isinstance(value, dict) and PYTHON_OBJECT in value:
        return None
    if isinstance(value, list):
        return [_built(item, path) for item in value]
    return instantiate(value, path) if isinstance(value, dict) and "_target_" in value else value


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
