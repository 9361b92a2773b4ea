"""The `binary` kernel: which layers it takes, and which of them it fuses.

binary_layer.py computes one layer, and binary_chain.py passes bits through several.
"""

from collections.abc import Mapping, Sequence

from torch import nn

from runner.plugin_api import Fusion, Kernel, KernelLayer

from .binary_chain import fuse_chain
from .binary_layer import BinaryLayer, Epilogue, is_plain_convolution
from .checks import native_unsupported_reason

# Pickled models look `Epilogue` up in this module.
__all__ = ["Binary", "Epilogue"]


class Binary(BinaryLayer):
    """Run linear layers and 2-D convolutions whose weights and inputs have one bit each."""

    priority = -10
    float32_only = True

    @classmethod
    def refusal(cls, layer: KernelLayer) -> str | None:
        packed = layer.packed
        if layer.input is None or layer.input.kind not in ("sign", "step"):
            return "the input is not binary"
        holds_signs = packed.table is not None and packed.table.tolist() == [[-1, 1]]
        if not holds_signs or packed.mask is not None:
            return "the weight is not all -1 and +1"
        if packed.scale is not None and packed.scale.shape[1] > 1:
            return "the weight has group scales"
        if layer.kind == "convolution" and not is_plain_convolution(layer.module):
            return "only for 2-D convolutions with one group and constant padding"
        return native_unsupported_reason(layer)

    @classmethod
    def fuse(
        cls, modules: Sequence[nn.Module], kernels: Mapping[nn.Module, Kernel]
    ) -> Fusion | None:
        binary_kernels = {
            module: kernel for module, kernel in kernels.items() if isinstance(kernel, Binary)
        }
        return fuse_chain(modules, binary_kernels)
