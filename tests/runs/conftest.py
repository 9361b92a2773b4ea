import pytest

from tests.runs.project import Project


@pytest.fixture
def mine(tmp_path):
    return Project(tmp_path)
