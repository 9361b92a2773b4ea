"""ONNX files for onnxruntime: trace the float model once, then write the compression into it."""

from .exporter import OnnxExporter

__all__ = ["OnnxExporter"]
