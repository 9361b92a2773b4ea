"""The memory that a model holds, found without asking the code under test."""

import gc
from types import FunctionType, ModuleType

import torch


def held_tensors(root):
    """Every tensor that can be reached from `root`."""
    seen, waiting = set(), [root]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or isinstance(item, type | ModuleType | FunctionType):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            yield item
        else:
            waiting += gc.get_referents(item)


def held_bytes(root):
    """The bytes of those tensors, shared storage counted once."""
    storages = {}
    for tensor in held_tensors(root):
        if tensor.is_mkldnn:
            storages[id(tensor)] = torch.ops.mkldnn._nbytes(tensor)
        else:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    return sum(storages.values())
