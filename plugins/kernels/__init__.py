"""Inference kernels that compute from packed weights."""
