"""The memory that a model holds, found without asking the code under test."""

import gc
from types import FunctionType, ModuleType

import torch


def held_bytes(root):
    """The bytes of every tensor that can be reached from `root`, shared storage counted once."""
    storages, seen, waiting = {}, set(), [root]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or isinstance(item, type | ModuleType | FunctionType):
            continue
        seen.add(id(item))
        if not isinstance(item, torch.Tensor):
            waiting += gc.get_referents(item)
        elif item.is_mkldnn:
            storages[id(item)] = torch.ops.mkldnn._nbytes(item)
        else:
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
    return sum(storages.values())
