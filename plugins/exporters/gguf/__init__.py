"""Write a language model as a GGUF file, for llama.cpp."""

from .exporter import GgufExporter

__all__ = ["GgufExporter"]
