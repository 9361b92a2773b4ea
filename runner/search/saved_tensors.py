"""Keep what a backward pass needs on disk, so that it takes about a forward pass's memory."""

from pathlib import Path

import attrs
import torch
from torch import Tensor, nn

from runner.compression.tensor.on_demand import Spool, loaded

# So much of a pass stays in memory, which spares small models the disk.
_MEMORY_BYTES = 32 * 2**20


@attrs.frozen(eq=False)
class _Saved:
    """On disk, a tensor's axes are in the `order` of its memory, which kernels may count on."""

    values: Tensor
    order: tuple[int, ...] | None = None


def saving_to_disk(folder: Path | None) -> torch.autograd.graph.saved_tensors_hooks:
    """Have autograd put the activations of one forward pass into a nameless file in `folder`."""
    spool = Spool(folder)
    saved_bytes = 0

    def pack(tensor: Tensor) -> _Saved:
        nonlocal saved_bytes
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        if not is_plain or tensor.is_nested or isinstance(tensor._base, nn.Parameter):
            return _Saved(tensor.detach())
        saved_bytes += tensor.nbytes
        if saved_bytes <= _MEMORY_BYTES or not tensor.ndim:
            return _Saved(tensor.detach())
        order = tensor.dim_order()
        return _Saved(spool.keep(tensor.detach().permute(order)), order)

    def unpack(saved: _Saved) -> Tensor:
        if saved.order is None:
            return saved.values
        return loaded(saved.values).movedim(tuple(range(len(saved.order))), saved.order)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
