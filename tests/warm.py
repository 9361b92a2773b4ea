"""What the fork server of command.py does once, so that no test's command has to."""

import gc
import warnings

import onnxscript.optimizer  # noqa: F401
import sklearn.datasets  # noqa: F401
import torch._dynamo
import torch.onnx._internal.exporter._compat

import runner.cli
import runner.pipeline.job
import runner.pipeline.run  # noqa: F401
import runner_plugins.exporters.onnx  # noqa: F401
import tests.onnx_registry  # noqa: F401
from runner.compression.runtime import speedup


def _export_once():
    """The first export builds torch's tables of operators, which takes seconds."""
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()).eval()
        batch = {0: torch.export.Dim.DYNAMIC}
        torch.onnx.export(model, (torch.ones(2, 2),), dynamic_shapes=(batch,), verbose=False)


def _shorten_races(compare=speedup.compare):
    """Tests judge no time, so a race need not run until its interval is narrow."""

    def short_race(contestants, references, threads, seconds=0.25):
        return compare(contestants, references, threads, seconds / 5)

    speedup.compare = short_race


_export_once()
_shorten_races()
gc.freeze()
