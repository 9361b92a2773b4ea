"""Load a state dict, safetensors file or Lightning checkpoint, and run no code from it."""

import logging
import pickle
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from runner.compression.format import manifest
from runner.errors import UserError
from runner.workload.origin import WeightsOrigin, set_weights_origin

log = logging.getLogger(__name__)

# The entries under which training scripts save a state dict.
_STATE_KEYS = ("state_dict", "model_state_dict", "model", "module")
_WRAPPER_PREFIXES = ("model.", "module.")
_MAX_PREFIX_DEPTH = 4
_MAX_LISTED_KEYS = 8


def load_weights(model: nn.Module, path: str | Path) -> None:
    """Fill `model` from the file, or leave it as it is and raise a UserError that says why."""
    try:
        state = _read_state_dict(Path(path))
        expected = model.state_dict(keep_vars=True)
        state = _match_names(state, expected)
        _fill_in_omitted(state, expected)
        _check_fit(state, expected)
        _check_finite(state, expected)
    except UserError as error:
        raise UserError(f"weights={path}: {error}") from error
    model.load_state_dict(state)
    dtypes = {key: value.dtype for key, value in state.items() if isinstance(value, Tensor)}
    set_weights_origin(model, WeightsOrigin(source=str(path), dtypes=dtypes))


def _read_state_dict(path: Path) -> dict[str, Any]:
    """Tell the format from the first bytes, read the file, and find the state dict in it."""
    try:
        with path.open("rb") as file:
            head = file.read(32)
    except OSError as error:
        raise UserError(f"can't be read ({error.strerror}). Give the path of a file.") from error
    if head.startswith(b"version https://git-lfs"):
        raise UserError("is a Git LFS pointer, not the weights. Run: git lfs pull")

    # safetensors begins with a length of 8 bytes, and then a JSON header.
    is_safetensors = head[8:9] == b"{"
    content = _read_safetensors(path) if is_safetensors else _read_torch(path, head)

    for key in _STATE_KEYS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping) or not any(isinstance(v, Tensor) for v in content.values()):
        raise UserError(
            "holds no state dict. A whole pickled model can't be read without running its code. "
            "Save it with: torch.save(model.state_dict(), path)"
        )
    return {str(key): value for key, value in content.items()}


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if manifest.KEY in metadata:
                raise UserError(
                    "is a packed model, not float weights. Give a checkpoint of its run, "
                    "or use it as it is with run=DIRECTORY or runner.load."
                )
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise UserError(f"is truncated or damaged ({error}). Copy it again.") from error


class _StandIn:
    """Stands in for each class or function that a checkpoint names, such as its hyper-parameters'.

    It makes a Counter, the one type that torch's restricted unpickler gives both items and state.
    """

    def __new__(cls, *arguments: Any) -> Any:
        stand_in: Counter[Any] = Counter()
        vars(stand_in)["__setstate__"] = lambda state: None
        return stand_in


def _read_torch(path: Path, head: bytes) -> Any:
    """Unpickle with torch's restricted loader. Objects of other types become stand-ins."""
    try:
        unsafe_names = []
        if head.startswith(b"PK"):
            _check_archive(path)
            unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: list[Any] = [(_StandIn, name) for name in unsafe_names]
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except UserError:
        raise
    except pickle.UnpicklingError as error:
        raise UserError(
            "is not a weights file, or holds objects that can't be read without running code. "
            "Save it with: torch.save(model.state_dict(), path)"
        ) from error
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(
            f"is truncated, damaged or not a weights file ({type(error).__name__}). Copy it again."
        ) from error


def _check_archive(path: Path) -> None:
    """Refuse TorchScript, and a zip archive that fails its checksums."""
    with zipfile.ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise UserError("is TorchScript. Save model.state_dict() instead.")
        # torch itself ignores the checksums, and can be told to write none.
        if not any(entry.CRC for entry in archive.infolist()):
            return
        damaged_entry = archive.testzip()
        if damaged_entry:
            raise UserError(f"is damaged: {damaged_entry} fails its checksum. Copy it again.")


def _match_names(state: dict[str, Any], expected: dict[str, Any]) -> dict[str, Any]:
    """Add or remove the prefixes of wrappers, in the way that matches most of the model's names.

    Keys outside a removed prefix are left out, with a warning.
    """
    # torch.compile adds this wherever it is applied, in the file or in the model.
    model_keys = {key.replace("_orig_mod.", ""): key for key in expected}
    state = {key.replace("_orig_mod.", ""): value for key, value in state.items()}

    matches = _count_matches_by_prefix(state, model_keys)
    most_matches = max(matches.values(), default=0)
    # The wrapper may be around the model instead, and missing from the file.
    for wrapper in _WRAPPER_PREFIXES:
        if sum(wrapper + key in model_keys for key in state) > most_matches:
            return {model_keys.get(wrapper + key, key): value for key, value in state.items()}

    best_prefixes = [prefix for prefix, count in matches.items() if count == most_matches]
    prefix = _choose_prefix(best_prefixes, matches_every_key=most_matches == len(model_keys))
    outside = [key for key in state if not key.startswith(prefix)]
    # An unknown prefix that matches only part of the model is too weak a reason to drop keys.
    is_trusted = _is_wrapper_prefix(prefix) or most_matches >= len(model_keys)
    if is_trusted or not outside:
        if outside:
            log.warning("weights: taking %s* and leaving out %s", prefix, _format_keys(outside))
        inside = [key for key in state if key.startswith(prefix)]
        state = {key.removeprefix(prefix): state[key] for key in inside}
    return {model_keys.get(key, key): value for key, value in state.items()}


