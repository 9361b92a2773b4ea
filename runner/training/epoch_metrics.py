"""What a module has logged so far in an epoch. A schedule or a stop may depend on its mean."""

from typing import Any

import torch
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning.pytorch import Trainer
from torch import nn
from torchmetrics import Metric


def dump(trainer: Trainer) -> dict[str, Any]:
    results: Any = trainer.fit_loop.epoch_loop._results
    return {
        "logged": {
            key: [entry.value, getattr(entry, "cumulated_batch_size", None)]
            for key, entry in results.items()
            if entry.is_tensor and entry.meta.on_epoch and not entry.has_reset
        },
        "metrics": {
            name: [metric.update_count, metric.metric_state]
            for name, metric in _metrics(trainer.lightning_module).items()
        },
    }


def restore_metrics(module: nn.Module, saved: dict[str, Any]) -> None:
    for name, metric in _metrics(module).items():
        if name in saved["metrics"]:
            metric._update_count, state = saved["metrics"][name]
            for key, value in state.items():
                setattr(metric, key, move_data_to_device(value, metric.device))


def add_logged(trainer: Trainer, saved: dict[str, Any]) -> None:
    """Call after one batch. Lightning makes a sum at its first `log`, and two addends commute."""
    results: Any = trainer.fit_loop.epoch_loop._results
    for key, (value, count) in saved["logged"].items():
        if (entry := results.get(key)) is None:
            continue
        value = value.to(entry.value.device)
        if entry.meta.is_max_reduction or entry.meta.is_min_reduction:
            entry.value = entry.meta.reduce_fx(torch.stack([entry.value, value]))
        else:
            entry.value = entry.value + value
        if count is not None:
            entry.cumulated_batch_size = entry.cumulated_batch_size + count.to(value.device)
        entry._computed = None


def _metrics(module: nn.Module) -> dict[str, Metric]:
    return {name: part for name, part in module.named_modules() if isinstance(part, Metric)}
