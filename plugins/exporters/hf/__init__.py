"""Write a Hugging Face folder in the compressed-tensors format, for `from_pretrained`."""

from .exporter import HfExporter

__all__ = ["HfExporter"]