def _count_matches_by_prefix(state: dict[str, Any], model_keys: dict[str, str]) -> Counter[str]:
    """Count, for each prefix, the file's keys that are the model's once it is removed.

    A LightningModule may keep its network under any name, beside a loss or a second network.
    """
    matches: Counter[str] = Counter()
    for key in state:
        after_dots = [dot.end() for dot in re.finditer(r"\.", key)]
        for length in [0, *after_dots[:_MAX_PREFIX_DEPTH]]:
            if key[length:] in model_keys:
                matches[key[:length]] += 1
    return matches


def _choose_prefix(prefixes: list[str], *, matches_every_key: bool) -> str:
    """Pick the shortest of equally good prefixes, a wrapper's first. Refuse to guess a model."""
    wrappers = [prefix for prefix in prefixes if _is_wrapper_prefix(prefix)]
    if wrappers:
        return min(wrappers, key=len)
    if len(prefixes) > 1 and matches_every_key:
        listed = _format_keys(prefixes)
        raise UserError(f"holds several such models: {listed} Save the one you mean.")
    return min(prefixes, key=len, default="")


def _is_wrapper_prefix(prefix: str) -> bool:
    return re.fullmatch(r"(model\.|module\.)*", prefix) is not None


def _values_by_tensor_id(state: dict[str, Any], expected: dict[str, Any]) -> dict[int, Any]:
    """Map the `id` of each of the model's tensors to the file's value. Tied names share one."""
    return {id(expected[key]): value for key, value in state.items() if key in expected}


def _fill_in_omitted(state: dict[str, Any], expected: dict[str, Any]) -> None:
    """Add to `state`, in place, the entries that a file may leave out."""
    values = _values_by_tensor_id(state, expected)
    for key, tensor in expected.items():
        if key in state:
            continue
        if id(tensor) in values:  # safetensors holds a tied weight under one of its names only
            state[key] = values[id(tensor)]
        elif key.endswith("num_batches_tracked"):  # older files lack these counters
            state[key] = tensor


def _check_fit(state: dict[str, Any], expected: dict[str, Any]) -> None:
    """Raise one error that lists every way in which the file's entries differ from the model's."""
    values = _values_by_tensor_id(state, expected)
    not_tensors = []
    misshapen = []
    untied = []
    for key, tensor in expected.items():
        if key not in state or not isinstance(tensor, Tensor):
            continue
        value = state[key]
        if not isinstance(value, Tensor):
            not_tensors.append(key)
            continue
        if not nn.parameter.is_lazy(tensor) and value.shape != tensor.shape:
            misshapen.append(f"{key} is {list(value.shape)}, not {list(tensor.shape)}")
        if _tensors_differ(value, values[id(tensor)]):
            untied.append(key)

    mismatches = {
        "missing": [key for key in expected if key not in state],
        "extra": [key for key in state if key not in expected],
        "not tensors": not_tensors,
        "misshapen": misshapen,
        "tied in the model but different in the file": untied,
    }
    lines = [f"  {kind}: {_format_keys(keys)}" for kind, keys in mismatches.items() if keys]
    if lines:
        raise UserError(
            "does not fit the model. Check `model` and its arguments.\n" + "\n".join(lines)
        )


def _tensors_differ(tensor: Tensor, other: Any) -> bool:
    return isinstance(other, Tensor) and tensor is not other and not torch.equal(tensor, other)


def _check_finite(state: dict[str, Any], expected: dict[str, Any]) -> None:
    """Refuse NaN in any tensor, and infinity in parameters."""
    keys = [key for key, value in expected.items() if isinstance(value, Tensor)]
    broken = [key for key in keys if state[key].isnan().any()]
    if not broken:
        # Buffers may hold infinities on purpose, as attention masks do.
        parameters = [key for key in keys if isinstance(expected[key], nn.Parameter)]
        broken = [key for key in parameters if state[key].isinf().any()]
    if broken:
        listed = _format_keys(broken)
        raise UserError(f"has NaN or infinity in {listed}. Use an earlier checkpoint.")


def _format_keys(keys: list[str]) -> str:
    text = "; ".join(keys[:_MAX_LISTED_KEYS])
    if len(keys) > _MAX_LISTED_KEYS:
        text += f"; {len(keys) - _MAX_LISTED_KEYS} more"
    return text
