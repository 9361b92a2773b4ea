"""Save and restore what a module has logged so far in an epoch.

A schedule or an early stop may depend on the epoch's mean, so a restart must not lose it.
"""

from typing import Any

import torch
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning.pytorch import Trainer
from torch import nn
from torchmetrics import Metric


def dump(trainer: Trainer) -> dict[str, Any]:
    """Collect the running sums behind `self.log(on_epoch=True)`, and each torchmetric's state."""
    logged = {}
    for key, entry in _logged_results(trainer).items():
        if entry.is_tensor and entry.meta.on_epoch and not entry.has_reset:
            sample_count = getattr(entry, "cumulated_batch_size", None)
            logged[key] = [entry.value, sample_count]

    metrics = {}
    for name, metric in _torchmetrics(trainer.lightning_module).items():
        metrics[name] = [metric.update_count, metric.metric_state]
    return {"logged": logged, "metrics": metrics}


def restore_torchmetrics(module: nn.Module, saved: dict[str, Any]) -> None:
    """Overwrite the state of the module's torchmetrics with what `dump` collected."""
    for name, metric in _torchmetrics(module).items():
        if name not in saved["metrics"]:
            continue
        update_count, state = saved["metrics"][name]
        metric._update_count = update_count
        for key, value in state.items():
            setattr(metric, key, move_data_to_device(value, metric.device))


def add_logged_sums(trainer: Trainer, saved: dict[str, Any]) -> None:
    """Add the saved sums to Lightning's. Call this after exactly one batch.

    Lightning makes a sum only at its first `log`, and two addends give the same in either order.
    """
    results = _logged_results(trainer)
    for key, (value, sample_count) in saved["logged"].items():
        entry = results.get(key)
        if entry is None:
            continue
        value = value.to(entry.value.device)
        if entry.meta.is_max_reduction or entry.meta.is_min_reduction:
            entry.value = entry.meta.reduce_fx(torch.stack([entry.value, value]))
        else:
            entry.value = entry.value + value
        if sample_count is not None:
            entry.cumulated_batch_size = entry.cumulated_batch_size + sample_count.to(value.device)
        entry._computed = None


def _logged_results(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop._results


def _torchmetrics(module: nn.Module) -> dict[str, Metric]:
    return {name: part for name, part in module.named_modules() if isinstance(part, Metric)}
