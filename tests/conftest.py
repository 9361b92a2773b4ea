import os
import sys

import hypothesis  # noqa: F401
import pytest

from tests.command import make_project

# Tests run side by side, and one thread keeps sums in the same order everywhere.
os.environ["OMP_NUM_THREADS"] = "1"
# Hypothesis also draws literals from the modules imported so far, so even seeded examples would
# depend on which tests ran before. It has no setting for this.
providers = sys.modules.get("hypothesis.internal.conjecture.providers")
if hasattr(providers, "_local_constants"):
    providers._get_local_constants = lambda: providers._local_constants


def pytest_configure():
    import tests.onnx_registry  # noqa: F401  (It imports torch, which reads the variable above.)


def pytest_addoption(parser):
    parser.addoption("--optional", action="store_true", help="also run the tests marked optional")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--optional"):
        for item in items:
            if item.get_closest_marker("optional"):
                item.add_marker(pytest.mark.skip(reason="needs --optional"))


@pytest.fixture
def project(tmp_path):
    """A user's folder, with the models, data modules and configs of tests/project."""
    return make_project(tmp_path)


@pytest.fixture(autouse=True)
def _seeded():
    """A test must not depend on which tests ran before it."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
