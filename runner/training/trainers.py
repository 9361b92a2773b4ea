"""Build a run's Trainers, and reuse one while the argument cache allows it."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar

from runner.config.settings import PYTHON_OBJECT, RUN_DIRECTORY, Settings, substituted
from runner.config.targets import instantiate, locate
from runner.console import FILE_ONLY
from runner.errors import UserError
from runner.runs.directory import RunDirectory
from runner.training import user_callbacks
from runner.training.tracking.run_loggers import RunLoggers
from runner.training.tracking.services import argument_names
from runner.training.trainer_cache import TrainerArgumentsCache
from runner.workload.lightning.quiet import TRAINER_DEFAULTS, probe_trainer

log = logging.getLogger(__name__)

_STRATEGIES = ("auto", "ddp", "ddp_spawn", "ddp_find_unused_parameters_true")
# Hydra's own keys, and the one that `RunLoggers` reads.
_NOT_ARGUMENTS = ("_target_", "_convert_", "_partial_", "_recursive_", "logger")


class Trainers:
    """Hands out the Trainer for each fit, validation, test and prediction of one run.

    Attributes:
        loggers: the run's, which outlast its Trainers.
    """

    def __init__(self, settings: Settings, directory: Path, objects: dict[str, Any]) -> None:
        """`objects` are Trainer arguments from Python that a config can't hold."""
        self.builds = 0
        self._cache = TrainerArgumentsCache()
        self._trainer: Trainer | None = None
        self.configure(settings, directory, objects)

    def configure(self, settings: Settings, directory: Path, objects: dict[str, Any]) -> None:
        """Follow a change of the run's settings or directory."""
        nodes = [settings.trainer, settings.callbacks]
        trainer_node, callback_nodes = substituted(nodes, RUN_DIRECTORY, str(directory))
        self._callback_nodes = callback_nodes
        self._directory = directory
        self._trainer_class = _trainer_class(trainer_node)

        given = {}
        for key, value in trainer_node.items():
            if key not in _NOT_ARGUMENTS:
                given[key] = _built(value, f"trainer.{key}")
        given = _without_none({**given, **objects})
        logger_objects = _as_list(given.pop("logger", None))
        subclass_keys = argument_names(self._trainer_class) - argument_names(Trainer)
        self._subclass_arguments = {key: given.pop(key) for key in subclass_keys & given.keys()}

        self._cache.changes(**given)  # It refuses unknown arguments.
        _refuse_unsupported(given)
        self._configured = {
            **TRAINER_DEFAULTS,
            "default_root_dir": str(directory / "lightning"),
            **given,
        }
        self.loggers = RunLoggers(settings, directory, logger_objects)

    def argument(self, name: str) -> Any:
        """Return the configured value of a Trainer argument; None if Lightning's default holds."""
        return self._configured.get(name)

    def processes(self) -> tuple[int, int]:
        """Count the nodes, and the processes on each, that training asks for.

        This builds a Trainer that is not kept, and so checks its arguments and callbacks.
        It checks the loggers too, without building them.
        """
        self.loggers.check()
        trainer = self._build(self._configured, (), stage=None)
        return trainer.num_nodes, trainer.num_devices

    def device(self) -> torch.device:
        """Return the device that this process computes on: of several, the first or its rank's."""
        accelerator = self._configured.get("accelerator", "auto")
        devices = self._configured.get("devices", "auto")
        return probe_trainer(accelerator, devices).strategy.root_device

    def for_fit(
        self, own_callbacks: Sequence[Callback], *, stage: str, **overrides: Any
    ) -> Trainer:
        """Build a new Trainer, because a used one would train for zero steps and say nothing."""
        self._update_cache(overrides)
        return self._rebuild("a fit needs an unused Trainer", own_callbacks, stage)

    def for_scoring(self, *, on_cpu: bool = False, as_test: bool = False) -> Trainer:
        """Return a Trainer with one process and full precision.

        So each sample counts once, as the file gives it. With `as_test`, the validation loop is
        about to run on the test split.
        """
        reason = self._update_cache(self._scoring_overrides(on_cpu, as_test))
        if self._trainer is None or reason:
            return self._rebuild(reason, (), stage=None)
        log.info("Reusing the Trainer: its arguments are unchanged", extra=FILE_ONLY)
        # It may be a fit's, but the models that it scores must not log under the same names.
        self._trainer.loggers = self.loggers.muted()
        return self._trainer

    def wants_ddp(self) -> bool:
        return bool(self._configured.get("strategy", "auto") != "auto")

    def _scoring_overrides(self, on_cpu: bool, as_test: bool) -> dict[str, Any]:
        overrides: dict[str, Any] = {}
        # The last fit's limits do not matter to scoring, so they are no reason to rebuild.
        cached = self._cache.args
        for key in ("max_epochs", "max_steps"):
            if key in cached:
                overrides[key] = cached[key]

        if as_test:
            overrides["limit_val_batches"] = self._configured.get("limit_test_batches")
        if self.wants_ddp():
            overrides["strategy"] = "auto"
        if self._may_use_several_devices():
            overrides.update(devices=only_device(self.device()), num_nodes=1, sync_batchnorm=False)
        if "precision" in self._configured:
            overrides["precision"] = "32-true"
        if on_cpu and self.device().type != "cpu":
            overrides.update(accelerator="cpu", devices=1)
        return overrides

    def _may_use_several_devices(self) -> bool:
        if self._configured.get("num_nodes", 1) > 1:
            return True
        devices = self._configured.get("devices", "auto")
        if isinstance(devices, list):
            return len(devices) != 1
        return bool(devices != 1)

    def _update_cache(self, overrides: dict[str, Any]) -> str:
        """Put the wanted arguments in the cache. Return why they need a new Trainer, if they do."""
        wanted = _without_none({**self._configured, **overrides})
        dropped = [key for key in self._cache.args if key not in wanted]
        changed = self._cache.changes(**wanted) + dropped
        for key in dropped:
            self._cache.unset(key)
        self._cache.update(**wanted)

        if not self._cache.requires_update():
            return ""
        return f"{', '.join(changed)} changed"

    def _rebuild(
        self, reason: str, own_callbacks: Sequence[Callback], stage: str | None
    ) -> Trainer:
        if self.builds:
            log.info("Rebuilding the Trainer: %s", reason)
        else:
            log.info("Building the Trainer")
        self._trainer = self._build(self._cache.args, own_callbacks, stage)
        self._cache.is_trainer_args_identical = True
        self.builds += 1
        return self._trainer

    def _build(
        self, args: dict[str, Any], own_callbacks: Sequence[Callback], stage: str | None
    ) -> Trainer:
        """Build a Trainer for a stage's fit; without a stage, one that records no metrics."""
        args = dict(args)
        callbacks = user_callbacks.for_stage(self._user_callbacks(args), stage)
        user_callbacks.refuse_clashing_files(callbacks, RunDirectory(self._directory).checkpoints)
        args["callbacks"] = [*own_callbacks, *callbacks]
        args["enable_progress_bar"] = any(isinstance(c, ProgressBar) for c in callbacks)
        args["enable_checkpointing"] = any(hasattr(c, "best_model_path") for c in callbacks)
        loggers = self.loggers.muted() if stage is None else self.loggers.for_fit()
        args["logger"] = loggers or False
        args["plugins"] = _with_cluster_environment(_as_list(args.get("plugins")))
        if args.get("strategy") == "ddp_spawn":
            args["strategy"] = "ddp"

        try:
            return self._trainer_class(**args, **self._subclass_arguments)
        except Exception as error:
            raise UserError(f"trainer: {error}") from error

    def _user_callbacks(self, args: dict[str, Any]) -> list[Callback]:
        """Build the config's callbacks anew, and add those among the Trainer's arguments."""
        callbacks = []
        for name, node in self._callback_nodes.items():
            if node:
                callbacks.append(instantiate(node, f"callbacks.{name}"))
        callbacks += _as_list(args.get("callbacks"))
        if args.get("enable_progress_bar") is False:
            return [callback for callback in callbacks if not isinstance(callback, ProgressBar)]
        return callbacks


