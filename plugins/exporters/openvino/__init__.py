"""OpenVINO's own format: an ONNX graph, lowered for OpenVINO's kernels and then converted."""

from .exporter import OpenVinoExporter

__all__ = ["OpenVinoExporter"]
