"""A plugin that looks for CUDA when it is imported, which is before Lightning is."""

from contextlib import ExitStack

import torch

from tests.devices.machine import gpu

_until_exit = ExitStack()
_until_exit.enter_context(gpu("cuda"))
assert torch.cuda.is_available()
