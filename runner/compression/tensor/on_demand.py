"""Tensors that stay on disk, and are read for each operation that uses them.

Such a tensor has a shape, a type and a device like any other, so a model that is made of them is
planned, scored and saved by the usual code, in the memory of its largest weight.
"""

import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, Self

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from runner.errors import UserError
from runner.system.clock import untimed

_aten = torch.ops.aten


class OnDemand(Tensor):
    """A read-only tensor whose values come from `read`, each time that they are needed.

    Attributes:
        spool: takes what is made from the tensor and should stay out of memory too.
    """

    _read: Callable[[], Tensor]
    spool: "Spool | None"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type["OnDemand"],
        read: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device | str = "cpu",
        spool: "Spool | None" = None,
    ) -> "OnDemand":
        with torch.inference_mode(False):
            tensor = Tensor._make_wrapper_subclass(
                cls, shape, dtype=dtype, device=torch.device(device)
            )
        tensor._read = read
        tensor.spool = spool
        return tensor

    def load(self) -> Tensor:
        """Read the values into a plain tensor."""
        return self._read().to(self.device, self.dtype)

    def with_source(self, read: Callable[[], Tensor]) -> Self:
        """Return a tensor or a parameter like this one, with other values."""
        other: Any = OnDemand(read, self.shape, self.dtype, self.device, self.spool)
        if isinstance(self, nn.Parameter):
            other = nn.Parameter(other, requires_grad=False)
        return other  # type: ignore[no-any-return]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return memo.setdefault(id(self), self.with_source(self._read))  # type: ignore[no-any-return]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OnDemand({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket is _aten.to:  # Only inference mode leaves it whole.
            return func.decompose(*args, **kwargs)
        if func in (_aten.detach.default, _aten._to_copy.default):
            (source,) = args
            dtype = kwargs.get("dtype") or source.dtype
            device = kwargs.get("device") or source.device
            return OnDemand(source._read, source.shape, dtype, device, source.spool)
        if func._schema.is_mutable and isinstance(args[0], OnDemand):
            raise UserError(
                "This model's weights are read from disk as needed, so they can't be changed. "
                "Set runtime.weights=memory."
            )

        with untimed():
            args, kwargs = pytree.tree_map_only(OnDemand, OnDemand.load, (args, kwargs))
        return func(*args, **kwargs)


def loaded(tensor: Tensor) -> Tensor:
    """Return a tensor that is in memory."""
    if isinstance(tensor, OnDemand):
        return tensor.load()
    return tensor


def spool_of(model: nn.Module) -> "Spool | None":
    """Return the spool of a model whose weights stay on disk, or None for any other model."""
    on_disk = (weight for weight in model.parameters() if isinstance(weight, OnDemand))
    return next((weight.spool for weight in on_disk), None)


def raw_bytes(tensor: Tensor) -> memoryview:
    """View the memory of a contiguous tensor on the CPU."""
    if not tensor.numel():
        return memoryview(b"")
    return tensor.reshape(-1).view(torch.uint8).numpy().data


class Spool:
    """A nameless file for tensors. It is gone with the last of them, or with the process.

    It lies in `folder` if that can be written, since the system's temporary one may be in memory.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder

    @property
    def folder(self) -> Path | None:
        """Where the file lies; None for the system's temporary folder."""
        if self._folder is None or not os.access(self._folder, os.W_OK):
            return None
        return self._folder

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def keep(self, tensor: Tensor) -> OnDemand:
        """Write the values, and return a tensor that reads them."""
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(raw_bytes(loaded(tensor).detach().cpu().contiguous()))
        read = partial(self._read, offset, tensor.shape, tensor.dtype)
        return OnDemand(read, tensor.shape, tensor.dtype, tensor.device)

    def _read(self, offset: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        if tensor.numel():
            self._file.seek(offset)
            self._file.readinto(raw_bytes(tensor))  # type: ignore[attr-defined]
        return tensor
