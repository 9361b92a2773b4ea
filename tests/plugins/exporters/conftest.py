from collections import defaultdict

import pytest

from runner_plugins.exporters.onnx import OnnxExporter
from tests.plugins.exporters.networks import build


@pytest.fixture(scope="session")
def exporters():
    """One exporter for each kind of model, so that each is traced once."""
    return defaultdict(OnnxExporter)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def export(exporters, path):
    def run(kind, recipe=None, **config):
        model, batches = build(kind, recipe, **config)
        report = exporters[kind].export(model, kind.batch(1), batches, path)
        return model, report, exporters[kind].open(path, 1)

    return run
