"""Reduce users' state to what `torch.load(weights_only=True)` accepts, and bring it back."""

import copy
import logging
from collections import Counter, OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import ListConfig

log = logging.getLogger(__name__)
_PYTHON_TYPES = (bool, int, float, complex, str, bytes, type(None), Counter)
_TORCH_TYPES = (torch.dtype, torch.device, torch.Size)
_reported_types: set[str] = set()


def encode(value: Any, warn: bool = True) -> Any:
    """Return nested tensors and plain values. Anything else becomes None, with a warning."""
    if type(value) in _PYTHON_TYPES + _TORCH_TYPES or isinstance(value, torch.Tensor):
        return value
    if type(value) is OrderedDict and hasattr(value, "_metadata"):
        # A module's state dict: the metadata holds the version of each submodule.
        state: Any = OrderedDict((key, encode(item, warn)) for key, item in value.items())
        state._metadata = value._metadata
        return state

    if isinstance(value, Mapping):
        return {_encode_key(key, warn): encode(item, warn) for key, item in value.items()}
    if isinstance(value, list | ListConfig):
        return [encode(item, warn) for item in value]
    if isinstance(value, tuple):
        return tuple(encode(item, warn) for item in value)
    if isinstance(value, set):
        return {_encode_key(item, warn) for item in value}

    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return {"__array__": value.tolist(), "dtype": value.dtype.str}
    if isinstance(value, Path):
        return {"__path__": str(value)}
    if isinstance(value, str):
        return str.__str__(value)  # The bare text of a subclass, such as an enum.

    if warn:
        _warn_once(type(value).__name__)
    return None


def _encode_key(key: Any, warn: bool) -> Any:
    """Encode what must stay hashable. A path then becomes a pair, and not a dict."""
    if isinstance(key, Path):
        return ("__path__", str(key))
    if isinstance(key, tuple):
        return tuple(_encode_key(item, warn) for item in key)
    return encode(key, warn)


def _decode_key(key: Any) -> Any:
    if type(key) is not tuple:
        return key
    if len(key) == 2 and key[0] == "__path__":
        return Path(key[1])
    return tuple(map(_decode_key, key))


def decode(value: Any) -> Any:
    """Rebuild the arrays and paths that `encode` took apart."""
    if type(value) is list:
        return [decode(item) for item in value]
    if type(value) is tuple:
        return tuple(decode(item) for item in value)
    if type(value) is set:
        return set(map(_decode_key, value))
    if type(value) is OrderedDict:
        state = copy.copy(value)  # It keeps the metadata.
        state.update({key: decode(item) for key, item in value.items()})
        return state
    if type(value) is not dict:
        return value
    if "__array__" in value:
        return np.array(value["__array__"], dtype=value["dtype"])
    if "__path__" in value:
        return Path(value["__path__"])
    return {_decode_key(key): decode(item) for key, item in value.items()}


def _warn_once(type_name: str) -> None:
    if type_name not in _reported_types:
        _reported_types.add(type_name)
        log.warning("Checkpoints hold tensors and plain values only; a %s is left out.", type_name)
