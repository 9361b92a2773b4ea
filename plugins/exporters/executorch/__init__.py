"""ExecuTorch programs for XNNPACK: trace the float model, then put the packed weights into it."""

from .exporter import ExecuTorchExporter

__all__ = ["ExecuTorchExporter"]
