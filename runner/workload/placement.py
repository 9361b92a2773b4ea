"""Leave a pretrained model's weights in their files, where the run allows and gains by it."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Literal

import attrs
import torch
from rich import filesize
from safetensors import SafetensorError
from torch import Tensor, nn

from runner.compression.format import meta_device
from runner.compression.format.matching import untied_state
from runner.compression.format.tensor_files import tensors_on_demand
from runner.compression.tensor.on_demand import OnDemand, Spool, loaded
from runner.errors import UserError
from runner.system import resources
from runner.workload.origin import WeightsOrigin, set_weights_origin

log = logging.getLogger(__name__)
# A run in memory holds the float model and the packed one, decoded, at once.
COPIES_IN_MEMORY = 2
# From this many weights on, a model that likes to stay on disk does.
_MANY_WEIGHTS = 100_000_000


@attrs.frozen(kw_only=True)
class Placement:
    """What a run allows.

    Attributes:
        setting: the value of `runtime.weights`.
        unsupported_reason: says why the run needs the weights in memory, or returns None.
        folder: where to put temporary files.
    """

    setting: Literal["auto", "memory", "disk"]
    unsupported_reason: Callable[[], str | None]
    folder: Path

    def leaves_on_disk(self, count: int, prefers_disk: bool) -> bool:
        """Decide for a model of `count` weights. Refuse one that fits nowhere."""
        needed = COPIES_IN_MEMORY * 2 * count  # In 16 bits. The plan judges the real type.
        available = resources.memory_bytes()
        is_large = 2 * needed > available or (prefers_disk and count >= _MANY_WEIGHTS)
        if self.setting != "disk" and not is_large:
            return False
        reason = self.unsupported_reason()
        if reason is not None and self.setting == "disk":
            raise UserError(
                f"runtime.weights=disk: they must be in memory, as {reason}. "
                "Set runtime.weights=auto."
            )
        if reason is not None and needed > available:
            raise UserError(
                f"model: its {count:,} weights need at least {filesize.decimal(needed)} of memory, "
                f"and this machine has {filesize.decimal(available)}. They could be read from "
                f"disk as needed, but {reason}."
            )
        return reason is None


_placement: ContextVar[Placement | None] = ContextVar("placement", default=None)


@contextmanager
def placing(placement: Placement | None) -> Iterator[None]:
    """Let `load_on_demand` follow `placement`, for the length of the block."""
    token = _placement.set(placement)
    try:
        yield
    finally:
        _placement.reset(token)


def load_on_demand(
    build: Callable[[], nn.Module],
    find_files: Callable[[], Sequence[Path]],
    *,
    source: str,
    prefers_disk: bool,
) -> nn.Module | None:
    """Return a model that reads its weights as it needs them, or None to load it as usual.

    Args:
        build: makes the model. It is called on the meta device.
        find_files: lists the safetensors files with its state dict.
        prefers_disk: if the model is large, leave it on disk even if it would fit in memory.
    """
    placement = _placement.get()
    if placement is None:
        return None
    spool = Spool(placement.folder)
    stored: dict[str, OnDemand] = {}
    try:
        for file in find_files():
            stored |= tensors_on_demand(file, spool)[0]
    except (OSError, SafetensorError, UserError):
        return None  # The usual loader says what is wrong with them.
    count = sum(tensor.numel() for tensor in stored.values())
    if not stored or not placement.leaves_on_disk(count, prefers_disk):
        return None

    with torch.device("meta"):
        model = build()
    found = _match(model, stored)
    if found is None:
        return None
    meta_device.compute_unsaved_buffers(model)
    state = model.state_dict(keep_vars=True)
    meta_device.replace_state(model, {key: _placed(found[key], state[key]) for key in found})
    if meta_device.is_on_meta(model):
        return None
    dtypes = {key: tensor.dtype for key, tensor in found.items() if tensor.is_floating_point()}
    set_weights_origin(model, WeightsOrigin(source=source, dtypes=dtypes))
    return model.requires_grad_(False)


def _match(model: nn.Module, stored: Mapping[str, OnDemand]) -> dict[str, OnDemand] | None:
    """Find each of the model's tensors in the files. None if any would have to be converted."""
    # Files of a model with a head and of one without differ in the first name of each key.
    by_short_key = {key.partition(".")[2]: tensor for key, tensor in stored.items()}
    state, ties = untied_state(model, needs_values=False)
    found: dict[str, OnDemand] = {}
    for key in (*state, *ties):
        options = (stored.get(key), stored.get(key.partition(".")[2]), by_short_key.get(key))
        tensor = next((option for option in options if option is not None), None)
        if tensor is None:
            continue
        first = found.setdefault(ties.get(key, key), tensor)
        if first is not tensor and not torch.equal(first, tensor):
            return None
    if any(key not in found or found[key].shape != state[key].shape for key in state):
        return None
    return found


def _placed(stored: OnDemand, empty: Tensor) -> Tensor:
    """Leave a matrix on disk, and read anything smaller. It computes in the model's type."""
    if isinstance(empty, nn.Parameter) and empty.dim() > 1:
        return OnDemand(partial(loaded, stored), empty.shape, empty.dtype, spool=stored.spool)
    return stored.load().to(empty.dtype)
