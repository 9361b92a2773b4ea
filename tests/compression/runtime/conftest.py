"""The kernels' fixtures that the tests of the runtime use too."""

from tests.plugins.kernels.conftest import built, calls

__all__ = ["built", "calls"]
