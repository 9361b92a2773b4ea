"""Train, compress, export and measure PyTorch models."""

import os
from importlib import import_module
from typing import Any

# These libraries report usage unless told not to, and read their switch when they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# Loaded on first use, so that importing `runner` imports neither torch nor Lightning.
_HOMES = {
    "Codec": "compression.methods",
    "Kernel": "compression.kernels",
    "ModuleOptimizationConfig": "compression.config",
    "OptimizationCallback": "training.optimization_callback",
    "OptimizationConfig": "compression.config",
    "PackedWeight": "compression.packed",
    "Pruner": "compression.methods",
    "Runner": "job",
    "RuntimeMode": "compression.modes",
    "TrainerArgumentsCache": "training.trainer_cache",
    "UserError": "errors",
    "change_mode": "compression.modes",
    "compose": "config.compose",
    "compress": "compression.lifecycle",
    "convert": "compression.convert",
    "kernel_report": "compression.convert",
    "load": "compression.file",
    "pause_wrapping": "compression.modes",
    "register_kernel": "registry",
    "register_method": "registry",
    "save": "compression.file",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(import_module(f"runner.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
