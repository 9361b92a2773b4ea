import pytest

from tests.command import run
from tests.sweeps import project


@pytest.fixture
def folder(tmp_path):
    return project.make(tmp_path)


@pytest.fixture(scope="session")
def alone(tmp_path_factory):
    """An undisturbed single run of int4: its directory's name, its packed file, and its steps."""
    folder = project.make(tmp_path_factory.mktemp("alone"))
    ended = run(folder, *project.FAULTY, "optimization=int4")
    return ended.directory.name, ended.packed, len(project.steps(folder))
