"""Saving and loading whole models as packed files."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from runner.compression.attached.frozen import FrozenWeight
from runner.compression.attached.report import ModuleReport, ModuleStatus, set_status, status_of
from runner.compression.attached.shadow import latent, stacks_of, uncompiled
from runner.compression.attached.weights import compressed_weights, install
from runner.compression.format import manifest as container
from runner.compression.format.manifest import Manifest, ModuleRecord
from runner.compression.format.storage import WeightRecord, decode_weight, encode_weight
from runner.compression.format.streams import DamagedError
from runner.compression.runtime.convert import apply_current_mode
from runner.compression.tensor.layers import layers_of
from runner.compression.tensor.packed import PackedWeight
from runner.errors import UserError

M = TypeVar("M", bound=nn.Module)
FilePath = str | os.PathLike[str]
_LISTED = 8


def _key(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def _state(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The state dict with each tied tensor once, and the keys that were left out for that."""
    state = model.state_dict(keep_vars=True)
    # A weight that a kernel holds is rebuilt for each key, so its parameter tells the tie.
    owners = state | dict(model.named_parameters(remove_duplicate=False))
    first: dict[int, str] = {}
    for key, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise UserError(f'"{key}" is not a tensor, and a packed file holds tensors only.')
        if is_lazy(tensor) or tensor.is_meta:
            raise UserError(f'"{key}" is lazy or on the meta device. Give it real values first.')
        first.setdefault(id(owners[key]), key)
    ties = {key: stored for key in state if (stored := first[id(owners[key])]) != key}
    return {key: state[key] for key in first.values()}, ties


def save(model: nn.Module, path: FilePath, *, metadata: Mapping[str, Any] | None = None) -> None:
    """Write a compressed or float model, atomically. The same model gives the same bytes."""
    model = uncompiled(model)
    state, ties = _state(model)
    weights: dict[str, WeightRecord] = {}
    inputs = {}
    for weight in compressed_weights(model):
        inputs[weight.name] = weight.input
        if (key := _key(weight.name, weight.parameter)) in state:
            weights[key], data = encode_weight(weight.packed)
            state[key] = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    modules = {
        name: ModuleRecord(
            type=type(module).__name__,
            bits=32 if name in inputs else 8 * parameter.element_size(),
            input=inputs.get(name),
            **attrs.asdict(status_of(module)),
        )
        for name, module in model.named_modules()
        if (parameter := next(module.parameters(recurse=False), None)) is not None
    }
    tensors, storages = {}, set()
    for key, tensor in state.items():
        tensor = tensor.detach().cpu().contiguous()
        # safetensors refuses views of one storage, such as an LSTM's flattened weights.
        shared = tensor.untyped_storage().data_ptr() in storages
        storages.add(tensor.untyped_storage().data_ptr())
        tensors[key] = tensor.clone() if shared or tensor._base is not None else tensor
    manifest = Manifest(modules=modules, weights=weights, ties=ties, metadata=dict(metadata or {}))
    container.write(Path(path), manifest, tensors)


def load(path: FilePath, model: M) -> M:
    """Fill a float instance of the saved model's class, and return it. No code in the file runs."""
    target, path = uncompiled(model), Path(path)
    manifest, tensors = container.read(path)
    if any(stacks_of(module) for module in target.modules()):
        raise UserError(f"{path}: the model is already compressed. Load into a fresh instance.")
    if problems := list(_mismatches(target, manifest, tensors)):
        more = [f"and {len(problems) - _LISTED} more"] if len(problems) > _LISTED else []
        listed = "".join(f"\n  {problem}" for problem in (*problems[:_LISTED], *more))
        raise UserError(f"{path} does not fit this model. Build it as it was when saved.{listed}")
    packed = {}
    for key, record in manifest.weights.items():
        try:
            packed[key] = decode_weight(record, tensors.pop(key).numpy().tobytes())
        except DamagedError as error:
            raise container.damaged(path, f'"{key}": {error}') from error
    state = target.state_dict()
    state.update({k: tensors[s] for k in state if (s := manifest.ties.get(k, k)) in tensors})
    target.load_state_dict(state)
    _install(target, manifest, packed)
    apply_current_mode(target)
    return model


