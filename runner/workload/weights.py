"""Initial weights: state dicts, safetensors and Lightning checkpoints. No code from them runs."""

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

log = logging.getLogger(__name__)
_STATE_KEYS = ("state_dict", "model_state_dict", "model", "module")
_WRAPPERS = ("model.", "module.")
_MOST_WRAPPERS = 4
_LISTED = 8


def load_weights(model: nn.Module, path: str | Path) -> None:
    """Fill `model` from the file, or leave it as it is and say why the two do not fit."""
    try:
        state = _fit(_read(Path(path)), model.state_dict(keep_vars=True))
    except UserError as error:
        raise UserError(f"weights={path}: {error}") from error
    model.load_state_dict(state)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise UserError(f"can't be read ({error.strerror}). Give the path of a file.") from error
    if start.startswith(b"version https://git-lfs"):
        raise UserError("is a Git LFS pointer, not the weights. Run: git lfs pull")
    content = _read_safetensors(path) if start[8:9] == b"{" else _read_torch(path, start)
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
            if manifest.KEY in (file.metadata() or {}):
                raise UserError(
                    "is a packed model, not float weights. Give a checkpoint of its run, "
                    "or use it as it is with run=DIRECTORY or runner.load."
                )
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise UserError(f"is truncated or damaged ({error}). Copy it again.") from error


class _Inert:
    """Stands in for each class or function that a checkpoint names, such as its hyper-parameters'.

    It makes a Counter, the one type that torch's restricted unpickler gives both items and state.
    """

    def __new__(cls, *arguments: Any) -> Any:
        stand_in: Counter[Any] = Counter()
        vars(stand_in)["__setstate__"] = lambda state: None
        return stand_in


def _read_torch(path: Path, start: bytes) -> Any:
    try:
        foreign = []
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                    raise UserError("is TorchScript. Save model.state_dict() instead.")
                # torch itself ignores the checksums, and can be told to write none.
                if any(entry.CRC for entry in archive.infolist()) and (bad := archive.testzip()):
                    raise UserError(f"is damaged: {bad} fails its checksum. Copy it again.")
            foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: list[Any] = [(_Inert, name) for name in foreign]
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


def _fit(state: dict[str, Any], expected: dict[str, Any]) -> dict[str, Any]:
    state = _rename(state, expected)
    # safetensors holds a tied weight under one of its names only.
    given = {id(expected[key]): value for key, value in state.items() if key in expected}
    for key, tensor in expected.items():
        if key not in state and id(tensor) in given:
            state[key] = given[id(tensor)]
        elif key.endswith("num_batches_tracked"):  # older files lack these counters
            state.setdefault(key, tensor)
    shared = [key for key in expected if key in state and isinstance(expected[key], Tensor)]
    tensors = [key for key in shared if isinstance(state[key], Tensor)]
    problems = {
        "missing": [key for key in expected if key not in state],
        "extra": [key for key in state if key not in expected],
        "not tensors": [key for key in shared if not isinstance(state[key], Tensor)],
        "misshapen": [
            f"{key} is {list(state[key].shape)}, not {list(expected[key].shape)}"
            for key in tensors
            if not nn.parameter.is_lazy(expected[key]) and state[key].shape != expected[key].shape
        ],
        "tied in the model but different in the file": [
            key for key in tensors if _differ(state[key], given.get(id(expected[key])))
        ],
    }
    if lines := [f"  {kind}: {_listed(keys)}" for kind, keys in problems.items() if keys]:
        raise UserError(
            "does not fit the model. Check `model` and its arguments.\n" + "\n".join(lines)
        )
    # Buffers may hold infinities on purpose, as attention masks do.
    parameters = [key for key in tensors if isinstance(expected[key], nn.Parameter)]
    broken = [key for key in tensors if state[key].isnan().any()]
    if broken := broken or [key for key in parameters if state[key].isinf().any()]:
        raise UserError(f"has NaN or infinity in {_listed(broken)}. Use an earlier checkpoint.")
    return state


def _differ(tensor: Tensor, twin: Any) -> bool:
    return isinstance(twin, Tensor) and tensor is not twin and not torch.equal(tensor, twin)


def _rename(state: dict[str, Any], expected: dict[str, Any]) -> dict[str, Any]:
    """Undo the prefixes of wrappers, in the way that matches most of the model's names."""
    # torch.compile adds this wherever it is applied, in the file or in the model.
    names = {key.replace("_orig_mod.", ""): key for key in expected}
    state = {key.replace("_orig_mod.", ""): value for key, value in state.items()}
    # A LightningModule may keep its network under any name, beside a loss or a second network.
    fits = Counter(
        key[:start]
        for key in state
        for start in [0, *(dot.end() for dot in re.finditer(r"\.", key))][: _MOST_WRAPPERS + 1]
        if key[start:] in names
    )
    most = max(fits.values(), default=0)
    for wrapper in _WRAPPERS:
        if sum(wrapper + key in names for key in state) > most:
            return {names.get(wrapper + key, key): value for key, value in state.items()}
    best = [prefix for prefix, count in fits.items() if count == most]
    usual = [prefix for prefix in best if re.fullmatch(r"(model\.|module\.)*", prefix)]
    if not usual and len(best) > 1 and most == len(names):
        raise UserError(f"holds several such models: {_listed(best)} Save the one you mean.")
    prefix = min(usual or best or [""], key=len)
    inside = {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}
    if outside := [key for key in state if not key.startswith(prefix)]:
        if not usual and most < len(names):
            inside = state
        else:
            log.warning("weights: taking %s* and leaving out %s", prefix, _listed(outside))
    return {names.get(key, key): value for key, value in inside.items()}


def _listed(keys: list[str]) -> str:
    return "; ".join(keys[:_LISTED]) + (f"; {len(keys) - _LISTED} more" if keys[_LISTED:] else "")
