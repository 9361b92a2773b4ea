"""Save and load whole models as packed files."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from runner.compression.attached.report import (
    ModuleReport,
)
from runner.compression.attached.shadow import stacks_of, uncompiled
from runner.compression.attached.weights import compressed_weights
from runner.compression.format import manifest as container
from runner.compression.format.edits import record_edits
from runner.compression.format.filling import fill
from runner.compression.format.manifest import Manifest, ModuleRecord
from runner.compression.format.matching import state_key, untied_state
from runner.compression.format.storage import WeightRecord, as_tensor, encode_weight
from runner.compression.format.tensor_files import header
from runner.compression.tensor.on_demand import spool_of
from runner.compression.tensor.packed import PackedInput, PackedWeight
from runner.errors import UserError

M = TypeVar("M", bound=nn.Module)
FilePath = str | os.PathLike[str]


def save(model: nn.Module, path: FilePath, *, metadata: Mapping[str, Any] | None = None) -> None:
    """Write a compressed or float model, atomically. The same model gives the same bytes."""
    model = uncompiled(model)
    state, ties = untied_state(model)
    weights: dict[str, WeightRecord] = {}
    inputs = {}
    spool = spool_of(model)
    for weight in compressed_weights(model):
        inputs[weight.name] = weight.input
        key = state_key(weight.name, weight.parameter)
        if key in state:
            record, data = encode_weight(weight.packed)
            weights[key] = record
            state[key] = as_tensor(data)
            if spool:
                state[key] = spool.keep(state[key])
    modules = _module_records(model, inputs)
    manifest = Manifest(
        edits=record_edits(model),
        modules=modules,
        weights=weights,
        ties=ties,
        metadata=dict(metadata or {}),
    )
    container.write(Path(path), manifest, state)


def _module_records(
    model: nn.Module, inputs: dict[str, PackedInput | None]
) -> dict[str, ModuleRecord]:
    """Describe each module with parameters. `inputs` has an entry for each compressed one."""
    records = {}
    for name, module in model.named_modules():
        parameter = next(module.parameters(recurse=False), None)
        if parameter is None:
            continue
        bits = 8 * parameter.element_size()
        if name in inputs:
            bits = 32  # The default, which is not written: the weight's record has the real bits.
        records[name] = ModuleRecord.of(
            module,
            bits=bits,
            input=inputs.get(name),
            saved_in_eval=not module.training and _has_own_train(module),
        )
    return records


def _has_own_train(module: nn.Module) -> bool:
    """Whether a change of mode may change the module's weights, as a LoRA layer's merging does."""
    owner = next(cls for cls in type(module).__mro__ if "train" in vars(cls))
    return not owner.__module__.startswith(("torch.", "transformers."))


def load(path: FilePath, model: M) -> M:
    """Fill a float instance of the saved model's class, and return it. No code in the file runs.

    The instance may be on the meta device. It then gets no floats for a weight that a kernel takes.
    """
    target = uncompiled(model)
    path = Path(path)
    manifest, tensors = container.read(path, on_demand=spool_of(target) is not None)
    if any(stacks_of(module) for module in target.modules()):
        raise UserError(f"{path}: the model is already compressed. Load into a fresh instance.")
    fill(path, target, manifest, tensors)
    return model


def read_metadata(path: FilePath) -> dict[str, Any]:
    """Return what was given to `save` as `metadata`."""
    manifest, _ = container.read(Path(path), on_demand=True)
    return manifest.metadata


def describe(path: FilePath) -> list[ModuleReport]:
    """Return each module's row, with the bytes, bits and sparsity that the file really has."""
    manifest, tensors = container.read(Path(path), on_demand=True)
    keys_by_module: dict[str, list[str]] = {}
    for key in (*tensors, *manifest.ties):
        module_name, _, _ = key.rpartition(".")
        keys_by_module.setdefault(module_name, []).append(key)

    reports = []
    for name, record in manifest.modules.items():
        keys = keys_by_module.get(name, [])
        stored_keys = [manifest.ties.get(key, key) for key in keys]
        weights = [manifest.weights[key] for key in stored_keys if key in manifest.weights]
        bits = record.bits
        sparsity = 0.0
        if weights:
            bits = weights[0].bits
            sparsity = _sparsity(weights)
        size = sum(tensors[key].nbytes for key in keys if key in tensors)
        reports.append(record.report(name, record.type, bits=bits, sparsity=sparsity, size=size))
    return reports


def _sparsity(weights: list[WeightRecord]) -> float:
    """Return the fraction of these weights' entries that is pruned."""
    total = 0
    pruned = 0
    for weight in weights:
        count = math.prod(weight.shape)
        total += count
        if weight.kept is not None:
            pruned += count - weight.kept
    return pruned / total


def stored_bytes(packed: PackedWeight) -> int:
    """Return the bytes that one weight's data takes in the file."""
    _, data = encode_weight(packed)
    return len(data)


def float_bytes(model: nn.Module) -> int:
    """Compute the bytes of the float model as plain safetensors, with tied tensors once."""
    state, _ = untied_state(uncompiled(model))
    return len(header(state)) + sum(tensor.nbytes for tensor in state.values())