def _install(model: nn.Module, manifest: Manifest, packed: dict[str, PackedWeight]) -> None:
    frozen: dict[str, FrozenWeight] = {}
    for name, record in manifest.modules.items():
        module = model.get_submodule(name)
        fields = {field: getattr(record, field) for field in attrs.fields_dict(ModuleStatus)}
        set_status(module, ModuleStatus(**fields))
        for parameter in layers_of(module):
            key = manifest.ties.get(_key(name, parameter), _key(name, parameter))
            if key in packed:
                own = latent(module, parameter)
                weight = attrs.evolve(packed.pop(key).to(own.device), dtype=own.dtype)
                frozen[key] = FrozenWeight(weight, own)
            if key in frozen:
                install(module, parameter, frozen[key], record.input)


def _mismatches(model: nn.Module, manifest: Manifest, tensors: dict[str, Tensor]) -> Iterator[str]:
    state, ties = _state(model)
    modules = dict(model.named_modules())
    for key in (*state, *ties):
        if key not in tensors and key not in manifest.ties:
            yield f'"{key}" is missing from the file'
    for key in (*tensors, *manifest.ties):
        stored = manifest.ties.get(key, key)
        shape = (manifest.weights.get(stored) or tensors[stored]).shape
        if key not in state and key not in ties:
            yield f'"{key}" is not in the model'
        elif tuple(shape) != (own := tuple(state[ties.get(key, key)].shape)):
            yield f'"{key}" has shape {list(shape)} in the file and {list(own)} in the model'
        elif ties.get(key, key) != stored:
            yield f'"{key}" is tied to another tensor in only one of the two'
    yield from (
        f'module "{name}" is not in the model' for name in manifest.modules.keys() - modules
    )
    for key, record in manifest.weights.items():
        name, _, parameter = key.rpartition(".")
        if name in modules:
            layer = layers_of(modules[name]).get(parameter)
            if layer is None or layer.axis != record.axis or name not in manifest.modules:
                yield f'"{key}" belongs to another kind of layer in the model'


def read_metadata(path: FilePath) -> dict[str, Any]:
    """What was given to `save` as `metadata`."""
    return container.read(Path(path))[0].metadata


def describe(path: FilePath) -> list[ModuleReport]:
    """Each module's row, with the bytes, bits and sparsity that the file really has."""
    manifest, tensors = container.read(Path(path))
    keys: dict[str, list[str]] = {}
    for key in (*tensors, *manifest.ties):
        keys.setdefault(key.rpartition(".")[0], []).append(key)
    reports = []
    for name, record in manifest.modules.items():
        stored = [manifest.ties.get(key, key) for key in keys.get(name, [])]
        weights = [manifest.weights[key] for key in stored if key in manifest.weights]
        sizes = [torch.Size(weight.shape).numel() for weight in weights]
        pruned = sum(n - w.kept for n, w in zip(sizes, weights, strict=True) if w.kept is not None)
        reports.append(
            record.report(
                name,
                record.type,
                bits=weights[0].bits if weights else record.bits,
                sparsity=pruned / sum(sizes) if weights else 0.0,
                size=sum(tensors[key].nbytes for key in keys.get(name, []) if key in tensors),
            )
        )
    return reports


def stored_bytes(packed: PackedWeight) -> int:
    """What one weight's data takes in the file."""
    return len(encode_weight(packed)[1])


def float_bytes(model: nn.Module) -> int:
    """The size of the float model as plain safetensors, with tied tensors once."""
    state, _ = _state(uncompiled(model))
    header, offset = {}, 0
    for key, tensor in sorted(state.items(), key=lambda item: (-item[1].element_size(), item[0])):
        # All of safetensors' type names have three letters, but for these.
        kind = {torch.bfloat16: "BF16", torch.bool: "BOOL", torch.int8: "I8", torch.uint8: "U8"}
        span = [offset, offset := offset + tensor.nbytes]
        name = kind.get(tensor.dtype, "F32")
        header[key] = {"dtype": name, "shape": tensor.shape, "data_offsets": span}
    length = len(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode())
    return 8 + -(-length // 8) * 8 + offset
