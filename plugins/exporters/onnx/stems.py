"""Give a convolution of one to three input channels the fastest integer kernel.

onnxruntime has that kernel for int8 weights and a multiple of four channels. Others first copy each
window, which for so few channels takes longer than the products. So channels with zero weights are
added. A weight that is paired with such a zero can't saturate either.
"""

import math

from .graph import Builder, int64, operand
from .lowering import StaticLayer

_CHANNELS = 4
# With larger windows, as in a transformer's patches, the added products cost more than the copy.
_MAX_POSITIONS = 49


def gains_from_padding(layer: StaticLayer) -> bool:
    """Tell whether padding gives the layer that kernel, with no sum that could saturate."""
    if layer.node.op_type != "Conv" or layer.node.attributes.get_int("group", 1) != 1:
        return False
    channels = layer.shape[1]
    positions = math.prod(layer.shape[2:])
    if channels >= _CHANNELS or positions > _MAX_POSITIONS or layer.weight.zero_point.any():
        return False
    return layer.weight.pairs_are_safe(padded=True)


def pad_channels(build: Builder, layer: StaticLayer) -> None:
    """Pad the codes of the layer's input and weight. The file stores no more weights for it."""
    added = int64(0, _CHANNELS - layer.shape[1])
    for index in range(2):
        dequantize = operand(layer.node, index).producer()
        assert dequantize is not None
        codes = build.op("Pad", operand(dequantize), added, None, int64(1))
        padded = build.node("DequantizeLinear", codes, *dequantize.inputs[1:])
        padded.attributes.update(dequantize.attributes)
        layer.node.replace_input_with(index, padded.outputs[0])
