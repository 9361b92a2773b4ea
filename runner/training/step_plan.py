"""Work out at which optimizer step a fit starts, where it ends, and how long its schedule is."""

import math
from typing import Any

import attrs

from runner.config.settings import ENDLESS, Node
from runner.training.fit import Fit, step_limit


@attrs.define(kw_only=True)
class ScheduleProgress:
    """How far an optimizer is on its schedule, in steps, and the last epoch that this assumes.

    Checkpoints store these fields by name.
    """

    done: int
    total: int
    last_epoch: int


@attrs.frozen(kw_only=True)
class StepPlan:
    """The steps of one fit.

    Attributes:
        first_step: the optimizer steps that came before it.
        remaining: the optimizer steps that it will take.
        limits: the Trainer arguments that end it. None lifts a configured limit.
    """

    first_step: int
    remaining: int
    limits: dict[str, Any]


def plan_steps(fit: Fit, trainer: Node, epoch_batches: int, *, ignores_limits: bool) -> StepPlan:
    """Count the steps. With `ignores_limits`, only the fit's own last epoch ends it."""
    start = fit.start
    accumulation = trainer.get("accumulate_grad_batches") or 1
    steps_per_epoch = math.ceil(epoch_batches / accumulation)
    steps_into_epoch = start.batch // accumulation
    remaining = (fit.last_epoch - start.epoch + 1) * steps_per_epoch - steps_into_epoch

    # Fine-tuning counts its steps on from the float model's, so each is in metrics.csv once.
    baseline_steps = 0
    if fit.baseline is not None:
        baseline_steps = fit.baseline.step
    checkpoint = start.checkpoint
    if checkpoint is not None and (start.keeps_state or checkpoint.stopped):
        first_step = checkpoint.step
    else:
        first_step = baseline_steps + (start.epoch - 1) * steps_per_epoch + steps_into_epoch

    limits: dict[str, Any] = {"max_epochs": fit.last_epoch}
    if fit.last_epoch >= ENDLESS:
        limits["max_epochs"] = -1
    max_steps = step_limit(trainer)
    if ignores_limits:
        limits.update(max_steps=None, min_steps=None, min_epochs=None, max_time=None)
    elif max_steps is not None:
        limits["max_steps"] = baseline_steps + max_steps
        remaining = min(remaining, limits["max_steps"] - first_step)
    return StepPlan(first_step=first_step, remaining=remaining, limits=limits)


def plan_schedule(
    fit: Fit, saved_state: Node | None, remaining: int
) -> tuple[ScheduleProgress, bool]:
    """Return the schedule from here on, and whether it differs from the one in `saved_state`."""
    start = fit.start
    if saved_state is None or start.checkpoint is None:
        return ScheduleProgress(done=0, total=remaining, last_epoch=fit.last_epoch), False

    # A checkpoint that Lightning wrote has no record of a schedule.
    done = start.checkpoint.step
    if "course" in saved_state:
        saved = ScheduleProgress(**saved_state["course"])
        continues = start.source == "own" and start.checkpoint.next == (start.epoch, start.batch)
        if continues and saved.last_epoch == fit.last_epoch:
            return saved, False
        done = saved.done
    return ScheduleProgress(done=done, total=done + remaining, last_epoch=fit.last_epoch), True
