"""Find the C library, choose its instruction set (ISA), and call it."""

import ctypes
import logging
import os
from array import array
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from runner.plugin_api import UserError, suggest

log = logging.getLogger(__name__)
ISA_VARIABLE = "SHRINK_RUNNER_ISA"
# Fastest first.
ISAS = ("avx512_vpopcntdq", "avx512_vnni", "avx512", "avx2", "neon_dotprod", "neon", "portable")
MISSING = "the C kernels are not built"
# Below about this many multiply-adds, waking a second thread costs more than it saves.
_PARALLEL_WORK = 200_000
# Bits of a status; see csrc/jobs.h.
_OUT_OF_MEMORY = 1
_NOT_A_NUMBER = 4

Field = Tensor | int | None


def open_library(path: str) -> ctypes.CDLL:
    """Load the library at `path` and declare its functions. Calls to them release the GIL."""
    opened = ctypes.CDLL(path)
    opened.shrink_supports.argtypes = [ctypes.c_char_p]
    opened.shrink_run.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int]
    return opened


@cache
def library() -> ctypes.CDLL | None:
    """Return the installed library, or None. Warn once if it is missing or has no threads."""
    spec = find_spec(f"{__package__}._native")
    opened = None
    if spec and spec.origin:
        try:
            opened = open_library(spec.origin)
        except OSError as error:
            log.warning("The C kernels can't be loaded: %s", error)
    if opened is None:
        log.warning(
            "The C kernels are not built, so binary, weight-only and sparse layers run at float "
            "speed and keep their float weights. Install gcc or clang, then reinstall "
            "shrink-runner with pip's --no-cache-dir."
        )
    elif not opened.shrink_supports(b"openmp"):
        log.warning("The C kernels were built without OpenMP, so they use one thread.")
    return opened


def supported_isas() -> list[str]:
    """List the instruction sets that the library can use on this CPU, fastest first."""
    opened = library()
    if opened is None:
        return []
    return [name for name in ISAS if opened.shrink_supports(name.encode())]


@cache
def isa() -> str:
    """Return this CPU's fastest instruction set, unless the environment asks for another."""
    supported = supported_isas()
    if not supported:
        raise UserError(f"This model was converted on another machine, and here {MISSING}.")
    name = os.environ.get(ISA_VARIABLE) or supported[0]
    if name not in supported:
        raise UserError(f"{ISA_VARIABLE}={name} does not run here.{suggest('', supported)}")
    return name


def _address(field: Any) -> int:
    """Return the address of a tensor's data, or a null pointer for None."""
    if field is None:
        return 0
    address: int = field.data_ptr()
    if not address and field.numel():
        raise UserError(f"CPU kernels need tensors with memory, but got a {type(field).__name__}.")
    return address


def _pack(fields: tuple[Field, ...]) -> bytes:
    return array(
        "q", [field if type(field) is int else _address(field) for field in fields]
    ).tobytes()


class FixedFields:
    """The last fields of a layer's jobs, which are the same in every call.

    Packing them takes as long as a small layer's product, so it is done only once.
    """

    def __init__(self, *fields: Field) -> None:
        self.fields = fields
        self._tensors = [field for field in fields if isinstance(field, Tensor)]
        # The tensors' addresses, and the bytes that hold them.
        self._packed: tuple[list[int] | None, bytes] = (None, b"")

    def packed(self) -> bytes:
        """Return the fields as C reads them. Copying, pickling and `share_memory_` move tensors."""
        addresses = list(map(Tensor.data_ptr, self._tensors))
        if addresses != self._packed[0]:
            self._packed = (addresses, _pack(self.fields))
        return self._packed[1]


def run(operation: str, *fields: Field, fixed: FixedFields | None = None, work: int) -> None:
    """Run a job of csrc/jobs.h, given its fields in order. Tensors must be contiguous.

    Args:
        fixed: the fields that follow `fields`.
        work: roughly the multiply-adds in the job, to tell whether threads are worth it.
    """
    isa_name = isa()
    opened = library()
    assert opened is not None
    job = _pack(fields)
    if fixed is not None:
        job += fixed.packed()
    threads = torch.get_num_threads() if work > _PARALLEL_WORK else 1
    status = opened.shrink_run(isa_name.encode(), operation.encode(), job, threads)
    if status:
        check_status(operation, status)


def check_status(operation: str, status: int) -> None:
    """Raise the error that a job's status stands for, if any."""
    if status & _OUT_OF_MEMORY:
        raise MemoryError(f"The {operation} kernel ran out of memory.")
    if status & _NOT_A_NUMBER:
        raise UserError("The input of an int8 layer holds NaN, or its range is infinite.")
    if status:
        raise RuntimeError(f"The C kernels have no {operation}. Reinstall shrink-runner.")
