"""Let all exports of a process share torch's table of ONNX operators.

torch builds it anew for each export, which takes as long as exporting a test's small model.
"""

from functools import cache

from torch.onnx._internal.exporter._registration import ONNXRegistry

ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))
