"""Put a weight's own codes and scales into GGUF's blocks of 32, with no second rounding."""

from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner.plugin_api import PackedWeight, narrowest

from ...methods.fixed_grids import IQ4_NL

BLOCK = 32
# By the name of the type, the bytes of a block: a float16 scale, and the codes.
BLOCK_BYTES = {"IQ4_NL": 18, "Q4_0": 18, "Q5_0": 22, "Q8_0": 34}
# These hold `scale * level`, for levels from -2**(bits - 1) to 2**(bits - 1) - 1.
_SIGNED_TYPES = {4: "Q4_0", 5: "Q5_0", 8: "Q8_0"}
_HALF_TYPES = {torch.float16: "F16", torch.bfloat16: "BF16"}


@attrs.frozen(eq=False)
class Stored:
    """A tensor's type and bytes, [rows, bytes]. `tiny_scales` were too small for float16."""

    type: str
    data: NDArray[np.uint8]
    tiny_scales: int = 0


def unsupported_reason(weight: PackedWeight, columns: int) -> str | None:
    """Say why no type holds this weight as it is, or return None if one does."""
    if weight.codes is None:
        return None
    if columns % BLOCK:
        return f"its rows have {columns} weights, which is no multiple of {BLOCK}"
    if (weight.group_size or BLOCK) % BLOCK:
        return f"its groups have {weight.group_size} weights, which is no multiple of {BLOCK}"
    if weight.column_scale is not None:
        return "it is smoothed"
    if weight.table is not None and (not _is_iq4_nl(weight) or weight.mask is not None):
        return "it has a palette, and the only table of GGUF is that of grid: iq4_nl, unpruned"
    if weight.table is None and _signed_bits(weight) is None:
        return "its 8-bit codes are not symmetric"
    return None


def type_name(weight: PackedWeight) -> str:
    """Name the smallest type that holds a supported weight."""
    if weight.codes is None:
        return _HALF_TYPES.get(narrowest(weight.matrix()).dtype, "F32")
    if weight.table is not None:
        return "IQ4_NL"
    return _SIGNED_TYPES[_signed_bits(weight) or 8]


def stored_bytes(weight: PackedWeight, count: int) -> int:
    """Count the bytes of `count` weights that are like these."""
    name = type_name(weight)
    if name in BLOCK_BYTES:
        return count // BLOCK * BLOCK_BYTES[name]
    return count * (4 if name == "F32" else 2)


def store_floats(values: Tensor) -> Stored:
    """Store a matrix in 16 bits if that loses nothing. llama.cpp wants vectors as float32."""
    values = values.detach().cpu().float()
    if values.dim() > 1:
        values = narrowest(values)
    data = values.contiguous().view(torch.uint8).numpy()
    return Stored(_HALF_TYPES.get(values.dtype, "F32"), data)


def store(weight: PackedWeight) -> Stored:
    if weight.codes is None:
        return store_floats(weight.matrix())
    weight = weight.to("cpu")
    assert weight.codes is not None
    name = type_name(weight)
    rows, columns = weight.codes.shape
    codes: NDArray[Any] = weight.codes.numpy().reshape(rows, -1, BLOCK)
    if weight.table is None:
        zero_point = _per_block(weight, weight.zero_point, default=0).numpy().astype(np.uint8)
        codes = codes - zero_point  # It wraps around, into two's complement.

    if name == "Q8_0":
        parts = [codes]
    elif name == "Q5_0":
        codes = codes + np.uint8(16)
        parts = [np.packbits(codes >> 4, axis=2, bitorder="little"), _nibbles(codes & 15)]
    elif name == "Q4_0":
        parts = [_nibbles(codes + np.uint8(8))]
    else:
        parts = [_nibbles(codes)]
    scale = _per_block(weight, weight.scale, default=1)
    half = scale.half().contiguous()
    if not half.isfinite().all():
        raise OverflowError("a scale is beyond the range of float16")
    data = np.concatenate([half.view(torch.uint8).numpy(), *parts], axis=2)
    tiny_scales = int((half.float() != scale).sum())
    return Stored(name, data.reshape(rows, columns // BLOCK * BLOCK_BYTES[name]), tiny_scales)


def _nibbles(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Each byte holds one weight from the first half of its block, and one from the second."""
    return codes[..., : BLOCK // 2] | (codes[..., BLOCK // 2 :] << np.uint8(4))


def _per_block(weight: PackedWeight, per_group: Tensor | None, default: int) -> Tensor:
    """Spread a scale or a zero point to [rows, blocks, 1]."""
    assert weight.codes is not None
    rows, columns = weight.codes.shape
    if per_group is None:
        per_group = torch.full((1, 1), default)
    starts = torch.arange(0, columns, BLOCK)
    groups = (starts // (weight.group_size or columns)).clamp(max=per_group.shape[1] - 1)
    return per_group.float()[:, groups, None].expand(rows, -1, 1)


def _is_iq4_nl(weight: PackedWeight) -> bool:
    return weight.table is not None and weight.table.tolist() == [list(IQ4_NL)]


def _signed_bits(weight: PackedWeight) -> int | None:
    """Find the narrowest type for `code - zero_point`, by the form and not by the values."""
    middle = 2 ** (weight.bits - 1)
    zero_point = weight.zero_point
    is_centred = zero_point is not None and zero_point.numel() == 1 and int(zero_point) == middle
    needed = weight.bits if is_centred else weight.bits + 1
    return next((bits for bits in _SIGNED_TYPES if bits >= needed), None)
