"""Tests and benchmarks."""

import runner  # noqa: F401  It turns usage reports off before a test imports onnxruntime.
