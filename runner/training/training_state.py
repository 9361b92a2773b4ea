"""Collect a fit's state for a checkpoint, and put it back. The keys here are stored in files."""

from typing import Any

import attrs
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from runner.errors import UserError
from runner.runs.checkpoints import files
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.training import epoch_metrics, optimizers, position
from runner.training.step_plan import ScheduleProgress

# `Supervised` holds a plain model under this name.
_NETWORK_PREFIX = "network."


def dump(
    trainer: Trainer, network: nn.Module, header: CheckpointInfo, schedule: ScheduleProgress
) -> dict[str, Any]:
    """Return Lightning's checkpoint, with what an exact resume needs beyond it."""
    module = trainer.lightning_module
    content = position.dump(trainer)
    if module is not network:
        content["objective"] = _split_off_objective(content["state_dict"])

    content["epoch"] = header.epoch - 1
    content["course"] = attrs.asdict(schedule)
    content["metrics"] = dict(trainer.callback_metrics)
    content["should_stop"] = trainer.should_stop
    if header.batch is not None:
        content["epoch_metrics"] = epoch_metrics.dump(trainer)
    if not module.automatic_optimization:
        # Such a module may be in the middle of accumulating.
        content["gradients"] = [parameter.grad for parameter in module.parameters()]
    return content


def restore(
    trainer: Trainer, network: nn.Module, content: dict[str, Any], *, schedule_changed: bool
) -> None:
    """Load a checkpoint into the model, optimizers, data module and callbacks of a running fit."""
    module = trainer.lightning_module
    module.on_load_checkpoint(content)
    # The weights of a checkpoint that Lightning wrote were loaded when the model was built.
    if files.KEY in content:
        network.load_state_dict(content["state_dict"])
    if "objective" in content:
        module.load_state_dict(content["objective"], strict=False)
        content = {**content, "state_dict": _joined_with_objective(content)}

    _restore_optimizers(trainer, content, schedule_changed)
    _restore_plugins_and_callbacks(trainer, content)
    _restore_gradients(module, content.get("gradients", []))
    trainer.callback_metrics.update(content.get("metrics", {}))
    trainer.should_stop = False
    if not schedule_changed:
        trainer.should_stop = content.get("should_stop", False)


def _split_off_objective(state: dict[str, Any]) -> dict[str, Any]:
    """Take the state of the loss and metrics out of `state`, and return it.

    What stays has the user's own keys, so that the checkpoint loads into their model as it is.
    """
    objective_keys = [key for key in state if not key.startswith(_NETWORK_PREFIX)]
    objective = {key: state.pop(key) for key in objective_keys}
    consume_prefix_in_state_dict_if_present(state, _NETWORK_PREFIX)
    return objective


def _joined_with_objective(content: dict[str, Any]) -> dict[str, Any]:
    """Return the state of the whole LightningModule, which is what callbacks expect."""
    network_state = {_NETWORK_PREFIX + key: value for key, value in content["state_dict"].items()}
    return {**network_state, **content["objective"]}


def _restore_optimizers(trainer: Trainer, content: dict[str, Any], schedule_changed: bool) -> None:
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    try:
        optimizers.restore(trainer.optimizers, schedulers, content, replay=schedule_changed)
    except (KeyError, ValueError) as error:
        raise UserError(
            f"resume.load: the checkpoint's optimizer does not fit this run's: {error}. "
            "To take only its weights, add resume.start_epoch=1."
        ) from error


def _restore_plugins_and_callbacks(trainer: Any, content: dict[str, Any]) -> None:
    for owner in (trainer.precision_plugin, trainer.datamodule):
        state = content.get(type(owner).__qualname__)
        if owner is not None and state:
            owner.load_state_dict(state)

    for callback in trainer.callbacks:
        callback.on_load_checkpoint(trainer, trainer.lightning_module, content)
        state = content.get("callbacks", {}).get(callback.state_key)
        if state:
            callback.load_state_dict(state)


def _restore_gradients(module: LightningModule, gradients: list[Any]) -> None:
    for parameter, gradient in zip(module.parameters(), gradients, strict=False):
        if gradient is not None:
            gradient = gradient.to(parameter.device)
        parameter.grad = gradient
