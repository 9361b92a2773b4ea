"""Bit packing, and the panels of 16 outputs that the C code reads (see csrc/jobs.h)."""

import torch
from torch import Tensor
from torch.nn import functional

PANEL = 16


def pad_to(values: Tensor, multiple: int, fill: float = 0) -> Tensor:
    """Pad the last axis to a multiple. The result is contiguous, and never a view of the input."""
    return functional.pad(values, (0, -values.shape[-1] % multiple), value=fill).contiguous()


def is_channels_last(x: Tensor) -> bool:
    """Whether torch's convolution would answer this batch channels last. In 1-D it never does."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim())
    return layout is not None and x.is_contiguous(memory_format=layout) and not x.is_contiguous()


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 [..., n] to [..., ceil(n * bits / 8)], the first code lowest. `bits` divides 8."""
    slots: Tensor = pad_to(codes.to(torch.uint8), 8 // bits).unflatten(-1, (-1, 8 // bits))
    packed = slots[..., 0].clone(memory_format=torch.contiguous_format)
    for slot in range(1, 8 // bits):
        packed |= slots[..., slot] << (slot * bits)
    return packed


def unpack_codes(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row that `pack_codes` made."""
    slots = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(slots, dim=-1).flatten(-2)[..., :count].contiguous()


def storage_bits(bits: int) -> int:
    """The narrowest width that holds `bits` and divides a byte."""
    return next(width for width in (1, 2, 4, 8) if width >= bits)


def to_panels(matrix: Tensor) -> Tensor:
    """[outputs, steps] to [panels, steps, 16]."""
    padded = functional.pad(matrix, (0, 0, 0, -len(matrix) % PANEL))
    return padded.reshape(-1, PANEL, matrix.shape[1]).transpose(1, 2).contiguous()


def from_panels(panels: Tensor, outputs: int) -> Tensor:
    return panels.transpose(1, 2).flatten(0, 1)[:outputs].contiguous()


def to_words(codes: Tensor, bits: int) -> Tensor:
    """uint8 [outputs, columns] to panels of 32-bit words."""
    packed = pad_to(pack_codes(codes, bits), 4)
    return to_panels(packed.flatten().view(torch.int32).view(len(codes), -1))


def from_words(words: Tensor, bits: int, outputs: int, columns: int) -> Tensor:
    packed = from_panels(words, outputs).flatten().view(torch.uint8).view(outputs, -1)
    return unpack_codes(packed, bits, columns)
