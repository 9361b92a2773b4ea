"""Train, compress, export and measure PyTorch models."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# These libraries report usage unless told not to, and read their switch when they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

# Each name is imported on first use, so that `import runner` imports neither torch nor Lightning.
_MODULES = {
    "Codec": "compression.methods",
    "Kernel": "compression.runtime.kernels",
    "ModuleOptimizationConfig": "compression.recipe.config",
    "OptimizationCallback": "training.optimization_callback",
    "OptimizationConfig": "compression.recipe.config",
    "PackedWeight": "compression.tensor.packed",
    "Pruner": "compression.methods",
    "Runner": "pipeline.job",
    "RuntimeMode": "compression.runtime.modes",
    "TrainerArgumentsCache": "training.trainer_cache",
    "UserError": "errors",
    "change_mode": "compression.runtime.modes",
    "compose": "hydra_app.compose",
    "compress": "compression.lifecycle",
    "convert": "compression.runtime.convert",
    "export": "pipeline.own_export",
    "kernel_report": "compression.runtime.convert",
    "load": "pipeline.loading",
    "pause_wrapping": "compression.runtime.modes",
    "register_kernel": "registry",
    "register_method": "registry",
    "save": "compression.format.file",
}
__all__ = [
    "Codec",
    "Kernel",
    "ModuleOptimizationConfig",
    "OptimizationCallback",
    "OptimizationConfig",
    "PackedWeight",
    "Pruner",
    "Runner",
    "RuntimeMode",
    "TrainerArgumentsCache",
    "UserError",
    "change_mode",
    "compose",
    "compress",
    "convert",
    "export",
    "kernel_report",
    "load",
    "pause_wrapping",
    "register_kernel",
    "register_method",
    "save",
]

if TYPE_CHECKING:
    # Editors and type checkers do not run `__getattr__`, so they get the same names from here.
    from runner.compression.format.file import save
    from runner.compression.lifecycle import compress
    from runner.compression.methods import Codec, Pruner
    from runner.compression.recipe.config import ModuleOptimizationConfig, OptimizationConfig
    from runner.compression.runtime.convert import convert, kernel_report
    from runner.compression.runtime.kernels import Kernel
    from runner.compression.runtime.modes import RuntimeMode, change_mode, pause_wrapping
    from runner.compression.tensor.packed import PackedWeight
    from runner.errors import UserError
    from runner.hydra_app.compose import compose
    from runner.pipeline.job import Runner
    from runner.pipeline.loading import load
    from runner.pipeline.own_export import export
    from runner.registry import register_kernel, register_method
    from runner.training.optimization_callback import OptimizationCallback
    from runner.training.trainer_cache import TrainerArgumentsCache
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'runner' has no attribute {name!r}")
        return getattr(import_module(f"runner.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
