"""What the fork server of command.py imports, once."""

import gc

import onnxscript.optimizer  # noqa: F401
import sklearn.datasets  # noqa: F401
import torch._dynamo
import torch.onnx._internal.exporter._compat  # noqa: F401

import runner.cli
import runner.pipeline.job
import runner.pipeline.run  # noqa: F401
import runner_plugins.exporters.onnx  # noqa: F401

gc.freeze()
