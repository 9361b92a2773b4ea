"""Store codes of 1 to 8 bits in an ONNX graph, with constant nodes that unpack them."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from .graph import Array, Builder, int64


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
        plane = _store_plane(build, plane_codes, width, name)
        if lower_bits:
            plane = build.op("BitShift", plane, np.uint8(lower_bits), direction="LEFT")
        combined = plane if combined is None else build.op("BitwiseOr", combined, plane)
    assert combined is not None
    return build.reshape(combined, *codes.shape)


def _store_plane(build: Builder, codes: Array, width: int, name: str) -> ir.Value:
    """Store flat codes of 4, 2 or 1 bits, and return them as uint8."""
    if width == 4:
        stored = build.constant(codes.astype(ml_dtypes.uint4), name)
        return build.cast(stored, np.uint8)

    # Cut the codes into as many runs as a byte has room for. Each run gets its own bits.
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    padding = -len(codes) % len(shifts)
    runs = np.pad(codes, (0, padding)).reshape(len(shifts), -1)
    stored = build.constant(np.bitwise_or.reduce(runs << shifts), name)

    shifted = build.op("BitShift", stored, shifts, direction="RIGHT")
    unpacked = build.op("BitwiseAnd", shifted, np.uint8(2**width - 1))
    padded = build.reshape(unpacked, -1)
    return build.op("Slice", padded, int64(0), int64(len(codes)))
