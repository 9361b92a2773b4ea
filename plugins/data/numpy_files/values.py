"""Turn an array of any type into a tensor."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner.plugin_api import UserError

from ..images.pixels import Pixels

Named = dict[str, NDArray[Any]]


def family(array: NDArray[Any]) -> str:
    """Return "pixels", or numpy's kind with all integers as "i" and all strings as "U"."""
    if array.dtype == np.uint8 and array.ndim in (3, 4):
        return "pixels"
    return {"u": "i", "S": "U"}.get(array.dtype.kind, array.dtype.kind)


def to_tensor(where: str, array: NDArray[Any], pixels: Pixels | None) -> Tensor:
    """Convert to uint8 for pixels, int64 for other integers, and float32 for the rest."""
    if array.ndim == 1:
        array = array[:, None]
    if array.dtype.kind in "iu":
        dtype = np.uint8 if pixels else np.int64
        return torch.from_numpy(np.ascontiguousarray(array, dtype))
    if array.dtype.kind not in "fb":
        raise UserError(f"{where} holds {array.dtype}. Save real numbers.")
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(array, np.float32)
    if not (np.isfinite(array.min()) and np.isfinite(array.max())):
        row = np.argmin(np.isfinite(array).reshape(len(array), -1).all(1))
        raise UserError(f"{where}[{row}] has NaN or infinity. Fill it in, or drop that row.")
    return torch.from_numpy(array)
