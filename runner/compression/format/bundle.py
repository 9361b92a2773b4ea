"""Deflate a file's manifest and its small tensors into one string of bytes.

The header of safetensors spends about 80 bytes on each tensor, and the manifest as much on each
module. That is a sixth of a small model's file once its weights cost a bit each.
"""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.compression.format.streams import DamagedError, frame, unframe
from runner.compression.format.tensor_files import TYPE_NAMES, TYPES, data_of

# No state dict has a key that begins with a dot.
KEY = ".bundle"
MAX_TENSOR_BYTES = 2**14
# Each byte position of the float32 numbers is deflated alone: their exponents hardly vary.
_PLANES = 4


def encode(body: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bytes:
    """Write a manifest's fields, as JSON data, and `tensors`."""
    index = {}
    floats = bytearray()
    others = bytearray()
    for key, tensor in sorted(tensors.items()):
        index[key] = [TYPE_NAMES[tensor.dtype], *tensor.shape]
        data = floats if tensor.dtype == torch.float32 else others
        data += data_of(tensor)
    text = json.dumps([body, index], separators=(",", ":"))
    planes = [floats[position::_PLANES] for position in range(_PLANES)]
    return frame(
        _deflate(text.encode(), zlib.Z_DEFAULT_STRATEGY),
        _deflate(others, zlib.Z_DEFAULT_STRATEGY),
        *(_deflate(plane, zlib.Z_RLE) for plane in planes),
    )


def _deflate(data: bytes | bytearray, strategy: int) -> bytes:
    compressor = zlib.compressobj(level=9, wbits=-zlib.MAX_WBITS, strategy=strategy)
    return compressor.compress(data) + compressor.flush()


def decode(data: bytes) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read what `encode` wrote. Deflate itself limits it to about a thousand times its size."""
    try:
        text, others, *planes = (zlib.decompress(part, -zlib.MAX_WBITS) for part in unframe(data))
        body, index = json.loads(text)
        floats = np.stack([np.frombuffer(plane, np.uint8) for plane in planes], axis=1)
        return dict(body), _split(index, floats.reshape(-1, _PLANES).tobytes(), others)
    except (zlib.error, ValueError, TypeError, KeyError, RuntimeError) as error:
        raise DamagedError("its bundle is malformed") from error


def _split(index: Any, floats: bytes, others: bytes) -> dict[str, Tensor]:
    """Cut the two runs of bytes into the tensors that `index` lists."""
    tensors = {}
    left = {True: memoryview(floats), False: memoryview(others)}
    for key, (type_name, *shape) in dict(index).items():
        dtype = TYPES[type_name]
        is_float = dtype == torch.float32
        if not all(type(side) is int and side >= 0 for side in shape):
            raise DamagedError(f'its bundle gives "{key}" a wrong shape')
        size = math.prod(shape) * dtype.itemsize
        if size > len(left[is_float]):
            raise DamagedError(f'its bundle lacks the data of "{key}"')
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        if size:
            data_of(tensor)[:] = left[is_float][:size]
        tensors[str(key)] = tensor
        left[is_float] = left[is_float][size:]
    if any(left.values()):
        raise DamagedError("its bundle holds more than its tensors")
    return tensors
