"""Pack codes into bits, and into the panels of 16 outputs that C reads (see csrc/jobs.h)."""

import math

import torch
from torch import Tensor
from torch.nn import functional

PANEL = 16
_PANELS_AT_ONCE = 64


def pad_to(values: Tensor, multiple: int, fill: float = 0) -> Tensor:
    """Pad the last axis to a multiple. The result is contiguous, and never a view of the input."""
    missing = -values.shape[-1] % multiple
    return functional.pad(values, (0, missing), value=fill).contiguous()


def is_channels_last(x: Tensor) -> bool:
    """Tell whether torch's convolution of this batch would be channels last. In 1-D it never is."""
    axes = x.dim()
    if axes == 4:
        layout = torch.channels_last
    elif axes == 5:
        layout = torch.channels_last_3d
    else:
        return False
    return x.is_contiguous(memory_format=layout) and not x.is_contiguous()


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Pack codes [..., n] into uint8 [..., ceil(n * bits / 8)]. `bits` must divide 8.

    The first code of a byte takes its lowest bits.
    """
    codes_per_byte = 8 // bits
    padded = pad_to(codes.to(torch.uint8), codes_per_byte)
    slots: Tensor = padded.unflatten(-1, (-1, codes_per_byte))
    packed = slots[..., 0].clone(memory_format=torch.contiguous_format)
    for slot in range(1, codes_per_byte):
        packed |= slots[..., slot] << (slot * bits)
    return packed


def unpack_codes(packed: Tensor, bits: int, count: int) -> Tensor:
    """Undo `pack_codes`, and return the first `count` codes of each row as uint8 [..., count]."""
    max_code = 2**bits - 1
    slots = [(packed >> shift) & max_code for shift in range(0, 8, bits)]
    codes = torch.stack(slots, dim=-1).flatten(-2)
    return codes[..., :count].contiguous()


def pack_mask(mask: Tensor | None) -> Tensor | None:
    """Pack a pruning mask [rows, columns] into one bit a weight, if there is a mask."""
    if mask is None:
        return None
    return pack_codes(mask, 1)


def unpack_mask(packed: Tensor | None, columns: int) -> Tensor | None:
    """Undo `pack_mask`, and return bool [rows, columns] or None."""
    if packed is None:
        return None
    return unpack_codes(packed, 1, columns).bool()


def storage_bits(bits: int) -> int:
    """Return the narrowest width that holds `bits` and divides a byte."""
    return next(width for width in (1, 2, 4, 8) if width >= bits)


def to_panels(matrix: Tensor) -> Tensor:
    """Rearrange [outputs, steps] as [panels, steps, 16]. The last panel is padded with zeros."""
    outputs, steps = matrix.shape
    padded = functional.pad(matrix, (0, 0, 0, -outputs % PANEL))
    return padded.reshape(-1, PANEL, steps).transpose(1, 2).contiguous()


def from_panels(panels: Tensor, outputs: int) -> Tensor:
    """Undo `to_panels`, and return [outputs, steps]."""
    return panels.transpose(1, 2).flatten(0, 1)[:outputs].contiguous()


def to_words(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 [outputs, columns] into int32 [panels, words, 16]."""
    outputs, columns = codes.shape
    shape = (math.ceil(outputs / PANEL), math.ceil(columns * bits / 32), PANEL)
    panels = codes.new_empty(shape, dtype=torch.int32)
    # In blocks, because each step makes a copy, and an embedding may be a fifth of its model.
    blocks = codes.split(PANEL * _PANELS_AT_ONCE)
    for block, its_panels in zip(blocks, panels.split(_PANELS_AT_ONCE), strict=True):
        packed = pad_to(pack_codes(block, bits), 4)
        words = packed.flatten().view(torch.int32).view(len(block), -1)
        its_panels.copy_(to_panels(words))
    return panels


def from_words(words: Tensor, bits: int, outputs: int, columns: int) -> Tensor:
    """Undo `to_words`, and return uint8 [outputs, columns]."""
    # A single row keeps the panel's stride, which a view as bytes does not take.
    rows = from_panels(words, outputs).clone(memory_format=torch.contiguous_format)
    packed = rows.flatten().view(torch.uint8).view(outputs, -1)
    return unpack_codes(packed, bits, columns)
