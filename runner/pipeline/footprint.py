"""Decide where a run can keep its weights, and refuse one that the machine can't hold."""

from collections.abc import Mapping
from pathlib import Path

from rich import filesize
from torch import nn

from runner.compression.recipe.config import OptimizationConfig
from runner.compression.recipe.plan import Plan, WeightPlan
from runner.compression.recipe.widths import has_slimmer
from runner.compression.tensor.on_demand import spool_of
from runner.config.settings import Settings
from runner.errors import UserError
from runner.exporting.contract import Exporter
from runner.system import resources
from runner.workload.placement import COPIES_IN_MEMORY

# Fitting a weight takes this many float32 copies of it, or of its Hessian.
_WORKING_COPIES = 4
# A packed weight that stays on disk is kept there decoded too, at a byte a code.
_SPOOLED_BYTES = 1.125
# The float model's file for the race: 16 bits a weight, and as much again while it is written.
_FLOAT_FILE_BYTES = 4
# An exporter that traces holds the float model in float32, and so does its runtime.
_TRACED_COPIES = 2


def memory_reason(
    settings: Settings,
    recipe: OptimizationConfig,
    exporters: Mapping[str, Exporter],
    *,
    searches: bool,
) -> str | None:
    """Say why this run needs its model's weights in memory, or return None if it does not."""
    methods = [method for _, rule in recipe.all_rules() for method in rule.methods.values()]
    needs = {need for method in methods for need in method.needs()}
    tracing = [name for name, exporter in exporters.items() if exporter.traces]
    reasons = {
        "runtime.weights is memory": settings.runtime.weights == "memory",
        "the run trains it": settings.max_epochs or recipe.finetune.epochs,
        "the run loads other weights into it": settings.weights or settings.resume.is_set,
        "a search needs its gradients": searches,
        "the recipe needs its gradients": has_slimmer(recipe) or needs & {"sensitivity", "trial"},
        f"the exporter {' and '.join(tracing)} takes it whole; gguf and hf don't": tracing,
        f"runtime.mode={settings.runtime.mode} gives it kernels": (
            settings.runtime.mode.lower() in ("cpu", "gpu")
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def refuse_oversized(
    model: nn.Module,
    plan: Plan,
    settings: Settings,
    exporters: Mapping[str, Exporter],
    folder: Path,
) -> None:
    """Compare the least that the run will need with what there is. It may need more."""
    is_on_disk = spool_of(model) is not None
    if settings.runtime.weights == "disk" and not is_on_disk:
        raise UserError(
            "runtime.weights=disk: only a Hugging Face model can stay on disk, and only if its "
            "safetensors files need no conversion. Set runtime.weights=auto."
        )

    memory = _WORKING_COPIES * 4 * max(map(_working_values, plan.targets), default=0)
    fix = "Give the largest layers a rule without gptq or sparsegpt."
    if not is_on_disk:
        memory += COPIES_IN_MEMORY * sum(weight.nbytes for weight in model.parameters())
        if any(exporter.traces for exporter in exporters.values()):
            memory += _TRACED_COPIES * 4 * sum(weight.numel() for weight in model.parameters())
        fix = "With the exporters gguf and hf alone, a Hugging Face model can stay on disk."
    available = resources.memory_bytes()
    if memory > available:
        raise UserError(
            f"model: this run needs at least {filesize.decimal(memory)} of memory, and this "
            f"machine has {filesize.decimal(available)}. {fix}"
        )

    disk = (1 + len(exporters)) * plan.bytes
    if is_on_disk:
        per_weight = _SPOOLED_BYTES
        if any(exporter.backend for exporter in exporters.values()):
            per_weight += _FLOAT_FILE_BYTES
        disk += int(per_weight * sum(map(_values, plan.targets)))
    written = sum(file.stat().st_size for file in folder.glob("model.*") if file.is_file())
    room = resources.free_disk_bytes(folder) + written
    if disk > room:
        raise UserError(
            f"output_root: this run needs at least {filesize.decimal(disk)} in {folder.parent}, "
            f"which has room for {filesize.decimal(room)}. Free some, or choose another."
        )


def _values(target: WeightPlan) -> int:
    layer = target.sites[0].layer
    return layer.rows * layer.columns


def _working_values(target: WeightPlan) -> int:
    methods = [method for method in (target.pruner, target.codec) if method]
    if any("hessian" in method.needs() for method in methods):
        return max(_values(target), target.sites[0].layer.columns ** 2)
    return _values(target)
