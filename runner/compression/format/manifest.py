"""The packed file as a container: safetensors, with a versioned and checksummed JSON manifest."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from runner.compression.attached.report import ModuleStatus
from runner.compression.format.storage import WeightRecord
from runner.compression.tensor.packed import PackedInput
from runner.errors import UserError
from runner.parsing.schema import Positive, structure
from runner.system.atomic import atomic_path

FORMAT = 1
KEY = "shrink_runner"


@attrs.frozen(kw_only=True)
class ModuleRecord(ModuleStatus):
    """`bits` is that of a float module's parameters."""

    type: str
    bits: Positive = 32
    input: PackedInput | None = None


@attrs.frozen(kw_only=True)
class Manifest:
    """`weights` says which tensors are packed. `ties` maps a key to the one that is stored."""

    modules: dict[str, ModuleRecord] = attrs.field(factory=dict)
    weights: dict[str, WeightRecord] = attrs.field(factory=dict)
    ties: dict[str, str] = attrs.field(factory=dict)
    metadata: dict[str, Any] = attrs.field(factory=dict)


def _json(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"))


def _checksum(body: Any, tensors: Mapping[str, Tensor]) -> str:
    total = zlib.crc32(_json(body).encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(_json([name, str(tensor.dtype), tensor.shape]).encode(), total)
        if tensor.numel():
            total = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def _is_said(field: "attrs.Attribute[Any]", value: Any) -> bool:
    return value != field.default and value not in ([], {})


def write(path: Path, manifest: Manifest, tensors: dict[str, Tensor]) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file, as in {path / 'model.safetensors'}.")
    try:
        body = json.loads(_json(attrs.asdict(manifest, filter=_is_said)))
    except TypeError as error:
        raise UserError(f"metadata: it must be plain JSON data ({error}).") from error
    text = _json({"format": FORMAT, "checksum": _checksum(body, tensors), **body})
    # One metadata key only: safetensors writes several in a random order.
    content = safetensors.torch.save(tensors, {KEY: text})
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def damaged(path: Path, cause: object) -> UserError:
    return UserError(f"{path} is damaged: {cause}. Copy or make the file again.")


def read(path: Path) -> tuple[Manifest, dict[str, Tensor]]:
    """The checked manifest, and the tensors as they are stored."""
    if not path.is_file():
        raise UserError(f"{path}: there is no such file. Give the path of a packed model.")
    try:
        with safe_open(path, "pt") as file:
            body = _body(path, (file.metadata() or {}).get(KEY))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise UserError(f"{path} can't be read: {error}.") from error
    except SafetensorError as error:
        raise damaged(path, f"it is cut short, or not a safetensors file ({error})") from error
    stored = body.pop("checksum", None)
    if stored != _checksum(body, tensors):
        raise damaged(path, "its checksum does not match its content")
    try:
        manifest = structure(body, Manifest, "manifest")
    except UserError as error:
        raise damaged(path, str(error).splitlines()[0].rstrip(".")) from error
    for name in (*manifest.weights, *manifest.ties.values()):
        if name not in tensors or (name in manifest.weights and tensors[name].dtype != torch.uint8):
            raise damaged(path, f'the data of "{name}" is missing')
    return manifest, tensors


def _body(path: Path, text: str | None) -> dict[str, Any]:
    if text is None:
        raise UserError(
            f"{path} has no manifest, so it is damaged or not a packed model. "
            "Load plain weights with load_state_dict, or with weights=PATH."
        )
    try:
        body = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, "its manifest is not JSON") from error
    version = body.pop("format", None) if isinstance(body, dict) else None
    if type(version) is not int or version < 1:
        raise damaged(path, "its manifest has no format version")
    if version > FORMAT:
        raise UserError(
            f"{path} has format version {version}, which is newer than the version {FORMAT} "
            "that this Shrink Runner reads. Upgrade shrink-runner."
        )
    return dict(body)
