"""The optimizer and schedule that the config names."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..config.settings import ENDLESS, Node
from ..config.targets import instantiate
from ..errors import UserError

_LENGTHS = ("total_steps", "T_max", "total_iters")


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
