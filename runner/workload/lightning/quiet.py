"""Use Lightning without its console output, and without lasting changes to global state."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger

TRAINER_DEFAULTS: dict[str, Any] = {
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    # Tensors made in inference mode could not be fine-tuned or exported afterwards.
    "inference_mode": False,
    # Our loaders split the batches among the processes themselves.
    "use_distributed_sampler": False,
}
# Patterns of Lightning's warnings about things that the runner has chosen or seen to.
_NEEDLESS_ADVICE = (
    ".*is smaller than the logging interval",
    ".*LeafSpec",
    ".*`IterableDataset` has `__len__` defined",
    ".*`srun` command is available",
    ".*PU available but not used",
    ".*module.s. in eval mode",
    ".*have no `val_dataloader`",
    ".*when logging on epoch level in distributed setting",
    ".*but have no logger configured",
    ".*Trying to infer the `batch_size`",
    ".*is not supported by the model summary",
    ".*removed from hparams because it cannot be pickled",
)


def probe_trainer(accelerator: Any = "cpu", devices: Any = 1) -> Trainer:
    """Build a silent Trainer, to try a LightningModule before the run's own Trainer exists."""
    return Trainer(
        accelerator=accelerator,
        devices=devices,
        logger=DummyLogger(),
        enable_checkpointing=False,
        enable_progress_bar=False,
        plugins=[LightningEnvironment()],
        **TRAINER_DEFAULTS,
    )


@contextmanager
def isolate_lightning() -> Iterator[None]:
    """Keep Lightning's advice off the console, and its global switches from outliving a job."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    loggers = [logging.getLogger("lightning.pytorch"), logging.getLogger("lightning.fabric")]
    levels = {logger: logger.level for logger in loggers}
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for advice in _NEEDLESS_ADVICE:
                warnings.filterwarnings("ignore", advice)
            yield
    finally:
        if torch.are_deterministic_algorithms_enabled() != deterministic:
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark
        for logger, level in levels.items():
            logger.setLevel(level)
