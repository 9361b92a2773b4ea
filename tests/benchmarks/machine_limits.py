"""The least time in which one core can read a kernel's weight, or do its multiplications."""

import ctypes
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import torch

from runner_plugins.kernels import native


@cache
def _library():
    sources = Path(native.__file__).with_name("csrc")
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", f"-I{sources}"]
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "limits.so")
        subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", built], check=True)
        return ctypes.CDLL(str(built))


def reading(size):
    """A call that reads `size` bytes. They stay in the cache if a weight of that size would."""
    memory = torch.ones(size, dtype=torch.uint8)
    read = _library().read_memory
    return lambda: read(ctypes.c_void_p(memory.data_ptr()), ctypes.c_int64(size // 256 * 256))


def multiplying(operands, count):
    """A call that does `count` multiply-adds of "floats", "nibbles" or "bytes" in registers."""
    return partial(getattr(_library(), f"multiply_{operands}"), ctypes.c_int64(count))
