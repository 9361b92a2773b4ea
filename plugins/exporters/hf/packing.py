"""Put a weight's own codes into the integer layouts of compressed-tensors."""

from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from runner.plugin_api import Layer, PackedWeight

PACKED = "pack-quantized"
_BYTE_EACH = "int-quantized"
# Codes are packed for this many weights at a time, as each takes eight bytes meanwhile.
_CHUNK_VALUES = 2**22


@attrs.frozen(kw_only=True)
class Scheme:
    """What a config says of all the weights that are stored alike."""

    is_packed: bool
    bits: int
    symmetric: bool
    group_size: int | None

    def as_config(self, modules: list[str]) -> dict[str, Any]:
        weights = {
            "type": "int",
            "num_bits": self.bits,
            "symmetric": self.symmetric,
            "strategy": "group" if self.group_size else "channel",
            "group_size": self.group_size,
            "dynamic": False,
        }
        layout = PACKED if self.is_packed else _BYTE_EACH
        return {"targets": modules, "weights": weights, "format": layout}


def unsupported_reason(layer: Layer, weight: PackedWeight) -> str | None:
    """Say why the layout can't hold this weight as it is, or return None if it can."""
    if weight.codes is None:
        return None
    if layer.kind not in ("linear", "embedding") or layer.axis != 0:
        return "it is no Linear and no Embedding"
    if weight.as_integers() is None:
        return "it has a palette"
    if weight.column_scale is not None:
        return "it is smoothed"
    if layer.columns % (weight.group_size or layer.columns):
        return f"its rows of {layer.columns} weights end in a short group"
    return None


def store(weight: PackedWeight, *, is_packed: bool) -> tuple[Scheme, dict[str, Tensor]]:
    """Return a supported weight's scheme, and its tensors by their names in the module."""
    integers = weight.to("cpu").as_integers()
    assert integers is not None and integers.codes is not None
    rows, columns = integers.codes.shape
    groups = columns // (integers.group_size or columns)
    zero_point = integers.zero_point
    if zero_point is None:
        zero_point = torch.zeros(1, 1, dtype=torch.uint8)
    scale = torch.ones(1, 1) if integers.scale is None else integers.scale

    middle = 2 ** (integers.bits - 1)
    is_symmetric = zero_point.numel() == 1 and int(zero_point) == middle
    zero_point = zero_point.expand(rows, groups)

    # The format's codes and zero points are signed. It packs each plus `middle`, as ours are.
    tensors = {"weight_scale": scale.float().expand(rows, groups)}
    if is_packed:
        tensors["weight_packed"] = _as_words(integers.codes, integers.bits)
        tensors["weight_shape"] = torch.tensor([rows, columns])
        tensors["weight_zero_point"] = _as_words(zero_point.T, integers.bits).T
    else:
        tensors["weight"] = (integers.codes - middle).view(torch.int8)
        tensors["weight_zero_point"] = (zero_point - middle).view(torch.int8)
    if is_symmetric:
        del tensors["weight_zero_point"]
    group_size = integers.group_size if groups > 1 else None
    scheme = Scheme(
        is_packed=is_packed, bits=integers.bits, symmetric=is_symmetric, group_size=group_size
    )
    return scheme, tensors


def _as_words(codes: Tensor, bits: int) -> Tensor:
    """Pack each row's codes into int32, lowest bit first and without gaps."""
    words = []
    for chunk in codes.split(max(1, _CHUNK_VALUES // codes.shape[1])):
        digits = np.unpackbits(chunk.numpy()[..., None], axis=2, count=bits, bitorder="little")
        stream = digits.reshape(len(chunk), -1)
        stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
        packed = np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little"))
        words.append(torch.from_numpy(packed.view("<i4")))
    return torch.cat(words)
