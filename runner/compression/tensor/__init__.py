"""Packed weights, quantized inputs, layer shapes, and how a model is called."""
