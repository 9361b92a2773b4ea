"""Store codes of 1 to 8 bits in an ONNX graph, with constant nodes that unpack them.

They unpack with a table and additions: OpenVINO gets BitShift wrong, and does not fold BitwiseOr.
"""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from .graph import Array, Builder, int64

_NIBBLES = np.arange(16, dtype=np.uint8)


def store_bits(build: Builder, codes: Array, bits: int, name: str) -> ir.Value:
    """Store `codes` in `bits` bits each, and return a uint8 value equal to them."""
    if bits == 8:
        return build.constant(codes.astype(np.uint8), name)
    # ONNX has no type for most widths, so codes are cut into planes of 4, 2 and 1 bits.
    widths = [width for width in (4, 2, 1) if bits & width]
    flat = codes.astype(np.uint8).ravel()
    combined = None
    for width in widths:
        lower_bits = bits & (width - 1)
        plane_codes = (flat >> lower_bits) & (2**width - 1)
        plane = _store_plane(build, plane_codes, width, lower_bits, name)
        combined = plane if combined is None else build.op("Add", combined, plane)
    assert combined is not None
    return build.reshape(combined, *codes.shape)


def _store_plane(build: Builder, codes: Array, width: int, lower_bits: int, name: str) -> ir.Value:
    """Store flat codes of 4, 2 or 1 bits in nibbles, and return `codes << lower_bits` as uint8."""
    shifts = np.arange(0, 4, width, dtype=np.uint8)
    padding = -len(codes) % len(shifts)
    by_nibble = np.pad(codes, (0, padding)).reshape(-1, len(shifts))
    nibbles = np.bitwise_or.reduce(by_nibble << shifts, axis=1)
    stored = build.constant(nibbles.astype(ml_dtypes.uint4), name)
    if width == 4 and not lower_bits:
        return build.cast(stored, np.uint8)

    codes_of_nibble = (_NIBBLES[:, None] >> shifts) & (2**width - 1)
    table = build.shared_constant(codes_of_nibble << lower_bits)
    unpacked = build.reshape(build.op("Gather", table, build.cast(stored, np.int32)), -1)
    if not padding:
        return unpacked
    return build.op("Slice", unpacked, int64(0), int64(len(codes)))
