"""The optimizer and schedule that the config names."""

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

_LENGTHS = ("total_steps", "T_max", "total_iters")


class DropDenormals(Callback):
    """Zeroes vanishing moments, as those of pruned weights are, before they slow the CPU tenfold.

    torch's own switch for this holds per thread, so results would depend on which thread ran what.
    """

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if trainer.global_step % 100 == 99:
            for moment in tensors(list(optimizer.state.values())):
                if moment.dtype == torch.float32 and moment.is_cpu and not moment.is_sparse:
                    moment.masked_fill_(moment.abs() < 1e-30, 0)


def configure(
    parameters: Iterable[nn.Parameter], optimizer: Node, scheduler: Node, total_steps: int
) -> dict[str, Any]:
    """What `configure_optimizers` returns.

    A scheduler steps after each optimizer step if it takes its length from us, else after each
    epoch; its `interval` key can say otherwise.
    """
    built = instantiate(optimizer, "optimizer", list(parameters))
    if not scheduler.get("_target_"):
        return {"optimizer": built}
    node = dict(scheduler)
    by_step = any(node.get(key, 0) is None for key in _LENGTHS)
    if by_step and total_steps >= ENDLESS:
        raise UserError(
            "scheduler: it needs the length of the training. Set trainer.max_epochs or "
            "trainer.max_steps, or choose scheduler=plateau or scheduler=none."
        )
    config = {"interval": node.pop("interval", "step" if by_step else "epoch")}
    if "monitor" in node:
        config |= {"monitor": node.pop("monitor"), "strict": False}
    lengths = dict.fromkeys(_LENGTHS, max(total_steps, 1))
    config["scheduler"] = instantiate(
        node, "scheduler", built, max_lr=built.defaults["lr"], **lengths
    )
    return {"optimizer": built, "lr_scheduler": config}


def restore(
    optimizers: list[Optimizer], schedulers: list[Any], content: dict[str, Any], *, replay: bool
) -> None:
    """Load saved state. With `replay`, new schedules are stepped to where the old ones stood."""
    old_schedules = content.get("lr_schedulers", [])
    if len(content["optimizer_states"]) != len(optimizers):
        raise ValueError("it has another number of optimizers")
    replayed = []
    for scheduler, state in zip(schedulers, old_schedules, strict=False):
        if replay and not isinstance(scheduler, ReduceLROnPlateau):
            replayed.append(scheduler.optimizer)
            with warnings.catch_warnings(action="ignore"):
                while scheduler.last_epoch < state["last_epoch"]:
                    scheduler.step()
        else:
            scheduler.load_state_dict(state)
    for optimizer, state in zip(optimizers, content["optimizer_states"], strict=True):
        if any(optimizer is other for other in replayed):
            state = {**state, "param_groups": optimizer.state_dict()["param_groups"]}
        optimizer.load_state_dict(state)
