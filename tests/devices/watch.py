"""A plugin that gives the command the GPU in $GPU, and lists in where.txt what computed where."""

import os
from contextlib import ExitStack
from pathlib import Path

from runner.compression import block_chains, calibration
from runner.compression.attached.stack import Stack
from runner.compression.slimming.moments import Moments
from runner.compression.tensor.calls import tensors
from runner.pipeline.stages import predict
from runner.search.divergence import FloatReference
from runner.search.estimates import CalibratedWeight
from runner.training.supervised import Supervised
from runner_plugins.methods import compensation, kmeans
from tests.devices.machine import gpu

_FILE = Path("where.txt").absolute()
_seen = set()


def _watch(work, owner, name):
    """Note the devices of the tensors that a function takes and returns."""
    function = getattr(owner, name)

    def watched(*args, **kwargs):
        result = function(*args, **kwargs)
        lines = {f"{work} {tensor.device.type}\n" for tensor in tensors((args, result))}
        if lines - _seen:
            _seen.update(lines)
            with _FILE.open("a") as file:
                file.writelines(lines)
        return result

    setattr(owner, name, watched)


_watch("training", Supervised, "training_step")
_watch("prediction", predict, "call")
_watch("calibration", calibration, "run_batch")
_watch("blocks", block_chains._Arguments, "filled")
_watch("fitting", Stack, "fit")
_watch("fitting", Moments, "add")
_watch("compensation", compensation, "inverse_factor")
_watch("kmeans", kmeans, "_lloyd")
_watch("probes", FloatReference, "_outputs")
_watch("estimates", CalibratedWeight, "_row_errors")

_until_exit = ExitStack()
_until_exit.enter_context(gpu(os.environ["GPU"]))