def only_device(device: torch.device) -> int | list[int]:
    """Return the Trainer's `devices` argument that selects just this one."""
    if device.index:
        return [device.index]
    return 1


def _refuse_unsupported(args: dict[str, Any]) -> None:
    if args.get("reload_dataloaders_every_n_epochs"):
        raise UserError(
            "trainer.reload_dataloaders_every_n_epochs: a run reads its loaders once, so "
            "that it can resume exactly. Remove the key."
        )
    strategy = args.get("strategy", "auto")
    if strategy not in _STRATEGIES and type(strategy).__name__ != "DDPStrategy":
        raise UserError(
            f'trainer.strategy: "{strategy}" is not supported; sharded weights (FSDP, '
            f"DeepSpeed) can't be compressed or resumed exactly. Choose from: "
            f"{', '.join(_STRATEGIES)}."
        )


def _trainer_class(node: dict[str, Any]) -> type[Trainer]:
    if node.get("_target_") is None:
        return Trainer
    target = locate(node, "trainer")
    if not isinstance(target, type) or not issubclass(target, Trainer):
        raise UserError(
            f"trainer._target_: {node['_target_']} is not lightning.Trainer or a subclass of it. "
            "Name one, or remove the key."
        )
    return target


def _with_cluster_environment(plugins: list[Any]) -> list[Any]:
    if any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        return plugins
    # Left to itself, Lightning would take over a Slurm job's signals and ranks.
    return [*plugins, LightningEnvironment()]


def _built(value: Any, path: str) -> Any:
    """Instantiate the `_target_` nodes in a Trainer argument."""
    if isinstance(value, list):
        return [_built(item, path) for item in value]
    if not isinstance(value, dict):
        return value
    if PYTHON_OBJECT in value:
        return None  # This only describes an object that is given in Python.
    if "_target_" in value:
        return instantiate(value, path)
    return value


def _without_none(args: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in args.items() if value is not None}


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return list(value)
    return [value]
