import pytest

from tests.devices.machine import KINDS, gpu


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def device(kind):
    """A GPU of each kind, in this process."""
    with gpu(kind) as found:
        yield found


@pytest.fixture
def cuda():
    with gpu("cuda") as found:
        yield found
