"""The packed file as a container: safetensors, with a versioned and checksummed JSON manifest."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import attrs
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from runner.compression.attached.report import ModuleStatus, status_fields, status_of
from runner.compression.format import bundle
from runner.compression.format.edits import EditRecords
from runner.compression.format.storage import WeightRecord, as_tensor
from runner.compression.format.streams import DamagedError
from runner.compression.format.tensor_files import (
    TYPE_NAMES,
    data_of,
    tensors_on_demand,
    write_tensors,
)
from runner.compression.tensor.on_demand import loaded
from runner.compression.tensor.packed import PackedInput
from runner.errors import UserError
from runner.parsing.schema import Positive, structure
from runner.system.atomic import atomic_path

# The newest version. A file gets the oldest that can hold it: see `format_version`.
FORMAT = 3
KEY = "shrink_runner"
_VERSION_1_WEIGHTS = ("weight", "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


@attrs.frozen(kw_only=True)
class ModuleRecord(ModuleStatus):
    """One module's entry in the manifest.

    Attributes:
        bits: of a float module's parameters.
        saved_in_eval: it has its own `train` method, and its tensors are those of eval mode.
    """

    type: str
    bits: Positive = 32
    input: PackedInput | None = None
    saved_in_eval: bool = False

    @classmethod
    def of(cls, module: nn.Module, **fields: Any) -> Self:
        return cls(type=type(module).__name__, **status_fields(status_of(module)), **fields)


@attrs.frozen(kw_only=True)
class Manifest:
    """`weights` says which tensors are packed. `ties` maps a key to the one that is stored.

    All other fields describe the model as it is after `edits`.
    """

    edits: EditRecords = attrs.field(factory=dict)
    modules: dict[str, ModuleRecord] = attrs.field(factory=dict)
    weights: dict[str, WeightRecord] = attrs.field(factory=dict)
    ties: dict[str, str] = attrs.field(factory=dict)
    metadata: dict[str, Any] = attrs.field(factory=dict)


def format_version(manifest: Manifest) -> int:
    """Return the oldest version whose readers can load this file."""
    if any(record.compact for record in manifest.weights.values()):
        return 3
    parameter_names = {key.rpartition(".")[2] for key in manifest.weights}
    has_recurrent_weights = not parameter_names.issubset(_VERSION_1_WEIGHTS)
    is_smoothed = any(record.column_scale for record in manifest.weights.values())
    is_tuned = any(_is_tuned(record) for record in manifest.modules.values())
    if manifest.edits or has_recurrent_weights or is_smoothed or is_tuned:
        return 2
    return 1


def _is_tuned(record: ModuleRecord) -> bool:
    has_token_scales = record.input is not None and record.input.kind == "token"
    return has_token_scales or record.choice is not None


def _compact_json(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"))


def _checksum(body: Any, tensors: Mapping[str, Tensor]) -> str:
    """Return the CRC-32 of the manifest's body and of each tensor's name, type, shape and data."""
    total = zlib.crc32(_compact_json(body).encode())
    for name, tensor in sorted(tensors.items()):
        header = _compact_json([name, str(tensor.dtype), tensor.shape])
        total = zlib.crc32(header.encode(), total)
        total = zlib.crc32(data_of(tensor), total)
    return f"{total:08x}"


def _differs_from_default(field: "attrs.Attribute[Any]", value: Any) -> bool:
    return value != field.default and value not in ([], {})


def write(path: Path, manifest: Manifest, tensors: dict[str, Tensor]) -> None:
    """Write the manifest and the tensors to `path`, atomically."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file, as in {path / 'model.safetensors'}.")
    try:
        fields = attrs.asdict(manifest, filter=_differs_from_default)
        # Through JSON and back, so that the checksum covers what a reader will see.
        body = json.loads(_compact_json(fields))
    except TypeError as error:
        raise UserError(f"metadata: it must be plain JSON data ({error}).") from error
    version = format_version(manifest)
    if version >= 3:
        tensors = _bundled(body, tensors)
        body = {}
    text = _compact_json({"format": version, "checksum": _checksum(body, tensors), **body})
    with atomic_path(path) as partial:
        write_tensors(partial, tensors, {KEY: text})


def _bundled(body: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors with the small ones, and the manifest's body, in one bundle."""
    small = {
        key: tensor
        for key, tensor in tensors.items()
        if tensor.nbytes <= bundle.MAX_TENSOR_BYTES and tensor.dtype in TYPE_NAMES
    }
    large = {key: tensor for key, tensor in tensors.items() if key not in small}
    return {**large, bundle.KEY: as_tensor(bundle.encode(body, small))}


def damaged(path: Path, cause: object) -> UserError:
    """Make the error for a file whose content is broken."""
    return UserError(f"{path} is damaged: {cause}. Copy or make the file again.")


def read(path: Path, *, on_demand: bool = False) -> tuple[Manifest, dict[str, Tensor]]:
    """Read a packed file and check it. Return its manifest, and the tensors as they are stored.

    With `on_demand`, they are checked one by one, and none stays in memory but those of a bundle.
    """
    if not path.is_file():
        raise UserError(f"{path}: there is no such file. Give the path of a packed model.")
    try:
        stored, metadata = tensors_on_demand(path)
        body = _parse_body(path, metadata.get(KEY))
        tensors: dict[str, Tensor] = dict(stored)
        if not on_demand:
            tensors = {name: loaded(tensor) for name, tensor in stored.items()}
    except OSError as error:
        raise UserError(f"{path} can't be read: {error}.") from error
    except SafetensorError as error:
        raise damaged(path, f"it is cut short, or not a safetensors file ({error})") from error

    stored_checksum = body.pop("checksum", None)
    if stored_checksum != _checksum(body, tensors):
        raise damaged(path, "its checksum does not match its content")
    if bundle.KEY in tensors:
        try:
            body, small = bundle.decode(bytes(data_of(tensors.pop(bundle.KEY))))
        except DamagedError as error:
            raise damaged(path, error) from error
        tensors |= small
    try:
        manifest = structure(body, Manifest, "manifest")
    except UserError as error:
        first_line = str(error).splitlines()[0]
        raise damaged(path, first_line.rstrip(".")) from error
    for name in (*manifest.weights, *manifest.ties.values()):
        if name not in tensors or (name in manifest.weights and tensors[name].dtype != torch.uint8):
            raise damaged(path, f'the data of "{name}" is missing')
    return manifest, tensors


def _parse_body(path: Path, text: str | None) -> dict[str, Any]:
    """Parse the manifest's JSON, check its format version, and return the other fields."""
    if text is None:
        raise UserError(
            f"{path} has no manifest, so it is damaged or not a packed model. "
            "Load plain weights with load_state_dict, or with weights=PATH."
        )
    try:
        body = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, "its manifest is not JSON") from error
    version = None
    if isinstance(body, dict):
        version = body.pop("format", None)
    if type(version) is not int or version < 1:
        raise damaged(path, "its manifest has no format version")
    if version > FORMAT:
        raise UserError(
            f"{path} has format version {version}, which is newer than the version {FORMAT} "
            "that this Shrink Runner reads. Upgrade shrink-runner."
        )
    return dict(body)
