"""A user's exporters. They pickle the decoded model, which takes no time."""

from functools import partial
from pathlib import Path

import torch

from runner.exporting import Exporter, ExportReport
from runner.plugin_api import call, prepare_export, require_extra, tensors


def _report(error=0.0):
    return ExportReport(kernels={}, unfused={}, notes=[], error=error)


@torch.no_grad()
def _run(model, batch):
    return tensors(call(model, batch))


class Pair(Exporter):
    """A folder with two files. It holds no groups of scales, and its weights may be spoilt."""

    suffix = ".graph"
    backend = "pickle"
    file_name = "pair/model.graph"

    def __init__(self, gain=1.0):
        self.gain = gain

    def export(self, model, example, calibration, path, signature=None):
        prepared = prepare_export(model, example, signature)
        list(prepared.model.parameters())[-2].data *= self.gain
        path.write_text("The weights lie beside this file.")
        torch.save(prepared.model, path.with_suffix(".weights"))
        return _report(prepared.check(self.open(path, 1)))

    def open(self, path, threads):
        return partial(_run, torch.load(path.with_suffix(".weights"), weights_only=False))

    def inexact_reason(self, layer, weight, packed_input):
        if weight.group_size:
            return f"it has no groups of {weight.group_size}"
        return None


class Wrong(Pair):
    file_name = "wrong/model.graph"

    def __init__(self):
        super().__init__(gain=-1.0)


class Shelf(Exporter):
    """A folder that no runtime here can open."""

    suffix = ".shelf"
    backend = None
    file_name = "shelf"

    def export(self, model, example, calibration, path, signature=None):
        path.mkdir()
        (path / "config.json").write_text("{}")
        (path / "weights").write_bytes(bytes(100))
        return _report()


class Released(Exporter):
    """As the first release asked for: four arguments, and nothing else."""

    suffix = ".pickle"
    backend = "pickle"

    def export(self, model, example, calibration, path):
        torch.save(model, path)
        return _report()

    def open(self, path: Path, threads):
        return partial(_run, torch.load(path, weights_only=False))


class Uninstalled(Pair):
    def __init__(self):
        require_extra("no_such_runtime", extra="phones")
