"""Linear layers and convolutions on 8-bit inputs, in our C code or in torch's oneDNN."""

import os
from typing import Any

import torch
from torch import Tensor

from runner.plugin_api import Kernel, KernelLayer, PackedWeight

from . import native
from .checks import dtype_unsupported_reason
from .int8_native import NativeConvolution, NativeLinear
from .int8_onednn import OneDnnInt8


def _onednn_has_more_instructions() -> bool:
    """Tell whether this CPU multiplies bytes in a way that oneDNN knows, and the C code doesn't."""
    if os.environ.get(native.ISA_VARIABLE):
        return False
    has = torch.cpu.get_capabilities().get
    return bool(has("amx_int8") or (has("avx_vnni") and not has("avx512_vnni")))


def _engines(layer: KernelLayer) -> list[type[Kernel]]:
    """List the implementations that may run the layer, fastest first."""
    ours = NativeLinear if layer.kind == "linear" else NativeConvolution
    if _onednn_has_more_instructions():
        return [OneDnnInt8, ours]
    return [ours, OneDnnInt8]


class Int8(Kernel):
    """Round the input to 8 bits, and multiply it by the weight's codes as integers.

    Attributes:
        engine: the first of `_engines` that accepts the layer.
    """

    priority = -20
    float32_only = True
    transforms_input = True
    smooths = True

    @classmethod
    def refusal(cls, layer: KernelLayer) -> str | None:
        if layer.input is None or layer.input.kind not in ("static", "dynamic", "token"):
            return "the input is not 8-bit"
        is_by_channel = layer.input.kind == "token" or layer.packed.column_scale is not None
        if is_by_channel and layer.kind != "linear":
            return "only linear layers take smoothing or a scale for each token"
        if layer.packed.codes is None:
            return "the weight is not quantized"
        reasons = []
        for engine in _engines(layer):
            reason = engine.refusal(layer)
            if reason is None:
                return dtype_unsupported_reason(layer)
            reasons.append(reason)
        return ", and ".join(dict.fromkeys(reasons))

    def __init__(self, layer: KernelLayer) -> None:
        accepting = (engine for engine in _engines(layer) if engine.refusal(layer) is None)
        self.engine = next(accepting)(layer)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "engine" in state:
            self.engine = state["engine"]
            return
        # In models pickled by the first release, this class is the oneDNN kernel itself.
        engine = OneDnnInt8.__new__(OneDnnInt8)
        engine.__setstate__(state)
        self.engine = engine

    def packed(self) -> PackedWeight:
        return self.engine.packed()

    def forward(self, x: Tensor) -> Tensor:
        return self.engine.forward(x)
