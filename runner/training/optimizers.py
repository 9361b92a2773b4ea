"""Build the optimizer and schedule that the config names, and restore their state."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from runner.compression.tensor.calls import tensors
from runner.config.settings import ENDLESS, Node
from runner.config.targets import instantiate
from runner.errors import UserError

# The names under which schedulers take the length of the training.
_LENGTH_KEYS = ("total_steps", "T_max", "total_iters")


class DropDenormals(Callback):
    """Zeroes vanishing moments, as those of pruned weights are, before they slow the CPU tenfold.

    torch's own switch for this holds per thread, so results would depend on which thread ran what.
    """

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if trainer.global_step % 100 != 99:
            return
        for moment in tensors(list(optimizer.state.values())):
            if moment.dtype == torch.float32 and moment.is_cpu and not moment.is_sparse:
                moment.masked_fill_(moment.abs() < 1e-30, 0)


def configure(
    parameters: Iterable[nn.Parameter], optimizer: Node, scheduler: Node, total_steps: int
) -> dict[str, Any]:
    """Build what `configure_optimizers` returns, from the two config nodes."""
    built = instantiate(optimizer, "optimizer", list(parameters))
    if not scheduler.get("_target_"):
        return {"optimizer": built}
    return {"optimizer": built, "lr_scheduler": _scheduler_config(scheduler, built, total_steps)}


def _scheduler_config(scheduler: Node, optimizer: Optimizer, total_steps: int) -> dict[str, Any]:
    """Build the scheduler, and tell Lightning when to step it.

    It steps after each optimizer step if it takes its length from us, else after each epoch; its
    `interval` key can say otherwise.
    """
    node = dict(scheduler)
    needs_length = any(key in node and node[key] is None for key in _LENGTH_KEYS)
    if needs_length and total_steps >= ENDLESS:
        raise UserError(
            "scheduler: it needs the length of the training. Set trainer.max_epochs or "
            "trainer.max_steps, or choose scheduler=plateau or scheduler=none."
        )

    usual_interval = "step" if needs_length else "epoch"
    config = {"interval": node.pop("interval", usual_interval)}
    if "monitor" in node:
        config["monitor"] = node.pop("monitor")
        config["strict"] = False
    lengths = dict.fromkeys(_LENGTH_KEYS, max(total_steps, 1))
    max_lr = optimizer.defaults["lr"]
    config["scheduler"] = instantiate(node, "scheduler", optimizer, max_lr=max_lr, **lengths)
    return config


def restore(
    optimizers: list[Optimizer], schedulers: list[Any], content: dict[str, Any], *, replay: bool
) -> None:
    """Load saved state. With `replay`, new schedules are stepped to where the old ones stood."""
    scheduler_states = content.get("lr_schedulers", [])
    optimizer_states = content["optimizer_states"]
    if len(optimizer_states) != len(optimizers):
        raise ValueError("it has another number of optimizers")

    on_new_schedule = []
    for scheduler, state in zip(schedulers, scheduler_states, strict=False):
        if replay and not isinstance(scheduler, ReduceLROnPlateau):
            _step_to(scheduler, state["last_epoch"])
            on_new_schedule.append(scheduler.optimizer)
        else:
            scheduler.load_state_dict(state)

    for optimizer, state in zip(optimizers, optimizer_states, strict=True):
        if optimizer in on_new_schedule:
            # Keep the rates that the new schedule has just set.
            state = {**state, "param_groups": optimizer.state_dict()["param_groups"]}
        optimizer.load_state_dict(state)


def _step_to(scheduler: Any, count: int) -> None:
    # torch warns of a scheduler that steps before its optimizer has.
    with warnings.catch_warnings(action="ignore"):
        while scheduler.last_epoch < count:
            scheduler.step()
