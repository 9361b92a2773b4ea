"""Write and read safetensors files one tensor at a time, which the library's writer can't do."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from runner.compression.tensor.on_demand import OnDemand, Spool, loaded, raw_bytes
from runner.errors import UserError

# The format's name of each type, in the order in which the library stores them.
TYPE_NAMES = {
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float64: "F64",
    torch.complex64: "C64",
    torch.float32: "F32",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}


def header(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> bytes:
    """Return all that comes before the tensors' data. No tensor is read."""
    entries: dict[str, object] = {}
    if metadata is not None:
        entries["__metadata__"] = dict(metadata)
    offset = 0
    for key in _stored_order(tensors):
        tensor = tensors[key]
        entries[key] = {
            "dtype": TYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Write the bytes that the library would."""
    with path.open("wb") as file:
        file.write(header(tensors, metadata))
        for key in _stored_order(tensors):
            file.write(data_of(tensors[key]))


def data_of(tensor: Tensor) -> memoryview:
    """Return a tensor's bytes, as a file holds them."""
    return raw_bytes(loaded(tensor).detach().cpu().contiguous())


def _stored_order(tensors: Mapping[str, Tensor]) -> list[str]:
    for key, tensor in tensors.items():
        if tensor.dtype not in TYPE_NAMES:
            raise UserError(f'"{key}" is of type {tensor.dtype}, which a packed file can\'t hold.')
    types = list(TYPE_NAMES)
    return sorted(tensors, key=lambda key: (types.index(tensors[key].dtype), key))


def tensors_on_demand(
    path: Path, spool: Spool | None = None
) -> tuple[dict[str, OnDemand], dict[str, str]]:
    """Return a file's tensors, of which none is read yet, and its metadata."""
    # Not mapped, so that the memory of each tensor is freed on its own.
    file = safe_open(path, "pt", backend="pread")
    tensors = {}
    for key in file.keys():  # noqa: SIM118
        entry = file.get_slice(key)
        if entry.get_dtype() not in TYPES:
            raise UserError(f'{path}: "{key}" is of type {entry.get_dtype()}, which is not read.')
        read = partial(file.get_tensor, key)
        tensors[key] = OnDemand(read, entry.get_shape(), TYPES[entry.get_dtype()], spool=spool)
    return tensors, file.metadata() or {}
