"""Warn of config keys that the user's model or batches leave unused.

`hydra_app/unused_overrides.py` finds those that the config alone shows.
"""

import logging
from collections.abc import Mapping
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from torch import nn

from runner.compression.recipe.config import OptimizationConfig
from runner.config.settings import is_under
from runner.workload.models import is_lightning
from runner.workload.workload import Workload

log = logging.getLogger(__name__)


def warn_of_optimizer(model: nn.Module, recipe: OptimizationConfig) -> None:
    """Warn of the command's `optimizer` and `scheduler` overrides, if the model has its own."""
    if not is_lightning(model) or not HydraConfig.initialized():
        return
    finetune = recipe.finetune
    if finetune.trains and (finetune.optimizer or finetune.scheduler or finetune.lr):
        return  # This fine-tuning builds on the two keys.
    typed: Any = OmegaConf.to_container(HydraConfig.get().overrides.task)
    unused = [
        line
        for line in typed
        if is_under(line.lstrip("+~").partition("=")[0], "optimizer", "scheduler")
    ]
    if unused:
        log.warning(
            "%s: not used, because %s makes its own optimizers. Set its arguments under model.",
            " ".join(unused),
            type(model).__name__,
        )


def warn_of_objective(model: nn.Module, workload: Workload) -> None:
    """Warn of `objective` keys that don't apply to this model and data."""
    objective = workload.objective
    if is_lightning(model):
        for key in ("loss", "metrics"):
            if getattr(objective, key):
                log.warning(
                    "objective.%s: not used, because %s computes its own.",
                    key,
                    type(model).__name__,
                )
    if objective.target and not isinstance(workload.data.first_batch, Mapping):
        log.warning("objective.target: not used, because the batches are no dicts.")
    if objective.outputs == "probabilities":
        info = workload.data.info_if_known
        if info is not None and info.kind == "regression":
            log.warning("objective.outputs: not used, because the targets are no classes.")
